"""Single loops over a new edge list. On a small graph, each replaces several calls of torch."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from manifoldnn.kernels.csr import SparseMatrix
from manifoldnn.kernels.numba_backend.launch import (
    Floats,
    Int64s,
    Kernel,
    partition_range,
    reinterpret_word,
)
from manifoldnn.kernels.numba_backend.threads import get_part_count


def find_node_bounds(edge_index: Tensor) -> tuple[Sequence[int], Sequence[int]]:
    """`Backend.find_node_bounds`."""
    bounds, index = array("q", (0, 0, 0, 0)), edge_index.contiguous()
    write_node_bounds(torch.float32, 1, index, index.size(1), bounds.buffer_info()[0])
    return bounds[:2], bounds[2:]


@Kernel
def write_node_bounds(
    part: int, part_count: int, edge_index: Int64s, edge_count: int, bounds_address: int
) -> None:
    """Write the minima of both endpoints, then their maxima, in one part."""
    bounds = reinterpret_word(bounds_address, edge_index)
    for endpoint in range(2):
        minimum = maximum = edge_index[endpoint * edge_count]
        for entry in range(endpoint * edge_count, (endpoint + 1) * edge_count):
            minimum, maximum = min(minimum, edge_index[entry]), max(maximum, edge_index[entry])
        bounds[endpoint], bounds[2 + endpoint] = minimum, maximum


def compute_mean_weights(matrix: SparseMatrix, dtype: torch.dtype) -> Tensor:
    """`Backend.compute_mean_weights`."""
    csr, rows = matrix.get_csr(), matrix.get_row_indices().contiguous()
    out, part_count = rows.new_empty(csr.edge_count, dtype=dtype), get_part_count(csr.edge_count)
    write_mean_weights(dtype, part_count, csr.row_pointers, rows, csr.edge_count, out)
    return out


@Kernel
def write_mean_weights(
    part: int, part_count: int, row_pointers: Int64s, rows: Int64s, edge_count: int, out: Floats
) -> None:
    """out[edge] = 1 / the number of edges in the row `rows[edge]`."""
    for edge in range(*partition_range(edge_count, part, part_count)):
        out[edge] = 1 / (row_pointers[rows[edge] + 1] - row_pointers[rows[edge]])
