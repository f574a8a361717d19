"""Loops that copy, add and test rows."""

import math

from numba.types import CPointer, float64, int64

from manifoldnn.kernels.numba_backend.launch import (
    Float64s,
    Floats,
    Int32s,
    Int64s,
    Kernel,
    partition_range,
    reinterpret_word,
)
from manifoldnn.kernels.numba_backend.simd import (
    create_zeros,
    load_masked,
    prefetch_range,
    store_vector,
)

_FLOAT64S = CPointer(float64)
# So many scattered rows stay in the L1 cache while their columns are copied one by one.
_CACHED_ROWS = 128


@Kernel
def add_rows(
    part: int,
    part_count: int,
    row_count: int,
    width: int,
    out: Floats,
    out_stride: int,
    x: Floats,
    x_stride: int,
    term_count: int,
    term_stride: int,
    addend: Floats,
    has_addend: int,
    factor: Floats,
) -> None:
    """out = the sum of `term_count` matrices, which start at `x`, `term_stride` entries apart.

    The first is increased by any `addend`, and multiplied by `factor` unless that is null. Both
    have the stride of `out`.
    """
    zero, has_factor = create_zeros(out, 32), reinterpret_word(factor, int64) != 0
    for row in range(*partition_range(row_count, part, part_count)):
        for column in range(0, width, 32):
            source, target = row * x_stride + column, row * out_stride + column
            prefetch_range(x, source + 16 * x_stride, 32)
            prefetch_range(out, target + 16 * out_stride, 32)
            count = width - column
            total = load_masked(x, source, count * (term_count > 0), zero)
            if has_addend:
                total = total + load_masked(addend, target, count, zero)
            if has_factor:
                prefetch_range(factor, target + 16 * out_stride, 32)
                total = total * load_masked(factor, target, count, zero)
            for term in range(1, term_count):
                total = total + load_masked(x, source + term * term_stride, count, zero)
            store_vector(out, target, count, total)


@Kernel
def select_rows(
    part: int,
    part_count: int,
    indices: Int32s,
    row_count: int,
    width: int,
    x: Floats,
    reads_float64: int,
    out: Floats,
    writes_float64: int,
) -> None:
    """out = x[indices], or x if `indices` is null. Each is float32 unless its flag is set."""
    first_row, end_row = partition_range(row_count, part, part_count)
    for start in range(first_row, end_row, _CACHED_ROWS):
        for column in range(width):
            for row in range(start, min(start + _CACHED_ROWS, end_row)):
                index = (indices[row] if reinterpret_word(indices, int64) else row) * width + column
                value = reinterpret_word(x, _FLOAT64S)[index] if reads_float64 else x[index]
                if writes_float64:
                    reinterpret_word(out, _FLOAT64S)[row * width + column] = value
                else:
                    out[row * width + column] = value


@Kernel
def grade_heads(
    part: int,
    part_count: int,
    heads: Float64s,
    row_count: int,
    head_count: int,
    c: Float64s,
    first_limit: float,
    second_limit: float,
    is_first: int,
    grades: Int32s,
    flag: Int64s,
) -> None:
    """Raise each row's grade to the number of limits that a `head * sqrt(c)` exceeds, in one part.

    NaN exceeds both. `flag[0]` is set if a grade is positive.
    """
    scale, exceeded_count = math.sqrt(c[0]), 0
    for head in range(row_count * head_count):
        exceeded_count += not heads[head] * scale <= first_limit
    for row in range(row_count if is_first else 0):
        grades[row] = 0
    if exceeded_count:
        flag[0] = 1
        for head in range(row_count * head_count):
            value, row = heads[head] * scale, head // head_count
            grades[row] = max(grades[row], 2 - (value <= first_limit) - (value <= second_limit))
