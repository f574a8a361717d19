"""A table of edges or nodes, independent of its file format."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype, is_numeric_dtype

from manifoldnn.data.columns.parsing import (
    casefold_name,
    infer_decimal_mark,
    is_missing_number,
    is_number,
    normalize_cell,
    parse_number,
    strip_non_alphanumeric,
)
from manifoldnn.data.errors import DataError, format_list, format_option, format_value
from manifoldnn.data.options import Column

MAX_COLUMNS = 100_000
SAMPLE_ROWS = 200

_NUMERIC_KINDS = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
_SEQUENCE_TYPES = (list, tuple, np.ndarray)


@dataclass
class Declarations:
    """What a file states about its edges, outside the table. `None` means not stated.

    Attributes:
        directed: Whether the edges are directed: one value, or one per row.
        bipartite: Whether sources and targets have separate ids.
        weight_column: The column of weights, if it is not named `weight`.
        edge_count: The number of rows.
        has_size_line: Whether a Matrix Market banner announces a first row of sizes.
        side_ids: All source ids and all target ids of a bipartite graph.
    """

    directed: bool | np.ndarray | None = None
    bipartite: bool | None = None
    weight_column: str | None = None
    edge_count: int | None = None
    has_size_line: bool = False
    side_ids: tuple[list[str], list[str]] | None = None


@dataclass
class Table:
    """Column names, and a function that fetches columns once their roles are known.

    Attributes:
        file: The name of the source in messages.
        format: The name of the format.
        names: One distinct name per column. An unnamed column is named after its position.
        read_columns: Takes the arguments of `fetch_columns`, and returns the unconverted columns.
        row_noun: What messages call a row: `row`, or `node` and `edge` in a graph format.
        has_header: Whether the names come from the file.
        has_names: Whether the columns have names, from the file or the user, or only positions.
        separator: The separator, if the file is delimited text.
        decimal: The decimal mark, if an option or the first rows determine it.
        sample: The first rows, as text.
        declared: What the file states about its edges.
        notes: Decisions that the user should check.
    """

    file: str
    format: str
    names: list[str]
    read_columns: Callable[[list[str], list[str]], pd.DataFrame]
    row_noun: str = "row"
    has_header: bool = True
    has_names: bool = True
    separator: str | None = None
    decimal: str | None = None
    sample: list[list[str]] = field(default_factory=list)
    declared: Declarations = field(default_factory=Declarations)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check_width(self.file, len(self.names))
        self._names_by_key = {casefold_name(n): n for n in self.names} | {n: n for n in self.names}

    @classmethod
    def from_frame(cls, file: str, format: str, frame: pd.DataFrame, row_noun: str) -> Table:
        """Wraps columns that are already in memory. Rows are numbered from 1."""
        names = normalize_header(file, [str(name) for name in frame.columns])
        frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1)).set_axis(names, axis=1)
        return cls(file, format, names, lambda a, b: frame[a + b], row_noun, decimal=".")

    @property
    def is_graph_format(self) -> bool:
        """Whether the format itself defines the nodes and the endpoints of each edge."""
        return self.row_noun != "row"

    def fetch_columns(self, text: list[str], numeric: list[str]) -> pd.DataFrame:
        """Returns columns that are numeric or `Categorical` of `str`, indexed by row number.

        Args:
            text: The columns that must stay text.
            numeric: The columns that may be numeric. A column of vectors becomes one column per
                entry, and other nested values are dropped with a note.
        """
        frame = self._convert_columns(self.read_columns(text, numeric), text, numeric)
        # Arrow retains freed memory, which would add to the peak of building the graph.
        pa.default_memory_pool().release_unused()
        return frame

    def _convert_columns(
        self, frame: pd.DataFrame, text: list[str], numeric: list[str]
    ) -> pd.DataFrame:
        numbers = [name for name, dtype in frame.dtypes[numeric].items() if dtype.kind in "iuf"]
        converted: dict[str, pd.Categorical | np.ndarray] = {}
        for name, column in frame.drop(columns=numbers).items():
            if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "O":
                column = column.astype(object)  # Arrow cannot factorize nested values.
            kind = infer_dtype(column) if column.dtype == object else None
            is_nested = kind not in (None, "string") and any(map(_is_nested, column))
            if name in text or not (is_nested or kind in _NUMERIC_KINDS):
                converted[name] = _convert_to_categories(column, is_nested)
            elif is_nested:
                converted |= _expand_vectors(self, column)
            else:
                converted[name] = column.to_numpy(np.float64, na_value=np.nan)
        return pd.concat([frame[numbers], pd.DataFrame(converted, frame.index)], axis=1)

    def add_note(self, note: str) -> None:
        """Records a decision that the user should check."""
        self.notes.append(f"{self.file}: {note}")

    def find_column(self, column: Column) -> str | None:
        """Looks up a column by name, then by position."""
        text = str(column)
        if isinstance(column, str) and (name := self._names_by_key.get(text)):
            return name
        if text.isdecimal() and len(text) < 10:
            return self.names[int(text) - 1] if 1 <= int(text) <= len(self.names) else None
        return self._names_by_key.get(casefold_name(text))

    def require_columns(self, columns: Iterable[Column] | None, option: str) -> list[str]:
        """Looks up the columns that an option names, without repeats."""
        return list(dict.fromkeys(self.require_column(c, option) for c in columns or ()))

    def require_column(self, column: Column, option: str) -> str:
        """Looks up the column that an option names."""
        if (name := self.find_column(column)) is None:
            raise DataError(
                f"{format_option(option)} names {format_value(column)}, but "
                f"{self.describe_columns()}"
            )
        return name

    def find_conventional_column(self, candidates: Iterable[str]) -> str | None:
        """Returns the column with the earliest of these names, ignoring case and punctuation."""
        names = {strip_non_alphanumeric(name): name for name in reversed(self.names)}
        return next((names[name] for name in candidates if name in names), None)

    def describe_columns(self) -> str:
        """Lists the columns, for a message."""
        if self.has_names:
            return f"the columns of {self.file} are {format_list(self.names)}."
        return f"{self.file} has no header: give a position from 1 to {len(self.names)}."

    def make_error(self, column: pd.Series, where: np.ndarray | int, problem: str) -> DataError:
        """Returns an error at an index of a column, or at the first true entry of a mask."""
        row = column.index[where.argmax() if isinstance(where, np.ndarray) else where]
        location = f"{self.row_noun} {row}, column {format_value(column.name)}"
        return DataError(f"{self.file}, {location}: {problem}")

    def reject_cells(self, column: pd.Series, is_invalid: np.ndarray, problem: str) -> None:
        """Raises `DataError` at the first invalid cell, if any. `{cell}` stands for its text."""
        if is_invalid.any():
            cell = format_value(column.iloc[is_invalid.argmax()])
            raise self.make_error(column, is_invalid, problem.replace("{cell}", cell))

    def parse_numbers(self, column: pd.Series, advice: str) -> np.ndarray:
        """Returns a column as float64, with NaN for missing values."""
        is_numeric = is_numeric_dtype(column)
        values = column.to_numpy(np.float64) if is_numeric else self._parse_text(column, advice)
        overflows = np.abs(values) > np.finfo(np.float32).max
        self.reject_cells(column, overflows, f"{{cell}} is not a finite float32 number. {advice}")
        return values

    def _parse_text(self, column: pd.Series, advice: str) -> np.ndarray:
        codes, cells = factorize_columns(column)
        mark = infer_decimal_mark(cells[:: 1 + len(cells) // 1000]) or infer_decimal_mark(cells)
        if (mark := mark or self.decimal) is None:
            # Spreadsheets separate with semicolons where the comma is the decimal mark.
            mark, grouping = (",", ".") if self.separator == ";" else (".", ",")
            self.reject_cells(
                column,
                np.array([grouping in cell and is_number(cell) for cell in cells], bool)[codes],
                f"{{cell}} is ambiguous: {grouping!r} could mark decimals or thousands. "
                f"Give the decimal mark with {format_option('decimal')}.",
            )
        # pandas parses the plain cells in one call, which leaves only the few unusual ones.
        plain = cells if mark == "." else [c.replace(".", "_").replace(",", ".") for c in cells]
        values = pd.to_numeric(np.array(plain, object), errors="coerce").astype(np.float64)
        nan_codes = np.flatnonzero(np.isnan(values)).tolist()
        unparsed = [i for i in nan_codes if not is_missing_number(cells[i])]
        values[unparsed] = np.array([parse_number(cells[i], mark) for i in unparsed], np.float64)
        is_invalid = np.isin(codes, [i for i in unparsed if np.isnan(values[i])])
        problem = f"{{cell}} is not a number like 1234{mark}5. {advice}"
        self.reject_cells(column, is_invalid, problem)
        return values[codes]


def factorize_columns(*columns: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Returns the code of each cell of the concatenated text columns, and the normalized values.

    Values may repeat after normalization. A missing cell has the value `""`.
    """
    # `union_categoricals` gives the same result, but hashes the categories several times.
    categories = [column.cat.categories.to_numpy(object) for column in columns]
    merged, values = pd.factorize(np.concatenate(categories))
    lookups = np.split(merged, np.cumsum([*map(len, categories)])[:-1])
    pairs = zip(lookups, columns, strict=True)
    codes = np.concatenate([np.append(lookup, -1)[c.array.codes] for lookup, c in pairs])
    cells = [normalize_cell(cell) for cell in values.tolist()]
    if (is_empty := codes < 0).any():
        codes[is_empty] = len(cells)
        cells.append("")
    return codes, cells


