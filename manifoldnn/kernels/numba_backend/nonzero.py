"""Finds the nonzero entries of a dense matrix that is mostly zero."""

from typing import Any

import torch
from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.numba_backend.launch import (
    Floats,
    Int32s,
    Int64s,
    Kernel,
    jit_inline,
    partition_range,
)
from manifoldnn.kernels.numba_backend.simd import (
    compare_unequal,
    create_zeros,
    load_masked,
    load_vector,
    offset_pointer,
    prefetch_range,
    sum_vector,
)
from manifoldnn.kernels.numba_backend.threads import get_part_count
from manifoldnn.kernels.reference import Nonzeros

# Above this density, a dense product is as fast as finding the nonzeros and summing them.
_MAX_DENSITY = 0.15
_PREFETCH_DISTANCE = 1024


@jit_inline
def _count_row(row: Floats, width: int) -> int:
    zero, tail = create_zeros(row, 32), width // 32 * 32
    counts = compare_unequal(load_masked(row, tail, width - tail, zero), zero)
    for column in range(0, tail, 32):
        prefetch_range(row, column + _PREFETCH_DISTANCE, 32)
        counts = counts + compare_unequal(load_vector(row, column, zero), zero)
    return int(sum_vector(counts))


@Kernel
def count_nonzeros(
    part: int, part_count: int, x: Floats, row_count: int, width: int, counts: Int64s
) -> None:
    """Count each row's nonzeros."""
    for row in range(*partition_range(row_count, part, part_count)):
        counts[row] = _count_row(offset_pointer(x, row * width), width)


@Kernel
def list_nonzeros(
    part: int,
    part_count: int,
    x: Floats,
    row_count: int,
    width: int,
    row_pointers: Int64s,
    columns: Int64s,
    rows: Int64s,
    values: Floats,
) -> None:
    """Write the nonzeros row by row."""
    zero = create_zeros(x, 16)
    for row in range(*partition_range(row_count, part, part_count)):
        entry, end, entries = (
            row_pointers[row],
            row_pointers[row + 1],
            offset_pointer(x, row * width),
        )
        for low in range(0, width, 16):
            if sum_vector(compare_unequal(load_masked(entries, low, width - low, zero), zero)) == 0:
                continue
            # Writing always, and advancing only past nonzeros, avoids an unpredictable branch.
            for column in range(low, min(low + 16, width)):
                if entry < end:
                    columns[entry] = column
                    entry += entries[column] != 0
        for index in range(row_pointers[row], entry):
            rows[index], values[index] = row, entries[columns[index]]


@Kernel
def compare_nonzeros(
    part: int,
    part_count: int,
    x: Floats,
    row_count: int,
    width: int,
    row_pointers: Int64s,
    columns: Int32s,
    values: Floats,
    mismatch_flag: Int64s,
) -> None:
    """Set `mismatch_flag[0]` unless the listed nonzeros are exactly those of `x`."""
    is_equal = True
    for row in range(*partition_range(row_count, part, part_count)):
        entries = offset_pointer(x, row * width)
        is_equal &= _count_row(entries, width) == row_pointers[row + 1] - row_pointers[row]
        for entry in range(row_pointers[row], row_pointers[row + 1]):
            is_equal &= entries[columns[entry]] == values[entry]
    if not is_equal:
        mismatch_flag[0] = 1


def find_nonzeros(x: Tensor, previous: Nonzeros | None) -> Nonzeros | None:
    """`Backend.find_nonzeros`. `previous` must come from a matrix of the same shape and dtype."""
    if previous is None:
        sample = x[:: max(len(x) // 16, 1)]
        if sample.count_nonzero() > 2 * _MAX_DENSITY * sample.numel():
            return None
    matrix: tuple[Any, ...] = x.dtype, get_part_count(x.numel()), x.contiguous(), *x.shape
    if previous is not None:
        mismatch_flag, csr = x.new_zeros(1, dtype=torch.int64), previous.csr
        compare_nonzeros(
            *matrix, csr.row_pointers, csr.column_indices, previous.values, mismatch_flag
        )
        if not mismatch_flag.item():
            return previous
    row_pointers = x.new_zeros(len(x) + 1, dtype=torch.int64)
    count_nonzeros(*matrix, row_pointers[1:])
    count = int(row_pointers.cumsum_(0)[-1])
    if count > _MAX_DENSITY * x.numel():
        return None
    index, values = row_pointers.new_zeros(2, count), x.new_zeros(count)
    list_nonzeros(*matrix, row_pointers, index[0], index[1], values)
    permutation = torch.arange(count, dtype=torch.int32, device=x.device)
    return Nonzeros(
        index, CsrIndex(row_pointers, index[0].int(), permutation, is_presorted=True), values
    )
