"""Reads CSV, TSV and whitespace-separated text as a `Table`."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from manifoldnn.data.columns.parsing import infer_decimal_mark, is_number
from manifoldnn.data.errors import DataError, format_cause, format_list, format_option
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.csv_dialect import (
    HeaderHints,
    collapse_whitespace,
    disable_cell_size_limit,
    get_skipped_line_pattern,
    make_comment_error,
    read_head,
    split_lines,
)
from manifoldnn.data.readers.csv_header import infer_layout, parse_declarations
from manifoldnn.data.readers.table import Table, normalize_header

_SEPARATOR_NAMES = {" ": "spaces", "\t": "tabs", ",": "commas", ";": "semicolons"}
_BLOCK_BYTES = 1 << 24  # Arrow's parser rejects a row that is longer than a block.
_NETWORKX_ATTRIBUTES = re.compile(r"(?m)([ \t,;])\{((?:'[^{\n]*)?)\}$")
_NETWORKX_WEIGHT = re.compile(r"'weight': (?:np\.\w+\()?([-+.\w]+)")


def open_delimited(
    file: str, text: str, options: ReadOptions, hints: HeaderHints, *, is_edge_list: bool
) -> Table:
    """Opens text that ends in a line feed."""
    attribute_count, has_weights = 0, False
    if is_edge_list and "}\n" in text:
        text, attribute_count, has_weights = _extract_networkx_weights(text)
    head = read_head(file, text, options, hints)
    layout = infer_layout(file, text, head, hints)
    header = layout.names
    if not isinstance(hints.header, bool | None) and header is None:
        header = list(hints.header)
        if len(header) != layout.width:
            raise DataError(
                f"{format_option(hints.option)} gives {len(header)} names, "
                f"but {file} has {layout.width} columns."
            )
    elif header and hints.header is True and is_edge_list and all(map(is_number, header)):
        header = None  # A line of sizes, which names no column.
    names = normalize_header(file, header or [str(n) for n in range(1, layout.width + 1)])
    cells = (cell for row in layout.sample for cell in row[1 + is_edge_list :])
    decimal = options.decimal or infer_decimal_mark(islice(cells, 5000))

    if head.separator == " ":
        text = collapse_whitespace(text)
    data_text, line_numbers = _remove_skipped_lines(text, layout.start, options.comments)
    if not data_text:
        raise DataError(f"{file} has a header but no rows. Check that it was saved completely.")
    if options.comments is None and not all(is_number(row[0]) for row in layout.sample):
        _check_comment_markers(file, text, data_text, head.separator, len(names), layout.start)
    mark = decimal or ("," if head.separator == ";" else ".")
    body = _CsvBody(file, data_text, line_numbers, head.separator, names, mark, is_edge_list)
    table = Table(
        file,
        "text",
        names,
        body.read_columns,
        has_header=layout.names is not None,
        has_names=header is not None,
        separator=head.separator,
        decimal=decimal,
        sample=layout.sample,
        declared=parse_declarations(head.comments + layout.titles),
    )
    if layout.titles:
        table.add_note(f"skipped {format_list(layout.titles, 3)} above the table.")
    if attribute_count:
        table.add_note("of NetworkX's {...} edge attributes, only weight is read.")
    if has_weights:
        table.declared.weight_column = names[-1]
    return table


def _extract_networkx_weights(text: str) -> tuple[str, int, bool]:
    """Replaces the attribute dictionaries of `write_edgelist` with a weight column, if any."""
    has_weights = "'weight': " in text

    def replace_attributes(match: re.Match[str]) -> str:
        weight = _NETWORKX_WEIGHT.search(match[2])
        return match[1] + (weight[1] if weight else "1") if has_weights else ""

    text, count = _NETWORKX_ATTRIBUTES.subn(replace_attributes, text)
    return text, count, has_weights and count > 0


def _remove_skipped_lines(text: str, start: int, comments: bool | None) -> tuple[str, np.ndarray]:
    """Returns the data lines from index `start` on, and their line numbers."""
    position = 0
    for _ in range(start):
        position = text.index("\n", position) + 1
    text = "\n" + text[position:]
    is_data = np.ones(text.count("\n") - 1, bool)
    chunks, position, line = [], 0, 0
    # The lookahead rejects an ordinary line at its first character, which halves the time.
    for run in re.finditer(rf"\n(?!\w)(?:{get_skipped_line_pattern(comments)}\n)++", text):
        chunks.append(text[position : run.start() + 1])
        line += chunks[-1].count("\n") - (position == 0)
        count = run[0].count("\n") - 1
        is_data[line : line + count] = False
        position, line = run.end(), line + count
    return "".join([*chunks, text[position:]])[1:], np.flatnonzero(is_data) + start + 1


def _check_comment_markers(
    file: str, text: str, data_text: str, separator: str, width: int, start: int
) -> None:
    """Rejects a skipped comment that is also a valid row whose id is `#`, as in a token graph."""
    if separator not in " \t" or not ("#" in text or "%" in text):
        return
    checked = set()
    for match in re.finditer(rf"(?m)^([#%][#%=*-]*){separator}.*", text):
        marker, rows = match[1], split_lines({0: match[0]}, separator)
        if marker in checked or not rows or len(rows[0].cells) != width:
            continue
        checked.add(marker)
        row = text.count("\n", 0, match.start()) + 1
        is_id = re.search(rf"{separator}{re.escape(marker)}[{separator}\n]", data_text)
        if is_id or (separator == "\t" and row > start):
            raise make_comment_error(file, row, match[0])


def _strip_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strips outer whitespace, and replaces an empty cell with null."""
    cells = pc.ascii_trim_whitespace(cells)
    return pc.if_else(pc.equal(cells, ""), None, cells)


