"""One kernel for every operation over the edges of each row: sums, gated sums and edge dots.

The edges, in CSR order, are split into chunks of equal size. A first pass sums each chunk that lies
within one row. A second pass sums each row's other edges, and adds its chunks. So no program
visits more than two chunks of edges, and the order of the additions is fixed.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex, get_or_compute
from manifoldnn.kernels.triton_backend.launch import (
    IS_INTERPRETED,
    WARP_SIZE,
    Kernel,
    Tile,
    create_tile,
    get_columns,
    get_rows,
    get_triton_dtype,
    load_tile,
    make_contiguous,
    store_tile,
)

_CHUNK_SIZE = 128
# Below this many edges, the first pass costs more than the longest possible row.
_MIN_CHUNKED_EDGES = 1024
# Below this many, sorting the rows by length costs more than the idle threads that it saves.
_MIN_ORDERED_EDGES = 1 << 19
_ACCESS_BYTES = 16

type _TensorPair = tuple[Tensor | None, Tensor | None]


class SplitRows(NamedTuple):
    """Contiguous rows that may have more precision than their dtype, at little more traffic.

    Attributes:
        values: `[nodes, columns]` or `[nodes, attention heads, columns]`.
        first_columns: One more column in float64, which precedes those of `values`.
        residuals: What rounding has removed from `values`. It is written only in the rows whose
            entry of `first_columns` has its lowest bit set.
    """

    values: Tensor
    first_columns: Tensor | None = None
    residuals: Tensor | None = None


def get_parts(rows: SplitRows | None) -> _TensorPair:
    """Return the values and the first columns, as the arguments of a kernel."""
    return (None, None) if rows is None else rows[:2]


class EdgeSums(NamedTuple):
    """The results of `sum_edges`. Their rows include the first column, if the input has one."""

    sums: Tensor
    key_derivatives: Tensor
    dots: Tensor


@triton.jit
def _add_messages(sums, value, weight, key, query):
    """Add a block of edges to `sums`, and return those with the factors of `value`.

    `sums` holds a total, a correction to it in the dtype of `key`, and the derivative with respect
    to `key`. A gate is a step minus or plus a tail. The total gets the step, and the correction
    the tail, so a gate's distance from 0 or 1 keeps its relative precision where it saturates.
    """
    total, correction, derivative = sums
    factor = weight
    if query is not None:
        score = key + query.to(key.dtype)
        tail = tl.exp(-tl.abs(score))
        complement = 1 / (1 + tail)
        tail *= complement
        term = value.to(key.dtype) * weight * tail
        derivative += tl.sum(term * complement, 0)
        correction += tl.sum(tl.where(score > 0, -term, term), 0)
        factor = weight * tl.where(score > 0, complement, tail)
        value = tl.where(score > 0, value, 0)
    total += tl.sum(value.to(total.dtype) * weight.to(total.dtype), 0)
    return (total, correction, derivative), factor


@triton.jit
def _store_sums(out, chunk_sums, total, layout, columns, mask):
    """Store the sum of `total` and of each row's chunks."""
    row_starts, chunk_starts, chunk_count, chunk_stride = layout
    if out is not None:
        if chunk_sums is not None:
            chunk_total = tl.zeros(total.shape, tl.float64)
            for first_step in range(0, tl.max(chunk_count), 4):
                steps = first_step + tl.arange(0, 4)[:, None, None, None].to(tl.int64)
                offsets = chunk_starts + columns + steps * chunk_stride
                partial = load_tile(chunk_sums, offsets, mask & (steps < chunk_count))
                chunk_total += tl.sum(partial.to(tl.float64), 0)
            total += chunk_total.to(total.dtype)
        store_tile(out, row_starts + columns, total, mask)


@triton.jit
def _store_results(outputs, sums, layout, columns, mask):
    out, chunk_sums, derivatives, chunk_derivatives = outputs
    total, correction, derivative = sums
    _store_sums(out, chunk_sums, total + correction.to(total.dtype), layout, columns, mask)
    _store_sums(derivatives, chunk_derivatives, derivative, layout, columns, mask)