def _is_nested(value: object) -> bool:
    return isinstance(value, (*_SEQUENCE_TYPES, set, dict, bytes, bytearray))


def _convert_to_categories(column: pd.Series, is_nested: bool) -> pd.Categorical:
    if is_nested:
        column = column.map(
            lambda v: str(v.tolist() if isinstance(v, np.ndarray) else v), na_action="ignore"
        )
    codes, values = pd.factorize(column)
    if not isinstance(column.dtype, pd.StringDtype):
        merged, values = pd.factorize(np.array([str(value) for value in values.tolist()], object))
        codes = np.append(merged, -1)[codes]
    return pd.Categorical.from_codes(codes, pd.Index(values, dtype=object))


def _expand_vectors(table: Table, column: pd.Series) -> dict[str, np.ndarray]:
    is_present = column.notna().to_numpy()
    vectors = column[is_present].tolist()
    try:
        if not all(isinstance(vector, _SEQUENCE_TYPES) for vector in vectors):
            raise TypeError
        vectors = [np.ma.filled(np.ma.asarray(v).astype(np.float64), np.nan) for v in vectors]
    except TypeError, ValueError:
        table.add_note(f"column {format_value(column.name)} is not read: it holds nested values.")
        return {}
    if len({vector.shape for vector in vectors}) > 1 or vectors[0].ndim != 1:
        raise DataError(
            f"{table.file}: column {format_value(column.name)} holds lists of different lengths. "
            f"Pad them, or exclude the column with {format_option('ignore')}."
        )
    entries = np.full((len(vectors[0]), len(column)), np.nan)
    entries[:, is_present] = np.stack(vectors, axis=1)
    return {f"{column.name}[{index}]": values for index, values in enumerate(entries)}


def check_width(file: str, width: int) -> None:
    """Rejects a table with more than `MAX_COLUMNS` columns."""
    if width > MAX_COLUMNS:
        raise DataError(
            f"{file} has {width:,} columns; the limit is {MAX_COLUMNS:,}. "
            "Save one row per edge or node, or pass tensors to Graph.from_pyg."
        )


def normalize_header(file: str, cells: Sequence[str]) -> list[str]:
    """Returns distinct column names. An empty name becomes `unnamed` and its position."""
    names = [normalize_cell(cell) or f"unnamed {index}" for index, cell in enumerate(cells, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(
            f"{file}: the header names {format_list(repeated)} twice. Rename one column."
        )
    return names
