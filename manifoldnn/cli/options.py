"""Derives command-line options from the fields of `Settings` and `ReadOptions`."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from manifoldnn.data.options import ReadOptions
from manifoldnn.tasks.settings import Settings

READ_FIELDS: dict[str, FieldInfo] = ReadOptions.__pydantic_fields__  # type: ignore[attr-defined]
SETTING_FIELDS: dict[str, FieldInfo] = Settings.__pydantic_fields__  # type: ignore[attr-defined]


def split_names(text: str) -> list[str]:
    """Splits a comma-separated list."""
    return [name.strip() for name in text.split(",")]


def add_read_options(parser: argparse.ArgumentParser) -> None:
    """Adds an option for each keyword of `data.load`."""
    group = parser.add_argument_group("reading the data")
    for name, field in READ_FIELDS.items():
        assert isinstance(field.json_schema_extra, dict)
        metavar = field.json_schema_extra["metavar"]
        keywords: dict[str, Any] = {"metavar": metavar}
        if metavar is None:
            keywords = {"action": argparse.BooleanOptionalAction}
        elif metavar == "COLUMN,...":
            keywords |= {"type": split_names, "action": "extend"}
        elif metavar == "yes|no|NAME,...":
            keywords["type"] = _parse_header
        _add_option(group, name, field.description, keywords)


def add_setting_options(parser: argparse.ArgumentParser, excluded: Iterable[str] = ()) -> None:
    """Adds an option for each field of `Settings`. `Settings` validates the values."""
    group = parser.add_argument_group("settings")
    for name, field in SETTING_FIELDS.items():
        if name in (*excluded, "conv_options"):
            continue
        members = list(_iter_members(field.annotation))
        description = field.description or ""
        keywords: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if bool not in members:
            keywords = {"type": _make_value_parser(members), "metavar": _get_metavar(members)}
        choices = [member for member in members if isinstance(member, str)]
        if any(choice not in f"auto {description}" for choice in choices):
            description += f" One of: {', '.join(choices)}."
        if field.default not in (None, "auto"):
            description += f" Default: {str(field.default).lower()}."
        _add_option(group, name, description, keywords)


def get_explicit_options(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Returns those of the named options that the command line sets.

    Such options must be declared with `default=argparse.SUPPRESS`, since None is a valid value.
    """
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def _add_option(
    group: argparse._ArgumentGroup, name: str, description: str | None, keywords: dict[str, Any]
) -> None:
    text = " ".join((description or "").split()).replace("%", "%%")
    group.add_argument(
        f"--{name.replace('_', '-')}", help=text, default=argparse.SUPPRESS, **keywords
    )


def _parse_header(text: str) -> bool | list[str]:
    return {"yes": True, "no": False}.get(text.lower(), split_names(text))


def _iter_members(annotation: object) -> Iterator[object]:
    """Yields the classes and the literal values that an annotation allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin is Annotated:
        yield from _iter_members(arguments[0])
    elif origin is get_origin(int | str):
        for argument in arguments:
            yield from _iter_members(argument)
    else:
        yield origin or annotation


def _get_metavar(members: list[object]) -> str:
    if tuple in members:
        return "NAME[,NAME...]"
    return "X" if float in members else "N" if int in members and str not in members else "NAME"


def _make_value_parser(members: list[object]) -> Callable[[str], object]:
    def parse_value(text: str) -> object:
        if text in members:
            return text
        # Text of type `str | int` is a class name, and "none" may be one.
        if text == "none" and NoneType in members and not (str in members and int in members):
            return None
        if tuple in members and "," in text:
            return split_names(text)
        if str in members or not (int in members or float in members):
            return text
        with suppress(ValueError):
            return float(text) if float in members else int(text)
        raise argparse.ArgumentTypeError(
            f"invalid {'float' if float in members else 'int'} value: {text!r}"
        )

    return parse_value
