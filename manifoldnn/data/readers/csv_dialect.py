"""Infers the separator and the comment syntax from the first lines of delimited text."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile

from manifoldnn.data.columns.parsing import SPREADSHEET_ERROR, is_number, normalize_cell
from manifoldnn.data.errors import DataError, format_option, format_value
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.table import SAMPLE_ROWS, check_width

_SEPARATORS = "\t;,| "  # In order of preference.
_SAMPLE_CHARACTERS = 200_000
MAX_TITLE_ROWS = 30
_BLANK = r'(?:[ \t,;|\xa0]|"")*+'
_COMMENT = {
    # By default `#word` is not a comment, since it may be an id.
    None: r"[#%][#%=*-]*+(?:[ \t].*|[,;]*+)",
    True: r"[#%].*",
    False: "",
}


@dataclass(frozen=True)
class HeaderHints:
    """The evidence that distinguishes a header from data in one kind of table.

    Attributes:
        option: The name of the option that overrides the inference.
        header: That option's value.
        is_certain_header: Whether some cells are certainly column names.
        is_likely_header: Whether they are, given that none of them occurs again in the file.
        ids: The node ids, if they are known.
        is_default: Whether `header` is a default, which a certain header overrides.
    """

    option: str
    header: bool | Sequence[str] | None
    is_certain_header: Callable[[list[str]], bool]
    is_likely_header: Callable[[list[str]], bool]
    ids: Collection[str] = ()
    is_default: bool = False


@dataclass(frozen=True)
class Row:
    """The cells on lines `start` to `stop - 1`, counted from 0."""

    start: int
    stop: int
    cells: list[str]


@dataclass(frozen=True)
class CsvHead:
    """The first rows of delimited text.

    Attributes:
        separator: The character between cells.
        width: The usual number of cells in a row.
        lines: The lines that are not blank or comments, by their index.
        rows: The same lines, split into cells.
        comments: The comment lines above them.
    """

    separator: str
    width: int
    lines: dict[int, str]
    rows: list[Row]
    comments: list[str]


def get_skipped_line_pattern(comments: bool | None) -> str:
    """Returns a regular expression for a line without data: blank, a code fence or a comment."""
    return rf"{_BLANK}(?:```[a-z]*|{_COMMENT[comments]})?"


def collapse_whitespace(text: str) -> str:
    """Reduces each unquoted run of spaces and tabs to one space, and strips each line."""
    if '"' in text:
        text = re.sub(r'(?<!\S)("(?:[^"\n]|"")*+")|[ \t]+', lambda match: match[1] or " ", text)
    else:
        text = text.replace("\t", " ")
        while "  " in text:
            text = text.replace("  ", " ")
    return text.replace(" \n", "\n").replace("\n ", "\n").strip(" ")


def read_head(file: str, text: str, options: ReadOptions, hints: HeaderHints) -> CsvHead:
    """Splits the first lines of a text that ends in a line feed."""
    lines, comments = _read_first_lines(text, options.comments)
    if not lines:
        raise DataError(f"{file} holds no rows. Check that it was saved completely.")
    check_width(file, max(max(map(line.count, _SEPARATORS)) for line in lines.values()) + 1)
    is_inferred = options.comments is None
    prefixed = dict(takewhile(_has_comment_prefix, lines.items())) if is_inferred else {}
    unprefixed = {index: line for index, line in lines.items() if index not in prefixed} or lines
    if (separator := options.separator) is None:
        # A list of names under the single heading "id" is one column, even if they hold spaces.
        first_line = next(iter(unprefixed.values()))
        is_single_column = first_line.isidentifier() and hints.is_certain_header([first_line])
        separator = "," if is_single_column else _infer_separator(unprefixed)
    rows = split_lines(unprefixed, separator)
    if not rows:
        raise DataError(f"{file}: its first line is not a row of a table. Save it as CSV.")
    head = CsvHead(separator, _get_modal_width(rows)[0], unprefixed, rows, comments)
    if len(unprefixed) == len(lines):
        return head
    if _are_comments(file, prefixed, head, hints):
        comments += prefixed.values()
        return head
    return CsvHead(separator, head.width, lines, split_lines(lines, separator), comments)


@contextmanager
def disable_cell_size_limit() -> Iterator[None]:
    """Within the block, `csv.reader` accepts cells of more than 131,072 characters."""
    previous_limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


@disable_cell_size_limit()
def split_lines(lines: dict[int, str], separator: str) -> list[Row]:
    """Splits lines, given by their index, into rows of normalized cells.

    A last row whose quoted cell continues past `lines` is omitted, since its width is unknown.
    """
    indices = list(lines)
    prepare = collapse_whitespace if separator == " " else str
    reader = csv.reader(
        (prepare(line) + "\n" for line in (*lines.values(), "")),
        delimiter=separator,
        skipinitialspace=True,
    )
    rows, consumed = [], 0
    for cells in reader:
        if reader.line_num <= len(indices):
            stop = indices[reader.line_num - 1] + 1
            rows.append(Row(indices[consumed], stop, [*map(normalize_cell, cells)] or [""]))
            consumed = reader.line_num
    return rows


def _read_first_lines(text: str, comments: bool | None) -> tuple[dict[int, str], list[str]]:
    """Returns the first lines with data, by their index, and the comment lines above them."""
    lines: dict[int, str] = {}
    preamble, size, index, position = "", 0, 0, 0
    skipped_lines = re.compile(rf"(?:{get_skipped_line_pattern(comments)}\n)*+")
    while len(lines) < SAMPLE_ROWS and (size < _SAMPLE_CHARACTERS or len(lines) < 5):
        skipped = skipped_lines.match(text, position)
        start = skipped.end() if skipped else position
        if start == len(text):
            break
        if not lines:
            preamble = text[:start]
        index += text.count("\n", position, start)
        position = text.index("\n", start) + 1
        lines[index] = text[start : position - 1]
        size, index = size + position - start, index + 1
    return lines, re.findall(r"[#%].*", preamble)


def _has_comment_prefix(item: tuple[int, str]) -> bool:
    return item[1][0] in "#%" and not SPREADSHEET_ERROR.match(item[1])


def _are_comments(file: str, prefixed: dict[int, str], head: CsvHead, hints: HeaderHints) -> bool:
    """Decides whether the leading lines that start like `#word` are comments or rows."""
    rows = split_lines(prefixed, head.separator)
    full_rows = [row for row in rows if len(row.cells) == head.width]
    if not full_rows or hints.is_certain_header(head.rows[0].cells):
        return True
    if any(row.cells[0] in hints.ids for row in full_rows) or full_rows[-1].cells[0] in ("#", "%"):
        return False
    last_cells = [rows[-1].cells[0].lstrip("#%"), *rows[-1].cells[1:]]
    if hints.is_certain_header(last_cells) or all(is_number(row.cells[0]) for row in head.rows):
        return True
    if any(cell[:1] in ("#", "%") for row in head.rows for cell in row.cells[:2]):
        return False
    raise make_comment_error(file, full_rows[0].start + 1, prefixed[full_rows[0].start])


def make_comment_error(file: str, row: int, line: str) -> DataError:
    """Returns the error for a line that could be a comment or a row."""
    return DataError(
        f"{file}, row {row}: {format_value(line)} could be a comment or data. Pass "
        f"{format_option('comments')} to skip such lines, or --no-comments to read them."
    )


def _get_modal_width(rows: list[Row]) -> tuple[int, float]:
    """Returns the most frequent width and its frequency, in the rows below any titles."""
    body = rows[min(len(rows) // 2, MAX_TITLE_ROWS) :]
    if not body:
        return 1, 0.0
    width, count = max(Counter(len(row.cells) for row in body).items(), key=lambda w: w[::-1])
    return width, count / len(body)


def _infer_separator(lines: dict[int, str]) -> str:
    rows = {candidate: split_lines(lines, candidate) for candidate in _SEPARATORS}
    consistency = {}
    for candidate, split in rows.items():
        width, frequency = _get_modal_width(split)
        consistency[candidate] = frequency if width > 1 else 0.0
    best = max(_SEPARATORS[:-1], key=lambda candidate: consistency[candidate])
    if not consistency[best]:
        return " " if consistency[" "] else ","
    if consistency[" "] < 1:
        return best
    # Ids may contain spaces, so a space is the separator only if `best` is clearly wrong.
    if not any(best in re.sub(r'(?<!\S)"(?:[^"]|"")*+"(?!\S)', "", s) for s in lines.values()):
        return " "
    tokens, cells = rows[" "][-1].cells, rows[best][-1].cells
    if best == "," and len(tokens) > 2:
        decimals = (re.fullmatch(r"-?\d+,\d+", token) for token in tokens if "," in token)
        return " " if "," not in tokens[0] and all(decimals) else best
    if best == "\t":
        has_merged_ids = " " in cells[0] and all(token.isdecimal() for token in cells[0].split())
        has_row_without_tab = any(len(row.cells) == 1 for row in rows[best][1:])
        is_rectangular = len({len(row.cells) for row in rows[" "]}) == 1
        return " " if has_merged_ids or (has_row_without_tab and is_rectangular) else best
    return best