@dataclass
class _CsvBody:
    """The data lines of a file, and their dialect."""

    file: str
    text: str
    line_numbers: np.ndarray
    separator: str
    names: list[str]
    decimal: str
    is_edge_list: bool

    def read_columns(self, text: list[str], numeric: list[str]) -> pd.DataFrame:
        """Parses some columns, and indexes the rows by the line on which each starts."""
        content = self._normalize_quotes() if '"' in self.text else self.text
        try:
            cells = pyarrow.csv.read_csv(
                pa.BufferReader(content.encode()),
                pyarrow.csv.ReadOptions(column_names=self.names, block_size=_BLOCK_BYTES),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator, newlines_in_values='"' in content
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(text + numeric, pa.large_string()),
                    include_columns=text + numeric,
                ),
            )
        except pa.ArrowInvalid as error:
            self._validate_rows()
            raise DataError(
                f"Cannot read {self.file} as a table ({format_cause(error)}). Save it again as CSV."
            ) from error
        starts = (
            self.line_numbers if len(cells) == len(self.line_numbers) else self._validate_rows()
        )
        if len(starts) != len(cells):
            raise DataError(f"{self.file} has inconsistent quotes. Save it again as CSV.")
        columns = {name: _strip_cells(cells[name]) for name in text + numeric}
        columns |= {name: self._parse_plain_numbers(columns[name]) for name in numeric}
        return pa.table(columns).to_pandas().set_axis(starts)

    def _normalize_quotes(self) -> str:
        """Validates the quotes, which Arrow does not, and removes the spaces before them."""
        delimiters, quoted = rf"\n{re.escape(self.separator)}", r'"(?:[^"]++|"")*+"'
        padding, unquoted = "" if self.separator == " " else " *+", f"[^{delimiters}]*+"
        # In a node table, free text such as a title may continue after a closing quote.
        suffix = padding if self.is_edge_list else unquoted
        cell = rf'{padding}(?:{quoted}{suffix}|(?!"){unquoted})'
        if not re.fullmatch(rf"(?:{cell}[{delimiters}])*+", self.text):
            self._validate_rows()
        if not padding or ' "' not in self.text:
            return self.text
        return re.sub(rf"(?<![^{delimiters}]){padding}({quoted})", r"\1", self.text)

    def _parse_plain_numbers(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """Returns float64, or the unchanged cells if one needs `Table.parse_numbers`."""
        plain = cells
        if self.decimal == ",":
            plain = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
        with suppress(pa.ArrowInvalid):
            return plain.cast(pa.float64())
        return cells

    @disable_cell_size_limit()
    def _validate_rows(self) -> list[int]:
        """Raises at the first malformed row. If there is none, returns each row's first line."""
        lines = (match[0] for match in re.finditer(r".*\n", self.text))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        separator_name = _SEPARATOR_NAMES.get(self.separator, repr(self.separator))
        starts, consumed = [], 0
        try:
            for cells in reader:
                if len(cells) != len(self.names):
                    raise DataError(
                        f"{self.file}, row {self.line_numbers[consumed]}: expected "
                        f"{len(self.names)} cells separated by {separator_name}, but found "
                        f"{len(cells)}: {format_list(cells, 4)}. Complete or delete the row, quote "
                        f"cells that hold the separator, or set {format_option('separator')}."
                    )
                starts.append(self.line_numbers[consumed])
                consumed = reader.line_num
        except csv.Error as error:
            raise DataError(
                f"{self.file}, row {self.line_numbers[consumed]}: a quoted cell is not terminated "
                f"({error}). Close the quote, and double any quote inside the cell."
            ) from error
        return starts
