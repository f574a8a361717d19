"""Loops for the shapes of matrix on which BLAS and torch's copy are slow."""

import math
from functools import cache
from itertools import pairwise

from manifoldnn.kernels.memory import round_up_to_power_of_two
from manifoldnn.kernels.numba_backend.launch import (
    REGISTER_BYTES,
    Floats,
    Kernel,
    partition_range,
)
from manifoldnn.kernels.numba_backend.simd import (
    Vector,
    create_zeros,
    get_vector_size,
    load_masked,
    load_vector,
    offset_pointer,
    prefetch_range,
    store_vector,
    sum_vector,
    transpose_8x8,
)

# This many rows of both operands stay in the L1 cache.
_TERM_BLOCK = 48
_TILE_ROWS = 6


@cache
def plan_panels(width: int, itemsize: int) -> tuple[int, list[tuple[int, int]]]:
    """Return the vector size of `multiply_matrices`, and the columns of each of its launches.

    The widest tile fills three quarters of the registers. Whole tiles are launched by themselves.
    """
    max_size = (4 if REGISTER_BYTES == 64 else 2) * REGISTER_BYTES // itemsize
    size = min(round_up_to_power_of_two(max(width, 8)), max_size)
    return size, list(pairwise(sorted({0, width - width % size, width})))


def count_tiles(row_count: int, width: int, itemsize: int) -> int:
    """Return the number of tiles in a result of `multiply_matrices`, a measure of its cost."""
    return math.ceil(row_count / _TILE_ROWS) * math.ceil(width / plan_panels(width, itemsize)[0])


def prefers_dots(column_count: int, term_count: int) -> bool:
    """Return whether `compute_row_dots` takes fewer instructions for these columns than a tile."""
    return column_count * (term_count / 8 + 12) < 2.5 * term_count


@Kernel
def multiply_matrices(
    part: int,
    part_count: int,
    a: Floats,
    b: Floats,
    row_count: int,
    term_count: int,
    width: int,
    first_column: int,
    end_column: int,
    is_transposed: int,
    accumulates: int,
    out: Floats,
    zero: Vector,
) -> None:
    """out = a @ b, for a tall `a` of shape `[row_count, term_count]`, in tiles as wide as `zero`.

    Only the given columns are written, or if `accumulates` added to. If `is_transposed`, `a` is
    stored transposed and has many terms. Each part then writes the sum of its terms to `out[part]`.
    """
    (first_row, end_row), (first_term, end_term) = (0, row_count), (0, term_count)
    if is_transposed:
        first_term, end_term = partition_range(term_count, part, part_count)
        row_stride, term_stride, block_size = 1, row_count, _TERM_BLOCK
        out = offset_pointer(out, part * row_count * width)
    else:
        first_row, end_row = partition_range(row_count, part, part_count)
        row_stride, term_stride, block_size = term_count, 1, term_count
    size = get_vector_size(zero)
    has_full_tiles = (end_column - first_column) % size == 0
    for low in range(first_term, max(end_term, first_term + 1), block_size):
        high = min(low + block_size, end_term)
        for row in range(first_row, end_row, _TILE_ROWS):
            tile_rows, left = min(_TILE_ROWS, end_row - row), offset_pointer(a, row * row_stride)
            # A last tile repeats its last row.
            last = (tile_rows - 1) * row_stride
            row1, row2 = min(row_stride, last), min(2 * row_stride, last)
            row3, row4 = min(3 * row_stride, last), min(4 * row_stride, last)
            for column in range(first_column, end_column, size):
                count = end_column - column
                sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = zero
                # Prefetching the tall operand incrementally overlaps its reads with the arithmetic.
                prefetched, step = offset_pointer(left, 3 * _TILE_ROWS * term_count), _TILE_ROWS
                if is_transposed:
                    prefetched, step = offset_pointer(left, _TERM_BLOCK * row_count), row_count
                    for term in range(
                        _TERM_BLOCK * row // row_count, _TERM_BLOCK * (row + tile_rows) // row_count
                    ):
                        prefetch_range(b, (high + term) * width + column, size)
                for term in range(low, high):
                    prefetch_range(prefetched, term * step, 1)
                    # A masked load occupies one of the two ports that multiply.
                    if has_full_tiles:
                        vector = load_vector(b, term * width + column, zero)
                    else:
                        vector = load_masked(b, term * width + column, count, zero)
                    index = term * term_stride
                    sum0 = sum0 + vector * left[index]
                    sum1 = sum1 + vector * left[index + row1]
                    sum2 = sum2 + vector * left[index + row2]
                    sum3 = sum3 + vector * left[index + row3]
                    sum4 = sum4 + vector * left[index + row4]
                    sum5 = sum5 + vector * left[index + last]
                for offset in range(tile_rows):
                    index = (row + offset) * width + column
                    if low > first_term or accumulates:
                        sum0 = sum0 + load_masked(out, index, count, zero)
                    elif not is_transposed:
                        prefetch_range(out, index + 2 * _TILE_ROWS * width, size)
                    store_vector(out, index, count, sum0)
                    sum0, sum1, sum2, sum3, sum4 = sum1, sum2, sum3, sum4, sum5


@Kernel
def compute_row_dots(
    part: int,
    part_count: int,
    a: Floats,
    b: Floats,
    row_count: int,
    term_count: int,
    column_count: int,
    out: Floats,
    out_stride: int,
) -> None:
    """out = a @ b.T, for a `b` of `column_count` rows."""
    zero, last = create_zeros(a, 16), term_count // 16 * 16
    for row in range(*partition_range(row_count, part, part_count)):
        left = offset_pointer(a, row * term_count)
        prefetch_range(left, 8 * term_count, term_count)
        tail = load_masked(left, last, term_count - last, zero)
        for column in range(column_count):
            right = offset_pointer(b, column * term_count)
            total = tail * load_masked(right, last, term_count - last, zero)
            for term in range(0, last, 16):
                total = total + load_vector(left, term, zero) * load_vector(right, term, zero)
            out[row * out_stride + column] = sum_vector(total)


@Kernel
def transpose_matrix(
    part: int, part_count: int, x: Floats, row_count: int, column_count: int, out: Floats
) -> None:
    """out = x.T, for at least 8 rows and columns."""
    first, end = partition_range((column_count + 15) // 16, part, part_count)
    for block in range(first, end):
        for low in range(0, row_count, 8):
            for left in range(16 * block, min(16 * block + 16, column_count), 8):
                # The last tiles overlap their neighbors, and write the same numbers again.
                row, column = min(low, row_count - 8), min(left, column_count - 8)
                source = offset_pointer(x, row * column_count + column)
                transpose_8x8(
                    source, column_count, offset_pointer(out, column * row_count + row), row_count
                )
