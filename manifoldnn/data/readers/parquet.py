"""Reads a Parquet file as a `Table`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from manifoldnn.data.errors import DataError, format_cause, make_format_error
from manifoldnn.data.readers.table import Table, normalize_header

MAX_CELLS = 2_000_000_000


def open_parquet(path: Path) -> Table:
    """Opens a table, of which only the fetched columns are read."""
    with _open_file(path) as file:
        fields, row_count = file.schema_arrow.names, file.metadata.num_rows
    field_by_name = dict(zip(normalize_header(str(path), fields), fields, strict=True))

    def read_columns(text: list[str], numeric: list[str]) -> pd.DataFrame:
        selected = [field_by_name[name] for name in text + numeric]
        if (cell_count := row_count * len(selected)) > MAX_CELLS:
            raise DataError(
                f"{path} has {cell_count:,} cells to read; the limit is {MAX_CELLS:,}. Build "
                "tensors and pass them to Graph.from_pyg."
            )
        with _open_file(path) as file:
            columns = file.read(selected).select(selected).rename_columns(text + numeric)
            types = [pa.int64() if pa.types.is_duration(t) else t for t in columns.schema.types]
            columns = columns.cast(pa.schema(zip(text + numeric, types, strict=True)))
            # Otherwise an integer column with nulls becomes float64, which rounds long ids.
            frame = columns.to_pandas(integer_object_nulls=True, ignore_metadata=True)
        return frame.set_axis(pd.RangeIndex(1, row_count + 1))

    return Table(str(path), "Parquet", list(field_by_name), read_columns)


@contextmanager
def _open_file(path: Path) -> Iterator[ParquetFile]:
    try:
        with pa.OSFile(str(path)) as source:
            yield ParquetFile(source)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise make_format_error(path, "Parquet", format_cause(error)) from error
