"""The softmax over each row's edges, and its gradient.

One kernel runs over the edges in their unsorted order, so hubs need no special case. It computes
additive scores from the nodes' terms instead of storing them. Sums over rows use `sum_edges`.
"""

import torch
import triton.language as tl
from torch import Tensor

from manifoldnn.kernels.csr import SparseMatrix
from manifoldnn.kernels.reference import EdgeSoftmax
from manifoldnn.kernels.triton_backend.launch import Kernel, Tile, elementary, make_contiguous
from manifoldnn.kernels.triton_backend.spmm import SplitRows, sum_edges

_TILE = Tile(vector_count=4, row_count=128, vector_size=1)


def _map_scores(
    rows, columns, weights, scores, row_terms, row_values, edge_values, grad_output, out,
    entry_count: tl.int64, negative_slope: tl.float64,
    STEP: tl.constexpr, HEAD_COUNT: tl.constexpr,
    VECTOR_COUNT: tl.constexpr, TILE_ROWS: tl.constexpr, VECTOR_SIZE: tl.constexpr,
):  # fmt: skip
    """Run one `STEP` on `[E, heads]` entries. With `row_terms`, `scores` is per column."""
    TILE_SIZE: tl.constexpr = VECTOR_COUNT * TILE_ROWS
    entries = tl.program_id(0).to(tl.int64) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    mask, edges, head = entries < entry_count, entries // HEAD_COUNT, entries % HEAD_COUNT
    row = tl.load(rows + edges, mask, 0) * HEAD_COUNT + head
    if row_terms is None:
        score, slope = tl.load(scores + entries, mask), 1
    else:
        column = tl.load(columns + edges, mask, 0) * HEAD_COUNT + head
        score = tl.load(scores + column, mask) + tl.load(row_terms + row, mask)
        slope = tl.where(score > 0, 1, tl.full((1,), negative_slope, score.dtype))
    weight = tl.full((1,), 1, score.dtype) if weights is None else tl.load(weights + edges, mask)
    if STEP == "maximum":
        # A maximum does not depend on the order of its operands, so this is deterministic.
        tl.atomic_max(out + row, score * slope, mask & (weight > 0), sem="relaxed")
    else:
        row_value = tl.load(row_values + row, mask)
        if STEP == "exponential":
            result = tl.where(weight > 0, weight * elementary.exp(score * slope - row_value), 0)
        elif STEP == "quotient":
            result = tl.load(edge_values + entries, mask) / tl.where(row_value == 0, 1, row_value)
        else:
            difference = tl.load(grad_output + entries, mask) - row_value
            result = tl.load(edge_values + entries, mask) * difference * slope
        tl.store(out + entries, result, mask)


# Both passes must round a score identically, so that the exponent of a row's maximum is zero.
KERNEL = Kernel(_map_scores, enable_fp_fusion=False)


def _run_step(
    step: str,
    softmax: EdgeSoftmax,
    terms: tuple[Tensor, ...],
    out: Tensor,
    row_values: Tensor | None = None,
    edge_values: Tensor | None = None,
    grad_output: Tensor | None = None,
) -> Tensor:
    matrix, weight, negative_slope, _ = softmax
    rows, columns = matrix.get_row_indices(), matrix.transpose().get_row_indices()
    scores, row_terms = terms[0], terms[1] if len(terms) > 1 else None
    edges = map(make_contiguous, (rows, columns, weight))
    head_count = scores.shape[1:].numel()
    entry_count = rows.size(0) * head_count
    KERNEL.launch(
        -(-entry_count // (_TILE.vector_count * _TILE.row_count)),
        _TILE,
        (*edges, scores, row_terms, row_values, edge_values, grad_output, out),
        (entry_count, negative_slope),
        (step, head_count),
    )
    return out


def _sum_rows(matrix: SparseMatrix, values: Tensor) -> Tensor:
    sums = sum_edges(matrix.get_incidence(), SplitRows(values.view(values.size(0), -1))).sums
    return sums.view(-1, *values.shape[1:])


def compute_softmax(softmax: EdgeSoftmax, terms: tuple[Tensor, ...]) -> Tensor:
    """`KernelBackend.softmax_forward`, for contiguous `terms`."""
    csr, scores, call = softmax.matrix.get_csr(), terms[0], (softmax, terms)
    maxima = scores.new_full((csr.row_count, *scores.shape[1:]), -torch.inf)
    out = scores.new_empty((csr.edge_count, *scores.shape[1:]))
    _run_step("exponential", *call, out, _run_step("maximum", *call, maxima))
    return _run_step("quotient", *call, out, _sum_rows(softmax.matrix, out), out)


def compute_softmax_gradient(
    softmax: EdgeSoftmax, terms: tuple[Tensor, ...], result: Tensor, grad_output: Tensor
) -> Tensor:
    """`KernelBackend.softmax_backward`."""
    gradient = result * grad_output
    totals = _sum_rows(softmax.matrix, gradient)
    return _run_step("gradient", softmax, terms, gradient, totals, result, grad_output)
