"""Writes tables as Parquet, or as CSV that is safe to open in a spreadsheet."""

import re
from pathlib import Path

import pandas as pd

from manifoldnn.tasks.storage.atomic_write import PathLike, atomic_write

_PARQUET_SUFFIXES = (".parquet", ".pq")
# A signed number, such as the rating -10, is not a formula. Leading apostrophes are skipped, so
# that `=1` and `'=1` both gain one and stay distinct.
_FORMULA = re.compile(r"'*(?![+-](?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\Z)(?:[\t\r\n]|\s*[=+@-])")


def write_table(table: pd.DataFrame, path: PathLike, overwrite: bool = False) -> None:
    """Writes `table` atomically: as Parquet if `path` ends in `.parquet` or `.pq`, else as CSV.

    In CSV, an apostrophe is prepended to text that a spreadsheet would evaluate as a formula.
    """
    with atomic_write(path, overwrite) as temporary_path:
        if Path(path).suffix.lower() in _PARQUET_SUFFIXES:
            table.to_parquet(temporary_path, index=False)
            return
        escaped = table.rename(columns=_escape_formula)
        for name in escaped.select_dtypes(exclude="number"):
            escaped[name] = escaped[name].map(_escape_formula)
        # With CRLF, as in RFC 4180, a cell that contains either character is quoted.
        escaped.to_csv(temporary_path, index=False, compression=None, lineterminator="\r\n")


def is_table_path(path: PathLike) -> bool:
    """Returns whether the suffix of `path` is that of CSV or Parquet."""
    return Path(path).suffix.lower() in (".csv", *_PARQUET_SUFFIXES)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
