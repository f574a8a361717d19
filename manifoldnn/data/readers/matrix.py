"""Reads a SciPy sparse matrix or a Matrix Market file as a graph."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
from scipy import sparse

from manifoldnn.data.errors import DataError, format_cause, make_format_error
from manifoldnn.data.graph import MAX_IMPLIED_NODES
from manifoldnn.data.options import ReadOptions
from manifoldnn.data.readers.records import GraphTables
from manifoldnn.data.readers.table import Declarations, Table
from manifoldnn.data.readers.text import read_text


def read_matrix_market(path: Path, options: ReadOptions) -> GraphTables:
    """Reads a matrix whose rows and columns are numbered from 1."""
    text = read_text(path, options.encoding)
    # SciPy requires this spelling of the banner, which the format defines as case-insensitive.
    content = re.sub(r"(?i)\A\s*%+matrixmarket", "%%MatrixMarket", text).encode()
    try:
        rows, columns, entry_count, _, kind, _ = scipy.io.mminfo(io.BytesIO(content))
        if entry_count > 2 * len(content):
            raise ValueError(f"it declares {entry_count:,} entries, and is too short to hold them")
        _check_size((rows, columns), entry_count)
        matrix = scipy.io.mmread(io.BytesIO(content), spmatrix=False)
    except (ValueError, OverflowError) as error:
        raise make_format_error(path, "Matrix Market", format_cause(error)) from error
    return convert_matrix(matrix, options, str(path), "Matrix Market", 1, kind != "pattern")


def convert_matrix(
    matrix: sparse.sparray | sparse.spmatrix | np.ndarray,
    options: ReadOptions,
    file: str = "the matrix",
    format: str = "SciPy",
    first_id: int = 0,
    has_values: bool = True,
) -> GraphTables:
    """Reads each non-zero entry as an edge from its row to its column.

    A matrix that is not square is a bipartite graph.
    """
    entries = sparse.coo_array(matrix, copy=True)
    try:
        if entries.ndim != 2 or entries.dtype.kind == "c":
            raise ValueError(f"it must be real and 2-D, but is {entries.dtype} {entries.shape}")
        if np.isnan(entries.data).any():
            raise ValueError("an entry is NaN; use 0 for an absent edge")
        _check_size(entries.shape, entries.nnz)
        row_count, column_count = entries.shape
        if options.bipartite is False and row_count != column_count:
            raise ValueError(f"it is {row_count} x {column_count}, but must be square or bipartite")
    except ValueError as error:
        raise DataError(f"Cannot read {file} as a graph: {error}.") from error
    entries = entries.tocsr().tocoo()  # Sums duplicate entries.
    entries.eliminate_zeros()
    row_ids, column_ids = ([str(i + first_id) for i in range(size)] for size in entries.shape)
    declared, nodes = Declarations(weight_column="value"), None
    if options.bipartite or row_count != column_count:
        declared.bipartite, declared.side_ids = True, (row_ids, column_ids)
    else:
        nodes = Table.from_frame(file, format, pd.DataFrame({"id": row_ids}, dtype=object), "node")
        declared.directed = bool((entries != entries.T).nnz)
        if not declared.directed:
            entries = sparse.tril(entries, format="coo")
    frame = pd.DataFrame({"source": entries.row + first_id, "target": entries.col + first_id})
    if has_values and entries.dtype != bool:
        frame["value"] = entries.data
    edges = Table.from_frame(file, format, frame, "edge")
    edges.declared = declared
    return GraphTables(edges, nodes)


def _check_size(shape: tuple[int, ...], entry_count: int) -> None:
    limit = 2 * entry_count + MAX_IMPLIED_NODES
    if min(shape) == 0 or max(shape) > limit:
        raise ValueError(
            f"it declares {shape[0]:,} x {shape[1]:,} nodes for {entry_count:,} entries; the limit "
            f"is 1 to {limit:,} per side"
        )
