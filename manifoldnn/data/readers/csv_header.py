"""Reads what precedes the data of delimited text: title rows, declarations and the header."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise

from manifoldnn.data.columns.parsing import is_missing_number, is_number
from manifoldnn.data.errors import DataError, format_option, format_value
from manifoldnn.data.readers.csv_dialect import (
    MAX_TITLE_ROWS,
    CsvHead,
    HeaderHints,
    Row,
    split_lines,
)
from manifoldnn.data.readers.table import Declarations

# A property that all ids of a file may share, and that column names usually lack.
_ID_PATTERNS = [re.compile(pattern) for pattern in (r"\d", r"[./@]", r"^[A-Z]", r"^[^a-z]*$")]
_KONECT_HEADER = re.compile(r"%\s*(sym|asym|bip)\s+(\w+)")


@dataclass(frozen=True)
class CsvLayout:
    """The position and the header of the table in delimited text.

    Attributes:
        width: The number of cells in a row.
        start: The index of the first line of data.
        names: The cells of the header, if there is one.
        titles: The lines above the table.
        sample: The first rows of data.
    """

    width: int
    start: int
    names: list[str] | None
    titles: list[str]
    sample: list[list[str]]


def infer_layout(file: str, text: str, head: CsvHead, hints: HeaderHints) -> CsvLayout:
    """Finds the header, if there is one, and the first row of data."""
    rows, width, separator = head.rows, head.width, head.separator
    first = _skip_titles(rows, width, hints)
    first_row, names = rows[first], None
    body = [row.cells for row in rows[first + 1 :] if len(row.cells) == width]
    if _is_header(file, first_row, body, hints, partial(_occurs_in_another_row, text, separator)):
        names = _align_header(first_row.cells, body, head.lines[first_row.start], separator)
        width, start = len(names), first_row.stop
    else:
        # Without a header below them, only one-cell rows are titles; other short rows are data.
        first = next(i for i, row in enumerate(rows) if i == first or not _is_title_row(row.cells))
        start, body = rows[first].start, [first_row.cells, *body]
        if head.comments and hints.header is None:
            commented = split_lines({0: head.comments[-1].lstrip("#% ")}, separator)
            cells = commented[0].cells if commented else []
            if len(cells) == width and (separator != " " or hints.is_certain_header(cells)):
                names = None if any(map(is_number, cells)) else cells
    titles = [head.lines[row.start].strip(" \t,;|") for row in rows[:first]]
    return CsvLayout(width, start, names, titles, [row for row in body if len(row) == width])


def parse_declarations(lines: list[str]) -> Declarations:
    """Reads the KONECT, SNAP and Matrix Market conventions from the comments above a table."""
    declared, text = Declarations(), "\n".join(lines)
    declared.has_size_line = "%matrixmarket" in text.lower()
    if konect := next(filter(None, map(_KONECT_HEADER.match, lines)), None):
        declared.directed, declared.bipartite = konect[1] == "asym", konect[1] == "bip"
        declared.weight_column = "3" if konect[2] in ("positive", "posweighted") else None
    elif not re.search(r"(?i)\b(?:undirected|(?:not|non)\W+(?:an?\s+)?directed)\b", text):
        statement = r"(?im)^\W*directed(?:\s*[:=]\s*(?:true|yes|1))?\W*$|\bdirected\s+(?:\w+\s+)?"
        if re.search(statement + r"(?:graph|network|edge)", text):
            declared.directed = True
    if counts := re.search(r"(?i)\bnodes:\s*\d+\s+edges:\s*(\d{1,15})\b", text):
        declared.edge_count = int(counts[1])
    return declared


def _is_title_row(cells: list[str]) -> bool:
    nonempty = [cell for cell in cells if cell]
    return len(nonempty) == 1 and not is_number(nonempty[0])


def _skip_titles(rows: list[Row], width: int, hints: HeaderHints) -> int:
    """Returns the index of the header, or of the first row of data."""
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if abs(len(row.cells) - width) <= 1 and hints.is_certain_header(row.cells):
            return index
        if _is_data(row.cells, width, hints):
            break
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        cells = row.cells
        is_full = len(cells) == width and (width == 1 or not _is_title_row(cells))
        if _is_data(cells, width, hints) or (is_full and not cells[0].endswith(":")):
            return index
    return 0


def _is_data(cells: list[str], width: int, hints: HeaderHints) -> bool:
    if cells[0] in hints.ids or is_number(cells[0]):
        return len(cells) == width or all(map(is_number, filter(None, cells)))
    return len(cells) == width > 2 and all(cells) and any(map(is_number, cells))


def _is_header(
    file: str,
    first_row: Row,
    body: list[list[str]],
    hints: HeaderHints,
    is_repeated: Callable[[str], bool],
) -> bool:
    cells = first_row.cells
    if hints.header is not None:
        return hints.header is True or (hints.is_default and hints.is_certain_header(cells))
    if hints.is_certain_header(cells):
        return True
    if cells[0] in hints.ids:
        return False
    # pandas numbers the columns that have no names, after an empty cell for its index.
    indices = [str(index) for index in range(len(cells))]
    if cells == ["", *indices[:-1]] and len(cells) > 2 or cells == indices and len(cells) > 4:
        return True
    if any(map(is_number, cells)):
        # Numbers can be names too, such as years, but then the ids below are of another kind.
        has_numeric_ids = len(body) > 1 and all(is_number(row[0]) for row in body)
        return (has_numeric_ids and not any(map(is_number, cells[:2]))) or (
            (not cells[0] or _has_year_names(cells, body)) and hints.is_likely_header(cells)
        )
    for name, *column in islice(zip(cells, *body, strict=False), 50):
        values = [cell for cell in column if not is_missing_number(cell)]
        if not is_missing_number(name) and 2 * sum(map(is_number, values)) > len(values):
            return True
    if not cells[0]:
        return sum(map(bool, cells)) > 1
    stem = cells[0].rstrip("0123456789")
    if stem not in ("", cells[0]) and all(row[0].startswith(stem) for row in body):
        return False
    if any(is_repeated(cell) for cell in cells[:5] if cell):
        return False
    if len(hints.ids) or hints.is_likely_header(cells) or _differs_from_ids(cells, body):
        return True
    if not body:
        return False
    raise DataError(
        f"{file}, row {first_row.start + 1}: {format_value(', '.join(cells))} could be a header "
        f"or data. Set {format_option(hints.option)} to yes or no (True or False)."
    )


def _has_year_names(cells: list[str], body: list[list[str]]) -> bool:
    """Whether the numbers in a row are ordered years, and those below them are not years."""
    is_year = re.compile(r"(?:18|19|20|21)\d\d").fullmatch
    columns = [index for index, cell in enumerate(cells) if is_number(cell)]
    years = [cells[index] for index in columns]
    if not body or 0 in columns or len(body[0]) != len(cells) or not all(map(is_year, years)):
        return False
    is_ordered = {a < b for a, b in pairwise(years)} != {True, False}
    return is_ordered and not any(all(is_year(row[i]) for i in columns) for row in body)


def _differs_from_ids(cells: list[str], body: list[list[str]]) -> bool:
    ids = {cell for row in body for cell in row[:2] if cell}
    return len(ids) >= 5 and any(
        all(map(pattern.search, ids)) and not any(map(pattern.search, cells[:2]))
        for pattern in _ID_PATTERNS
    )


def _occurs_in_another_row(text: str, separator: str, cell: str) -> bool:
    """Whether a cell of the first row is also a complete cell in another row."""
    # The pattern starts with the literal, which lets the regex engine search for it quickly.
    literal, row_count = re.escape(cell.replace('"', '""')), 0
    inside_cell = rf'[^\s"{re.escape(separator)}]'
    pattern = rf"{literal}(?<!{inside_cell}{literal})(?!{inside_cell}).*"
    for match in islice(re.finditer(pattern, text), 1000):
        line = text[text.rfind("\n", 0, match.start()) + 1 : match.end()]
        row_count += any(cell in row.cells for row in split_lines({0: line}, separator))
        if row_count > 1:
            return True
    return False


def _align_header(names: list[str], body: list[list[str]], line: str, separator: str) -> list[str]:
    """Corrects the two ways in which a valid header differs in width from its rows."""
    if not body:
        return names
    width = len(body[0])
    if len(names) < width and not any(any(row[len(names) :]) for row in body):
        return names + [""] * (width - len(names))
    if len(names) == width - 1 and line.startswith('"') and separator in " \t":
        return ["", *names]  # R's write.table gives the row names no heading.
    return names if any(names[width:]) else names[:width]