def _sum_edges(
    row_pointers, column_indices, row_order, chunk_rows, weights, weight_indices,
    values, first_columns, residuals, keys, first_keys, queries, first_queries,
    row_values, row_first_columns, dot_indices, dots,
    out, derivatives, chunk_sums, chunk_derivatives,
    item_count: tl.int64,
    HEAD_COUNT: tl.constexpr, WIDTH: tl.constexpr, CHUNK_SIZE: tl.constexpr, DTYPE: tl.constexpr,
    EDGE_STEP: tl.constexpr, ACCESS_SIZE: tl.constexpr,
    VECTOR_COUNT: tl.constexpr, TILE_ROWS: tl.constexpr, VECTOR_SIZE: tl.constexpr,
):  # fmt: skip
    """An item is one attention head of one row, or of one chunk if `chunk_rows` is given."""
    items, columns = get_rows(tl.program_id(0), TILE_ROWS), get_columns(VECTOR_COUNT, VECTOR_SIZE)
    is_item, is_column = items < item_count, columns < WIDTH
    index, head = (items // HEAD_COUNT).to(tl.int32), (items % HEAD_COUNT).to(tl.int32)
    if row_order is not None:
        index = tl.load(row_order + index, is_item, 0)
    row = index.to(tl.int64) if chunk_rows is None else tl.load(chunk_rows + index, is_item, 0)
    start = tl.load(row_pointers + row, is_item, 0).to(tl.int32)
    end = tl.load(row_pointers + row + 1, is_item, 0).to(tl.int32)
    if chunk_rows is None:
        first_chunk = start // CHUNK_SIZE + (start % CHUNK_SIZE > 0).to(tl.int32)
        chunk_count = tl.maximum(end // CHUNK_SIZE - first_chunk, 0)
        edge_count = end - start - chunk_count * CHUNK_SIZE
    else:
        first_chunk, chunk_count = index, tl.zeros_like(start)
        start = first_chunk * CHUNK_SIZE
        is_item &= end - start >= CHUNK_SIZE
        edge_count = tl.where(is_item, CHUNK_SIZE, 0)

    # A row without edges must not read its key, which may be NaN.
    row_item, has_edges = row * HEAD_COUNT + head, edge_count > 0
    row_offsets, is_row_entry = row_item * WIDTH + columns, has_edges & is_column
    key = load_tile(keys, row_offsets, is_row_entry, ACCESS_SIZE)
    first_key = load_tile(first_keys, row_item, has_edges).to(key.dtype)
    row_value = load_tile(row_values, row_offsets, is_row_entry, ACCESS_SIZE).to(DTYPE)
    row_first = load_tile(row_first_columns, row_item, has_edges)
    sums = tl.zeros(key.shape, DTYPE), tl.zeros_like(key), tl.zeros_like(key)
    first_sums = tl.zeros(row.shape, DTYPE), tl.zeros_like(first_key), tl.zeros_like(first_key)
    for first_step in range(0, tl.max(edge_count), EDGE_STEP):
        steps = first_step + tl.arange(0, EDGE_STEP)[:, None, None, None]
        edges, is_edge = start + steps, steps < edge_count
        edges += tl.where(edges >= first_chunk * CHUNK_SIZE, chunk_count * CHUNK_SIZE, 0)
        neighbors = tl.load(column_indices + edges, is_edge, 0).to(tl.int64) * HEAD_COUNT + head
        if weights is None:
            weight = tl.full((1,), 1, tl.float32)
        else:
            entries = edges
            if weight_indices is not None:
                entries = tl.load(weight_indices + edges, is_edge, 0)
            weight = tl.load(weights + entries.to(tl.int64) * HEAD_COUNT + head, is_edge, 0)
        offsets, is_entry = neighbors * WIDTH + columns, is_edge & is_column
        value = load_tile(values, offsets, is_entry, ACCESS_SIZE)
        first_value = load_tile(first_columns, neighbors, is_edge)
        query = None if queries is None else load_tile(queries, offsets, is_entry, ACCESS_SIZE)
        if first_columns is not None:
            first_query = None if queries is None else load_tile(first_queries, neighbors, is_edge)
            first_sums, _ = _add_messages(first_sums, first_value, weight, first_key, first_query)
        sums, factor = _add_messages(sums, value, weight, key, query)
        dot = tl.sum(value.to(DTYPE) * row_value, 1, keep_dims=True)
        if dots is not None:
            dot = tl.sum(dot, 3, keep_dims=True) + first_value * row_first
        if residuals is not None:
            has_residual = first_value.to(tl.int64, bitcast=True).to(tl.int32) & 1
            if tl.max(has_residual) > 0:
                residual = load_tile(residuals, offsets, is_entry & (has_residual > 0), ACCESS_SIZE)
                sums = sums[0], sums[1] + tl.sum(residual * factor, 0), sums[2]
                if dots is not None:
                    products = tl.sum(residual * row_value.to(tl.float32), 1, keep_dims=True)
                    dot += tl.sum(products, 3, keep_dims=True)
        if dots is not None:
            positions = tl.load(dot_indices + edges, is_edge, 0).to(tl.int64) * HEAD_COUNT + head
            tl.store(dots + positions, dot, is_edge)

    FIRST: tl.constexpr = 0 if first_columns is None else 1
    ROW_SIZE: tl.constexpr = HEAD_COUNT * (WIDTH + FIRST)
    head_start = head * (WIDTH + FIRST)
    row_starts = index.to(tl.int64) * ROW_SIZE + head_start
    layout = row_starts, first_chunk.to(tl.int64) * ROW_SIZE + head_start, chunk_count, ROW_SIZE
    outputs = out, chunk_sums, derivatives, chunk_derivatives
    _store_results(outputs, sums, layout, columns + FIRST, is_item & is_column)
    if first_columns is not None:
        _store_results(outputs, first_sums, layout, 0, is_item)


KERNEL = Kernel(_sum_edges, enable_fp_fusion=True)


@cache
def _get_tile(width: int, access_size: int, is_gated: bool) -> tuple[Tile, int]:
    """Return the tile, and how many edges of each row are loaded at once."""
    tile = create_tile(width, 4, 4, WARP_SIZE, access_size)
    loads_per_thread = 8 if is_gated else 16
    columns_per_thread = max(tile.vector_count * access_size, 2)
    return tile, 32 if IS_INTERPRETED else max(loads_per_thread // columns_per_thread, 1)


def _get_access_size(tensors: Sequence[Tensor | None]) -> int:
    """Return how many entries of the rows of `tensors` a thread can load at once."""
    first, *others = (x for x in tensors if x is not None)
    addresses = first.size(-1) * first.element_size() | first.data_ptr()
    for x in others:
        addresses |= x.data_ptr()
    return 1 if addresses % _ACCESS_BYTES else _ACCESS_BYTES // first.element_size()


def _get_row_order(csr: CsrIndex) -> Tensor:
    """Return the rows, longest first, so that the rows of a tile have about as many edges."""

    def sort_rows() -> Tensor:
        lengths = csr.row_pointers.diff().clamp_(max=255).to(torch.uint8)
        return lengths.argsort(descending=True, stable=True).int()

    return get_or_compute(csr.cache, "row_order", sort_rows)


def _get_chunk_rows(csr: CsrIndex) -> Tensor:
    """Return the row of the first edge of each whole chunk."""

    def find_rows() -> Tensor:
        end, device = csr.edge_count - _CHUNK_SIZE + 1, csr.row_pointers.device
        edges = torch.arange(0, end, _CHUNK_SIZE, device=device)
        return torch.searchsorted(csr.row_pointers[1:], edges, right=True)

    return get_or_compute(csr.cache, "chunk_rows", find_rows)


def sum_edges(
    csr: CsrIndex,
    x: SplitRows,
    weight: Tensor | None = None,
    is_weight_sorted: bool = True,
    gate: Sequence[SplitRows] = (),
    row_features: SplitRows | None = None,
    needs_sums: bool = True,
    needs_derivatives: bool = False,
) -> EdgeSums:
    """Visit each edge (i, j) once. A result that is not needed is None.

    Args:
        csr: The edges.
        x: The rows that j indexes. If it has `first_columns`, sums and dots accumulate in float64.
        weight: `[E]` or `[E, attention heads]`.
        is_weight_sorted: Whether `weight` is in CSR order, rather than in the unsorted order.
        gate: `(key, query)`, to multiply each message by `sigmoid(key[i] + query[j])`.
        row_features: If given, each `row_features[i] . x[j]` is returned, in the unsorted order.
        needs_sums: Whether to return each row's sum of `weight * x[j]`.
        needs_derivatives: Whether to return the sums' derivatives with respect to `key`.
    """
    values, has_first_column = x.values, x.first_columns is not None
    *heads, width = values.shape[1:]
    dtype, head_count = torch.float64 if has_first_column else values.dtype, math.prod(heads)
    key, query, row = map(get_parts, (*(gate or (None, None)), row_features))
    access_size = _get_access_size((values, x.residuals, key[0], query[0], row[0]))
    tile, edge_step = _get_tile(width, access_size, bool(gate))
    dots = None if row_features is None else values.new_empty((csr.edge_count, *heads))
    weights = make_contiguous(weight), None if is_weight_sorted else csr.permutation
    inputs = *weights, *x, *key, *query, *row, None if dots is None else csr.permutation, dots
    is_chunked = csr.edge_count >= _MIN_CHUNKED_EDGES
    constants = (
        head_count,
        width,
        _CHUNK_SIZE if is_chunked else _MIN_CHUNKED_EDGES,
        get_triton_dtype(dtype),
        edge_step,
        access_size,
    )

    def run_pass(count: int, rows: _TensorPair, partials: _TensorPair) -> _TensorPair:
        shape = count, *heads, width + has_first_column
        outputs = (
            values.new_empty(shape, dtype=dtype) if needs_sums else None,
            values.new_empty(shape) if needs_derivatives else None,
        )
        pointers = csr.row_pointers, csr.column_indices, *rows, *inputs, *outputs, *partials
        item_count = count * head_count
        KERNEL.launch(-(-item_count // tile.row_count), tile, pointers, (item_count,), constants)
        return outputs

    partials: _TensorPair = None, None
    if is_chunked:
        chunk_rows = _get_chunk_rows(csr)
        partials = run_pass(len(chunk_rows), (None, chunk_rows), partials)
    is_ordered = csr.edge_count >= _MIN_ORDERED_EDGES
    row_order = _get_row_order(csr) if is_ordered else None
    return EdgeSums(*run_pass(csr.row_count, (row_order, None), partials), dots)  # type: ignore[arg-type]
