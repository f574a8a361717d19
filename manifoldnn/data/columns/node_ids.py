"""Node ids: text that is compared exactly, after undoing a spreadsheet's number formatting."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd

from manifoldnn.data.columns.parsing import (
    MISSING,
    SPREADSHEET_ERROR,
    casefold_name,
    find_missing_markers,
)
from manifoldnn.data.errors import DataError, format_list, format_value
from manifoldnn.data.readers.table import Table, factorize_columns

TOTAL_LABELS = frozenset({"total", "totals", "total:", "sum", "grand total", "subtotal"})

_DECIMAL = re.compile(r"-?\d{1,30}(?:[.,]\d{1,30}(?:[eE]\+?\d{1,2})?|[eE]\+\d{1,2})?")


@dataclass
class IdColumns:
    """Columns of ids, factorized together.

    Attributes:
        table: The table of the columns.
        columns: The columns as they were fetched.
        codes: The index in `ids` of each cell, `(columns, rows)`.
        ids: The ids. One may occur twice, if it was spelled in two ways.
    """

    table: Table
    columns: tuple[pd.Series, ...]
    codes: np.ndarray
    ids: list[str]

    @classmethod
    def factorize(cls, table: Table, *columns: pd.Series) -> IdColumns:
        """Factorizes text columns of equal length."""
        codes, ids = factorize_columns(*columns)
        return cls(table, columns, codes.reshape(len(columns), -1), ids)

    def make_error(self, cells: np.ndarray | int, problem: str) -> DataError:
        """Returns an error at the first cell of a mask `(columns, rows)`, or with a given code."""
        row, column = np.argwhere((self.codes == cells if isinstance(cells, int) else cells).T)[0]
        return self.table.make_error(self.columns[column], row, problem)

    def find_missing(self, *, among_text: bool) -> list[int]:
        """Returns the codes of the cells that denote no node.

        Args:
            among_text: Whether markers such as `NULL` count even if the other ids are text.
        """
        text_ids = {code: name for code, name in enumerate(self.ids) if not name.isdecimal()}
        markers = {name for name in text_ids.values() if len(name) < 6 and name.lower() in MISSING}
        is_numeric = len(text_ids) < len(self.ids) and all(
            name in markers or name == "None" or _DECIMAL.fullmatch(name)
            for name in text_ids.values()
        )
        if is_numeric:
            markers.add("None")
        elif among_text and markers:
            markers = find_missing_markers(set(self.ids)) - {"?", "na"} | {"None"}
        else:
            markers = {"", "None"} if among_text else {""}
        return [
            code
            for code, name in text_ids.items()
            if name in markers or (name[0] == "#" and SPREADSHEET_ERROR.fullmatch(name))
        ]

    def reject_missing(self, cells: np.ndarray, advice: str = "") -> None:
        """Raises `DataError` if a cell of the mask `(columns, rows)` is set."""
        if cells.any():
            name = self.ids[self.codes.T[cells.T][0]]
            problem = f"{format_value(name)} is not a node id" if name else "the node id is empty"
            advice = advice if name else ""
            raise self.make_error(cells, f"{problem}. Enter the id, or delete the row.{advice}")

    def get_canonical_ids(self, skipped_codes: list[int]) -> list[str]:
        """Returns the ids, with `12.0` as `12` if all but `skipped_codes` are integers."""
        skipped = set(skipped_codes)
        text_ids = {
            code: name
            for code, name in enumerate(self.ids)
            if not name.isdecimal() and code not in skipped
        }
        for code, name in text_ids.items():
            if "\n" in name:
                raise self.make_error(code, "the node id spans several lines. Check its quotes.")
        if not text_ids or not all(map(_DECIMAL.fullmatch, text_ids.values())):
            return self.ids
        values = {code: Decimal(name.replace(",", ".")) for code, name in text_ids.items()}
        for code, value in values.items():
            if abs(value) >= 10**11 and len(value.as_tuple().digits) <= value.adjusted():
                raise self.make_error(
                    code,
                    f"the id {format_value(text_ids[code])} has lost digits, as when a spreadsheet "
                    "rounds a long number. Export the ids as text.",
                )
        # 12.0 is node 12, but 12.000 may be node 12000, and 1.10 is not 1.1.
        if any(value != int(value) for value in values.values()) or any(
            name[-4:] in (".000", ",000") for name in text_ids.values()
        ):
            return self.ids
        return [
            str(int(values[code])) if code in values and not name[1:].isdecimal() else name
            for code, name in enumerate(self.ids)
        ]


def sort_ids(ids: list[str]) -> list[str]:
    """Sorts ids, numerically if all are numbers, so that the order of rows has no effect."""
    ids = sorted(ids)
    return sorted(ids, key=len) if all(map(str.isdecimal, ids)) else ids


def get_similarity_key(name: str) -> str:
    """Returns an id without letter case, spaces, commas and leading zeros."""
    return name.casefold().replace(" ", "").replace(",", "").lstrip("0")


def is_total_label(name: str) -> bool:
    """Returns whether an id is the heading of a row of totals."""
    return casefold_name(name) in TOTAL_LABELS


def find_id_warnings(ids: list[str]) -> Iterator[str]:
    """Describes ids that are valid, but may be typing errors."""
    keys = list(map(get_similarity_key, ids))
    if keys != ids and not (index := pd.Index(keys, dtype=object)).is_unique:
        similar = np.flatnonzero(index == index[index.duplicated().argmax()])[:2]
        pair = format_list([ids[index] for index in similar])
        yield f"ids are compared exactly, so {pair} are two nodes."
    text_ids = [name for name in ids if not name.lstrip("-").isdecimal()]
    if text_ids and 4 * len(text_ids) < len(ids):
        yield f"the ids are integers, except {format_list(text_ids, 3)}."
