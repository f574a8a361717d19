"""Loops over the edges of a `CsrIndex`. A `weight_stride` of 0 gives all edges one weight."""

import math
from functools import cache

import torch
from numba.types import int64

from manifoldnn.kernels.memory import round_up_to_power_of_two
from manifoldnn.kernels.numba_backend.launch import (
    REGISTER_BYTES,
    WORKING_DTYPES,
    Floats,
    Int32s,
    Int64s,
    Kernel,
    jit_inline,
    partition_range,
    reinterpret_word,
)
from manifoldnn.kernels.numba_backend.simd import (
    Vector,
    clamp_max,
    clamp_min,
    compare_unequal,
    create_zeros,
    exp_negative,
    get_exponent_limit,
    get_vector_size,
    load_masked,
    load_vector,
    narrow_vector,
    offset_pointer,
    prefetch_range,
    store_vector,
    sum_vector,
    widen_vector,
)

# Edges are summed in runs of this length, and the runs in float64, so that hubs stay accurate.
RUN_LENGTH = 64
LOOKAHEAD = 16
# A table of up to this many entries stays in a core's L2 cache.
CACHED_ENTRIES = 100_000
# Above this mean degree, copying a table to huge pages costs less than its TLB misses.
MIN_HUGE_PAGE_DEGREE = 8
UNIT_WEIGHTS = {dtype: torch.ones(1, dtype=dtype, device="cpu") for dtype in WORKING_DTYPES}
"""The weights of a graph that has none, with a stride of 0."""

type EdgeArrays = tuple[Int32s, Floats, int, int]
"""The column indices, the weights, the weights' stride and the last edge's index."""


@jit_inline
def _find_first_row(row_pointers: Int64s, row_count: int, part: int, part_count: int) -> int:
    """Return where a part begins, if all parts get equal numbers of edges plus rows."""
    low, high = 0, row_count
    target_work = (row_pointers[row_count] + row_count) * part // part_count
    while low < high:
        middle = (low + high) // 2
        if row_pointers[middle] + middle < target_work:
            low = middle + 1
        else:
            high = middle
    return low


@jit_inline
def partition_rows(
    row_pointers: Int64s, row_count: int, part: int, part_count: int
) -> tuple[int, int]:
    """Return the bounds of a part's rows."""
    first_row = _find_first_row(row_pointers, row_count, part, part_count)
    return first_row, _find_first_row(row_pointers, row_count, part + 1, part_count)


