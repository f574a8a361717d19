"""Sorts an edge list into a `CsrIndex`: a stable counting sort, with one histogram per part."""

from array import array

import torch
from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.memory import allocate_indices
from manifoldnn.kernels.numba_backend.launch import (
    Int32s,
    Int64s,
    Kernel,
    partition_range,
    reinterpret_word,
)
from manifoldnn.kernels.numba_backend.simd import offset_pointer, prefetch_range
from manifoldnn.kernels.numba_backend.spmm import LOOKAHEAD

# The phases, as bits. Several parts need a launch for each, but one part runs all in one launch.
_COUNT, _SCAN, _SCATTER = 1, 2, 4
# Below this many edges, neither a second part nor prefetching repays its cost.
_MIN_PARALLEL_EDGES = 1 << 15


def sort_csr(rows: Tensor, columns: Tensor, size: tuple[int, int]) -> CsrIndex:
    """`Backend.sort_csr`. Raises an IndexError if an index is outside `size`."""
    edge_count, row_count, is_invalid = rows.size(0), size[0], array("q", (0,))
    part_count = 1
    if edge_count >= _MIN_PARALLEL_EDGES:
        # With this bound, several histograms have no more entries than there are edges.
        part_count = max(min(torch.get_num_threads(), edge_count // max(row_count, 1)), 1)
    results = rows.new_empty(row_count + 1), *map(allocate_indices, (edge_count, edge_count))
    cursors = allocate_indices(part_count * row_count)
    edges, buffers = (rows.contiguous(), columns.contiguous(), edge_count), (cursors, *results)
    flag_address = is_invalid.buffer_info()[0]
    for phases in (_COUNT, _SCAN, _SCATTER) if part_count > 1 else (_COUNT | _SCAN | _SCATTER,):
        sort_edges(torch.float32, part_count, phases, *edges, *size, *buffers, flag_address)
        if is_invalid[0]:
            raise IndexError(f"edge_index refers to a node that does not exist among {size} nodes.")
    return CsrIndex(*results)


@Kernel
def sort_edges(
    part: int,
    part_count: int,
    phases: int,
    rows: Int64s,
    columns: Int64s,
    edge_count: int,
    row_count: int,
    column_count: int,
    cursors: Int32s,
    row_pointers: Int64s,
    column_indices: Int32s,
    permutation: Int32s,
    flag_address: int,
) -> None:
    """Run `phases` on one part of the edges. It sets the flag if an index is out of range.

    `cursors[part, row]` is first the part's edge count in that row, then its next output index.
    """
    start, stop = partition_range(edge_count, part, part_count)
    part_cursors = offset_pointer(cursors, part * row_count)
    if phases & _COUNT:
        for row in range(row_count):
            part_cursors[row] = 0
        for edge in range(start, stop):
            if not (0 <= rows[edge] < row_count and 0 <= columns[edge] < column_count):
                reinterpret_word(flag_address, row_pointers)[0], phases = 1, 0
                break
            part_cursors[rows[edge]] += 1
    if phases & _SCAN and part == 0:
        total = 0
        for row in range(row_count):
            row_pointers[row] = total
            slot = row
            while slot < part_count * row_count:
                cursors[slot], total = total, total + cursors[slot]
                slot += row_count
        row_pointers[row_count] = total
    if phases & _SCATTER:
        for edge in range(start, stop):
            if edge_count >= _MIN_PARALLEL_EDGES:
                ahead = part_cursors[rows[min(edge + LOOKAHEAD, stop - 1)]]
                prefetch_range(column_indices, ahead, 1)
                prefetch_range(permutation, ahead, 1)
            index = part_cursors[rows[edge]]
            part_cursors[rows[edge]] = index + 1
            column_indices[index], permutation[index] = columns[edge], edge
