"""Reads a pandas DataFrame as a `Table`."""

import pandas as pd
from pandas.api.types import is_float_dtype, is_numeric_dtype

from manifoldnn.data.columns.names import ID_LIKE, ID_NAMES
from manifoldnn.data.columns.parsing import strip_non_alphanumeric
from manifoldnn.data.errors import DataError
from manifoldnn.data.readers.table import SAMPLE_ROWS, Table


def open_frame(frame: pd.DataFrame, *, is_edge_list: bool) -> Table:
    """Opens a frame. Its index becomes a column if it is named, or if it holds the node ids."""
    file = "the edge DataFrame" if is_edge_list else "the node DataFrame"
    if frame.columns.empty and is_edge_list:
        raise DataError(f"{file} has no columns. It needs a source and a target column.")
    has_names = not frame.columns.equals(pd.RangeIndex(frame.shape[1]))
    if is_edge_list and has_names and len(frame) > 1 and frame.index.equals(frame.columns):
        raise DataError(
            f"{file} looks like an adjacency matrix. Pass networkx.from_pandas_adjacency(frame)."
        )
    if not has_names:
        frame = frame.set_axis(range(1, frame.shape[1] + 1), axis=1)
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    elif not is_edge_list and _has_ids_in_index(frame):
        frame = frame.set_axis(frame.index.to_flat_index().rename("id")).reset_index()
    table = Table.from_frame(file, "DataFrame", frame, "row")
    table.has_header = table.has_names = has_names
    if is_edge_list:
        rows = frame.head(SAMPLE_ROWS).astype(object).to_numpy()
        table.sample = [[str(cell) for cell in row] for row in rows]
    return table


def _has_ids_in_index(frame: pd.DataFrame) -> bool:
    names = [str(name) for name in frame.columns]
    if not names:
        return True
    if ID_LIKE.fullmatch(names[0]) or any(
        strip_non_alphanumeric(n) in ID_NAMES[:-1] for n in names
    ):
        return False
    first = frame.iloc[:, 0]
    is_id_column = not is_float_dtype(first) and first.astype(str).is_unique
    return not (is_id_column and is_numeric_dtype(frame.index))
