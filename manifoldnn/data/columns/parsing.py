"""Parses the text of a cell as a name, a number, a boolean or a missing value."""

import re
import unicodedata
from collections.abc import Collection, Iterable

MISSING = frozenset({"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n"})
"""The case-folded markers of a missing value."""
BOOLEANS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
SPREADSHEET_ERROR = re.compile(r"#(?:N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")

_MISSING_NUMBER = MISSING | {"-", "--", "–", "—", ".", "none"}
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\ufeff\u200b]")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[+-]?\d+)?"
    )
    for mark, group in [(".", ","), (",", ".")]
}


def normalize_cell(text: str) -> str:
    """Strips outer whitespace and invisible characters, and normalizes accents and digits."""
    if text.isascii() and text.isprintable():
        return text.strip()
    text = _INVISIBLE.sub("", text).replace("\xa0", " ").strip()
    return unicodedata.normalize("NFKC" if text.isdecimal() else "NFC", text)


def casefold_name(text: str) -> str:
    """Returns the form in which names are compared, ignoring letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", normalize_cell(text)).casefold().split())


def strip_non_alphanumeric(name: str) -> str:
    """Returns the case-folded letters and digits of a name: `Node ID` matches `node_id`."""
    return "".join(filter(str.isalnum, casefold_name(name)))


def get_category_key(text: str) -> str:
    """Returns the form in which classes and categories are compared.

    `Red.` is `red`, and `1.0` is `1`. Codes such as `1.1` and `1.10`, or `007` and `7`, differ.
    """
    text = casefold_name(text)
    if match := re.fullmatch(r"\+?(-?\d+)(?:\.0{1,2})?", text):
        return match[1]
    return text.removesuffix(".") or text


def get_value_key(key: str) -> str | float:
    """Returns the number or boolean that a category key denotes, or else the key."""
    value = BOOLEANS.get(key, parse_number(key, "."))
    return key if value is None or abs(value) >= 2**53 else value


def find_missing_markers(cells: Collection[str]) -> set[str]:
    """Returns those of a text column's distinct cells that denote a missing value."""
    # `Na` (sodium) and `Nan` (a given name) are values.
    markers = {cell for cell in cells if casefold_name(cell) in MISSING} - {"Na", "Nan"}
    codes = [cell for cell in cells if cell not in markers]
    if max(map(len, codes), default=0) == 2 and all(map(str.isalpha, codes)):
        # Among two-letter codes, NA is Namibia or North America.
        markers -= {"NA"} if all(map(str.isupper, codes)) else set()
        markers -= {"na"} if all(map(str.islower, codes)) else set()
    return markers


def parse_number(text: str, decimal: str) -> float | None:
    """Parses a number with the given decimal mark. Returns `None` for other text."""
    text = casefold_name(text).replace("−", "-").replace("’", "'")
    if not _NUMBER[decimal].fullmatch(text):
        return None
    group = "," if decimal == "." else "."
    return float(text.replace(group, "").replace(" ", "").replace("'", "").replace(decimal, "."))


def is_number(text: str) -> bool:
    """Returns whether the text is a number under either decimal mark."""
    return parse_number(text, ".") is not None or parse_number(text, ",") is not None


def is_missing_number(text: str) -> bool:
    """Returns whether the text denotes a missing value in a numeric column."""
    return casefold_name(text) in _MISSING_NUMBER


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Returns the mark that most cells imply, as `1,5` does and `1,500` does not, or `None`."""
    majority = sum(
        (parse_number(cell, ".") is not None) - (parse_number(cell, ",") is not None)
        for cell in cells
        if "." in cell or "," in cell
    )
    return "." if majority > 0 else "," if majority < 0 else None
