"""The options of `load`. Each is declared once, here; the command line derives its flags."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    TypeAdapter,
    ValidationError,
)
from pydantic.dataclasses import dataclass

from manifoldnn.data.errors import DataError, format_option

if TYPE_CHECKING:
    from pandas import DataFrame
else:
    DataFrame = object  # `--help` must not import pandas. The reader checks the type.

Column = str | int
"""A column's name in any letter case, or its position, counted from 1."""

TargetType = Literal["class", "regression", "multilabel"]


def _declare_metavar(metavar: str | None) -> object:
    return Field(json_schema_extra={"metavar": metavar})


def _wrap_single_column(value: object) -> object:
    return (value,) if isinstance(value, str | int) else value


def _parse_none(value: object) -> object:
    return False if value == "none" else value


def _parse_separator(value: str | None) -> str | None:
    value = "\t" if value in ("\\t", "tab") else value
    if value is not None and (len(value.encode()) != 1 or value in '"\r\n\0'):
        raise ValueError("it must be one ASCII character; a space matches any run of whitespace")
    return value


_Flag = Annotated[bool | None, _declare_metavar(None)]
_Column = Annotated[Column | None, _declare_metavar("COLUMN")]
_LabelColumns = Annotated[Column | tuple[Column, ...] | None, _declare_metavar("COLUMN")]
_Columns = Annotated[
    tuple[Column, ...] | None, BeforeValidator(_wrap_single_column), _declare_metavar("COLUMN,...")
]
_DetectedColumn = Annotated[
    StrictBool | Column | None, BeforeValidator(_parse_none), _declare_metavar("COLUMN|none")
]
_Header = Annotated[bool | tuple[str, ...] | None, _declare_metavar("yes|no|NAME,...")]


@dataclass(
    frozen=True, kw_only=True, config=ConfigDict(extra="forbid", use_attribute_docstrings=True)
)
class ReadOptions:
    """The keywords of `load`, which are also options of every command. `None` means unset.

    A column is given by its name, in any letter case, or by its position, counted from 1.
    """

    root: Annotated[str | os.PathLike[str] | None, _declare_metavar("DIR")] = None
    """The directory of named data sets. Default: $MANIFOLDNN_DATA, else the user's cache."""
    nodes: Annotated[str | os.PathLike[str] | DataFrame | None, _declare_metavar("FILE")] = None
    """A node table with ids, features and labels, one row per node."""
    label: _LabelColumns = None
    """The label column, or several: of the nodes, else of the edges. Default: label or class."""
    target_type: Annotated[TargetType | None, _declare_metavar("TYPE")] = None
    """class, regression or multilabel. Default: inferred from the labels."""
    directed: _Flag = None
    """Whether edges are directed. Default: undirected, unless the file declares otherwise."""
    bipartite: _Flag = None
    """Whether sources and targets have separate ids. Default: as the file declares."""
    source_column: _Column = None
    """The source node of each edge. Default: source, from or similar, else the first column."""
    target_column: _Column = None
    """The target node of each edge. Default: target, to or similar, else the second column."""
    id_column: _Column = None
    """The ids in the node table. Default: id or similar, else the first column."""
    weight: _DetectedColumn = None
    """The edge weights, or none. Default: a column named weight, or the entries of a matrix."""
    merge_weights: Annotated[Literal["sum", "min"] | None, _declare_metavar("sum|min")] = None
    """How the weights of a repeated edge are merged; min suits lengths. Default: sum."""
    edge_label: _LabelColumns = None
    """The label column of the edges, or several."""
    signed: _Flag = None
    """Whether the edge classes are the signs of the edge labels."""
    edge_features: _Columns = None
    """The edge columns to use as edge features. Default: none."""
    split_column: _DetectedColumn = None
    """The column of train, val and test, or none. Default: split, or train_mask and so on."""
    time_column: _Column = None
    """The column of timestamps (numbers or dates) of the nodes or edges, for a temporal split."""
    features: _Columns = None
    """The node columns to use as features. Default: all but ids, titles, dates and labels."""
    categorical: _Columns = None
    """Feature columns whose values are categories, even if they are numeric."""
    ignore: _Columns = None
    """Columns to exclude."""
    node_attributes: _Flag = None
    """Whether the continuous node attributes of a TU data set are features. Default: yes."""
    header: _Header = None
    """Whether the edge list has a header, or the column names of one that has none."""
    node_header: _Header = None
    """Whether the node table has a header, or the column names of one that has none."""
    separator: Annotated[str | None, AfterValidator(_parse_separator), _declare_metavar("CHAR")] = (
        None
    )
    """The character between cells, or tab. A space matches any run of whitespace."""
    decimal: Annotated[Literal[".", ","] | None, _declare_metavar("CHAR")] = None
    """The decimal mark, a period or a comma, for ambiguous numbers such as 1,500."""
    encoding: Annotated[str | None, _declare_metavar("NAME")] = None
    """The character encoding of text files. Default: UTF-8."""
    comments: _Flag = None
    """Whether a line that starts with a hash or percent sign is a comment. Default: inferred."""
    sheet: Annotated[str | None, _declare_metavar("NAME")] = None
    """The worksheet that holds the edges, in a workbook that has several."""

    @classmethod
    def from_json(cls, values: Mapping[str, object]) -> Self:
        """Validates keywords, or the result of `to_json`.

        Raises:
            DataError: If an option is unknown or has an invalid value.
        """
        try:
            return TypeAdapter(cls).validate_python(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = format_option(str(first["loc"][0])) if first["loc"] else "read options"
            cause = first["msg"].removeprefix("Value error, ")
            raise DataError(f"Invalid {name}: {cause}. Got {first['input']!r:.80}.") from None

    def to_json(self) -> dict[str, JsonValue]:
        """Returns the options that are set as JSON values, except for the locations of files."""
        portable = self.unset_options("root", "nodes")
        return TypeAdapter(type(self)).dump_python(portable, mode="json", exclude_none=True)

    def get_set_names(self) -> list[str]:
        """Returns the names of the options that are not `None`."""
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def with_defaults(self, defaults: ReadOptions) -> Self:
        """Returns a copy in which each unset option has its value in `defaults`."""
        names = set(defaults.get_set_names()).difference(self.get_set_names())
        return replace(self, **{name: getattr(defaults, name) for name in names})

    def unset_options(self, *names: str) -> Self:
        """Returns a copy in which the named options are unset."""
        unset: dict = dict.fromkeys(names)
        return replace(self, **unset)

    def require_no_columns(self, source_name: str) -> None:
        """Rejects the options that select columns, for a source that has none."""
        applicable = {"root", "directed", "bipartite", "target_type", "node_attributes"}
        for name in self.get_set_names():
            value = getattr(self, name)
            if name not in applicable and (name == "nodes" or value not in (False, ())):
                raise DataError(
                    f"{source_name} defines its own features and labels, so "
                    f"{format_option(name)} does not apply. Remove it."
                )
