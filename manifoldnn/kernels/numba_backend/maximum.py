"""The columnwise maximum over each row's edges, and its gradient."""

import math

from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.memory import allocate_like
from manifoldnn.kernels.numba_backend.launch import Floats, Int32s, Int64s, Kernel
from manifoldnn.kernels.numba_backend.simd import (
    clamp_min,
    compare_unequal,
    create_zeros,
    load_masked,
    mask_nonpositive,
    prefetch_range,
    store_vector,
    widen_vector,
)
from manifoldnn.kernels.numba_backend.spmm import LOOKAHEAD, partition_rows
from manifoldnn.kernels.numba_backend.threads import get_part_count

_VECTOR_SIZE = 32


@Kernel
def reduce_maxima(
    part: int,
    part_count: int,
    row_pointers: Int64s,
    columns: Int32s,
    row_count: int,
    width: int,
    x: Floats,
    maxima: Floats,
    tie_counts: Floats,
) -> None:
    """`RectifiedKernels.max_spmm`."""
    zero, last_edge = create_zeros(x, _VECTOR_SIZE), row_pointers[row_count] - 1
    for row in range(*partition_rows(row_pointers, row_count, part, part_count)):
        begin, end = row_pointers[row], row_pointers[row + 1]
        for column in range(0, width, _VECTOR_SIZE):
            count, one = width - column, zero + 1.0
            maximum, ties, nan_count = zero - math.inf if begin < end else zero, zero, zero
            for edge in range(begin, end):
                prefetch_index = columns[min(edge + LOOKAHEAD, last_edge)] * width + column
                prefetch_range(x, prefetch_index, _VECTOR_SIZE + 1)
                value = load_masked(x, columns[edge] * width + column, count, zero)
                previous, maximum = maximum, clamp_min(maximum, value)
                ties = ties * (one - compare_unequal(maximum, previous))
                ties = ties + (one - compare_unequal(maximum, value))
                nan_count = nan_count + compare_unequal(value, value)
            ties = ties + (one - compare_unequal(maximum, zero))
            maximum = maximum + mask_nonpositive(zero + math.nan, nan_count)
            store_vector(maxima, row * width + column, count, maximum)
            store_vector(tie_counts, row * width + column, count, ties)


@Kernel
def sum_matches(
    part: int,
    part_count: int,
    row_pointers: Int64s,
    columns: Int32s,
    row_count: int,
    width: int,
    x: Floats,
    maxima: Floats,
    values: Floats,
    out: Floats,
) -> None:
    """`RectifiedKernels.sum_matches`."""
    zero, last_edge = create_zeros(x, _VECTOR_SIZE), row_pointers[row_count] - 1
    for row in range(*partition_rows(row_pointers, row_count, part, part_count)):
        for column in range(0, width, _VECTOR_SIZE):
            count, total = width - column, widen_vector(zero)
            row_vector = load_masked(x, row * width + column, count, zero)
            for edge in range(row_pointers[row], row_pointers[row + 1]):
                prefetch_index = columns[min(edge + LOOKAHEAD, last_edge)] * width + column
                prefetch_range(maxima, prefetch_index, _VECTOR_SIZE + 1)
                prefetch_range(values, prefetch_index, _VECTOR_SIZE + 1)
                index = columns[edge] * width + column
                differs = compare_unequal(row_vector, load_masked(maxima, index, count, zero))
                value = load_masked(values, index, count, zero)
                total = total + widen_vector(mask_nonpositive(value, zero + 1.0 - differs))
            store_vector(out, row * width + column, count, total)


def _launch_kernel(kernel: Kernel, csr: CsrIndex, x: Tensor, *others: Tensor) -> None:
    part_count = get_part_count(csr.edge_count * x.size(1))
    rows = csr.row_pointers, csr.column_indices, csr.row_count, x.size(1)
    kernel(x.dtype, part_count, *rows, x.contiguous(), *others)


def compute_maxima(csr: CsrIndex, x: Tensor) -> tuple[Tensor, Tensor]:
    """Launch `reduce_maxima`."""
    maxima, tie_counts = (allocate_like(x, csr.row_count, x.size(1)) for _ in range(2))
    _launch_kernel(reduce_maxima, csr, x, maxima, tie_counts)
    return maxima, tie_counts


def compute_matching_sums(csr: CsrIndex, x: Tensor, maxima: Tensor, values: Tensor) -> Tensor:
    """Launch `sum_matches`."""
    out = allocate_like(x, *x.shape)
    _launch_kernel(sum_matches, csr, x, maxima.contiguous(), values.contiguous(), out)
    return out