@cache
def plan_tiles(width: int, itemsize: int) -> tuple[int, tuple[int, int]]:
    """Return the tile count and vector sizes of `sum_weighted`, for sums in about 8 registers."""
    tile_count = max(math.ceil((width - 8) * itemsize / (8 * REGISTER_BYTES)), 1)
    tile_width = math.ceil(width / tile_count)
    size = max(round_up_to_power_of_two(tile_width) // 2, 1)
    return tile_count, (size, round_up_to_power_of_two(tile_width - size))


def count_bands(row_count: int, edge_count: int, entry_count: int) -> int:
    """Return the `band_count` of `sum_weighted` for an x of `entry_count` entries.

    Long rows, such as the columns of sparse features, would each read all of x. Their edges are
    sorted by column, so equal segments of them read about the same band of x.
    """
    band_count = entry_count // CACHED_ENTRIES
    return band_count if band_count >= 4 and edge_count >= 32 * band_count * row_count else 1


@jit_inline
def _prefetch_tile(x: Floats, index: int, size: int, width: int) -> None:
    """Prefetch `width` entries, which may end in one more cache line than `size` aligned ones."""
    prefetch_range(x, index, size)
    prefetch_range(x, index + width - 1, 1)


@Kernel
def sum_weighted(
    part: int,
    part_count: int,
    row_pointers: Int64s,
    columns: Int32s,
    row_count: int,
    weights: Floats,
    weight_stride: int,
    x: Floats,
    x_stride: int,
    head_count: int,
    width: int,
    tile_count: int,
    band_count: int,
    prefetches: int,
    addend: Floats,
    out: Floats,
    zero: Vector,
    tail_zero: Vector,
) -> None:
    """out[i, h] = sum of weight[h] * x[j, h], in `band_count` passes over a segment of each row.

    Each of a head's `tile_count` tiles is two vectors, one at each end. They may overlap. Unless
    it is null, `addend` has the shape of `out`, and is added.
    """
    size, tail_size, stride = get_vector_size(zero), get_vector_size(tail_zero), head_count * width
    first_row, end_row = partition_rows(row_pointers, row_count, part, part_count)
    last_edge = row_pointers[row_count] - 1
    tile_width, wider_count = width // tile_count, width % tile_count
    for band in range(band_count):
        for row in range(first_row, end_row):
            begin, end = row_pointers[row], row_pointers[row + 1]
            if band_count > 1:
                low, high = partition_range(end - begin, band, band_count)
                begin, end = begin + low, begin + high
            prefetch_range(out, (row + 2) * stride, stride)
            initial = out if band else addend
            has_initial = reinterpret_word(initial, int64) != 0
            prefetch_range(initial, (row + 2) * stride, stride * has_initial)
            column, head, tile = 0, 0, 0
            while column < stride:
                tail = tile_width + (tile >= tile_count - wider_count) - tail_size
                source, target = (
                    offset_pointer(x, column),
                    offset_pointer(out, row * stride + column),
                )
                run, tail_run = zero, tail_zero
                if has_initial:
                    run = load_vector(initial, row * stride + column, zero)
                    tail_run = load_vector(initial, row * stride + column + tail, tail_zero)
                total, tail_total, first = widen_vector(zero), widen_vector(tail_zero), begin
                while True:
                    for edge in range(first, min(first + RUN_LENGTH, end)):
                        if prefetches:
                            prefetch_index = columns[min(edge + LOOKAHEAD, last_edge)]
                            _prefetch_tile(
                                source,
                                prefetch_index * x_stride,
                                size + tail_size,
                                tail + tail_size,
                            )
                        index, weight = (
                            columns[edge] * x_stride,
                            weights[edge * weight_stride + head],
                        )
                        run = run + load_vector(source, index, zero) * weight
                        tail_run = tail_run + load_vector(source, index + tail, tail_zero) * weight
                    if end - begin <= RUN_LENGTH:
                        break
                    total, tail_total = (
                        total + widen_vector(run),
                        tail_total + widen_vector(tail_run),
                    )
                    run, tail_run, first = zero, tail_zero, first + RUN_LENGTH
                    if first >= end:
                        run, tail_run = (
                            narrow_vector(total, zero),
                            narrow_vector(tail_total, tail_zero),
                        )
                        break
                store_vector(target, 0, size, run)
                store_vector(target, tail, tail_size, tail_run)
                column, tile = column + tail + tail_size, tile + 1
                if tile == tile_count:
                    head, tile = head + 1, 0


@Kernel
def factor_queries(
    part: int, part_count: int, x: Floats, count: int, out: Floats, overflows: Int64s
) -> None:
    """out = exp(-x). `overflows[0]` is set if an entry is too large to factor out of a gate."""
    zero = clamped = create_zeros(x, 32)
    limit = get_exponent_limit(zero) / 2
    first, end = partition_range((count + 31) // 32, part, part_count)
    for index in range(32 * first, 32 * end, 32):
        vector = load_masked(x, index, min(count - index, 32), zero)
        store_vector(out, index, count - index, exp_negative(vector))
        clamped = clamped + compare_unequal(vector, clamp_min(clamp_max(vector, limit), -limit))
    if sum_vector(clamped) > 0:
        overflows[0] = 1


@jit_inline
def _gate_tile(
    edges: EdgeArrays,
    bounds: tuple[int, int, int, int],
    arrays: tuple[Floats, Floats, Floats, Floats, Floats, bool],
    column: int,
    count: int,
    zero: Vector,
) -> int:
    """Compute `count` columns of one row of the gated sum, and return `count`."""
    columns, weights, weight_stride, last_edge = edges
    begin, end, row, width = bounds
    key, query, value, out, key_derivative, is_factored = arrays
    row_key = load_masked(key, row * width + column, count, zero)
    row_key = exp_negative(row_key) if is_factored else row_key
    total = derivative_total = widen_vector(zero)
    run = derivative_run = zero
    for first in range(begin, end, RUN_LENGTH):
        if first > begin:
            total, derivative_total = (
                total + widen_vector(run),
                derivative_total + widen_vector(derivative_run),
            )
            run = derivative_run = zero
        for edge in range(first, min(first + RUN_LENGTH, end)):
            prefetch_index = columns[min(edge + LOOKAHEAD, last_edge)] * width + column
            prefetch_range(query, prefetch_index, get_vector_size(zero) + 1)
            prefetch_range(value, prefetch_index, get_vector_size(zero) + 1)
            source = columns[edge] * width + column
            if is_factored:
                odds = row_key * load_masked(query, source, count, zero)
                odds = clamp_max(odds, math.exp(get_exponent_limit(zero)))
            else:
                odds = exp_negative(row_key + load_masked(query, source, count, zero))
            gate = (zero + 1.0) / (odds + 1.0)
            message = load_masked(value, source, count, zero) * weights[edge * weight_stride] * gate
            run, derivative_run = run + message, derivative_run + odds * gate * message
    if end - begin > RUN_LENGTH:
        run = narrow_vector(total + widen_vector(run), zero)
        derivative_run = narrow_vector(derivative_total + widen_vector(derivative_run), zero)
    store_vector(out, row * width + column, count, run)
    store_vector(key_derivative, row * width + column, count, derivative_run)
    return count


@Kernel
def sum_gated(
    part: int,
    part_count: int,
    row_pointers: Int64s,
    columns: Int32s,
    row_count: int,
    weights: Floats,
    weight_stride: int,
    width: int,
    factors: Floats,
    overflows: Int64s,
    key: Floats,
    query: Floats,
    value: Floats,
    out: Floats,
    key_derivative: Floats,
) -> None:
    """`Backend.gated_spmm`. Unless null, `factors` and `overflows` are from `factor_queries`.

    exp(-key - query) is then a product of one factor per node, so edges need no exponential.
    """
    is_factored = reinterpret_word(factors, int64) != 0 and overflows[0] == 0
    edges = columns, weights, weight_stride, row_pointers[row_count] - 1
    arrays = key, factors if is_factored else query, value, out, key_derivative, is_factored
    for row in range(*partition_rows(row_pointers, row_count, part, part_count)):
        bounds, column = (row_pointers[row], row_pointers[row + 1], row, width), 0
        prefetch_range(out, (row + 2) * width, width)
        prefetch_range(key_derivative, (row + 2) * width, width)
        while column + 32 <= width:
            column += _gate_tile(edges, bounds, arrays, column, 32, create_zeros(out, 32))
        while column + 8 < width:
            column += _gate_tile(
                edges, bounds, arrays, column, min(width - column, 16), create_zeros(out, 16)
            )
        if column < width:
            _gate_tile(edges, bounds, arrays, column, width - column, create_zeros(out, 8))


@Kernel
def compute_edge_dots(
    part: int,
    part_count: int,
    row_pointers: Int64s,
    columns: Int32s,
    row_count: int,
    permutation: Int32s,
    head_count: int,
    width: int,
    tile_count: int,
    row_features: Floats,
    row_stride: int,
    column_features: Floats,
    column_stride: int,
    out: Floats,
    zero: Vector,
    tail_zero: Vector,
) -> None:
    """`Backend.sddmm`, in the tiles of `sum_weighted`."""
    size, tail_size = get_vector_size(zero), get_vector_size(tail_zero)
    last_edge = row_pointers[row_count] - 1
    for row in range(*partition_rows(row_pointers, row_count, part, part_count)):
        for head in range(head_count):
            for tile in range(tile_count):
                low, high = (
                    (0, width) if tile_count == 1 else partition_range(width, tile, tile_count)
                )
                left = offset_pointer(row_features, row * row_stride + head * width + low)
                right, tail = (
                    offset_pointer(column_features, head * width + low),
                    high - low - tail_size,
                )
                # The columns that both vectors cover count only in the first.
                first, second = load_vector(left, 0, zero), load_vector(left, tail, tail_zero)
                second = second - load_masked(left, tail, size - tail, tail_zero)
                for edge in range(row_pointers[row], row_pointers[row + 1]):
                    prefetch_index, source = (
                        min(edge + LOOKAHEAD, last_edge),
                        columns[edge] * column_stride,
                    )
                    _prefetch_tile(
                        right, columns[prefetch_index] * column_stride, size + tail_size, high - low
                    )
                    prefetch_range(out, permutation[prefetch_index] * head_count, 1)
                    total = sum_vector(first * load_vector(right, source, zero))
                    total += sum_vector(second * load_vector(right, source + tail, tail_zero))
                    index = permutation[edge] * head_count + head
                    out[index] = out[index] + total if tile else total
