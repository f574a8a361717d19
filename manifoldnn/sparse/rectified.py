"""The autograd of the optional kernels that have a ReLU on each edge, or a maximum."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from manifoldnn.kernels.backend import get_backend
from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.kernel_backend import (
    compute_differentiable_gradients,
    needs_differentiable_backward,
)
from manifoldnn.sparse.operators import CsrView, gather_rows, sum_segments


class RectifiedKernels(Protocol):
    """What a backend with `has_rectified_kernels` provides."""

    def relu_spmm(
        self,
        csr: CsrIndex,
        weight: Tensor | None,
        edge_attr: Tensor,
        x: Tensor,
        matrix: Tensor,
        grad_output: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return each row's sum of `weight * relu(x[j] + edge_attr @ matrix)` first.

        With `grad_output` and the transposed `csr`, return the gradients of `x` and `matrix`.
        `weight` is in CSR order.
        """

    def leaky_sddmm(
        self, csr: CsrIndex, terms: Sequence[Tensor], vectors: Tensor, negative_slope: float
    ) -> Tensor:
        """Return `vectors . leaky_relu(z)` for each edge and head.

        `terms` are those of `z = rows[i] + columns[j] + edge_attr @ matrix`, in this order.
        """

    def sum_leaky_slopes(
        self,
        csr: CsrIndex,
        terms: Sequence[Tensor],
        weight: Tensor,
        negative_slope: float,
        needs_grad_matrix: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of `rows` and `matrix` for the sum of `weight * leaky_relu(z)`."""

    def max_spmm(self, csr: CsrIndex, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's maximum of `x[j]`, or zero if it has no edges, and the counts of ties.

        A maximum of zero has one more tie, as in the gradient of PyG's `scatter`.
        """

    def sum_matches(self, csr: CsrIndex, x: Tensor, maxima: Tensor, values: Tensor) -> Tensor:
        """Return each row's sum of the entries of `values[j]` at which `x[i] == maxima[j]`."""


def get_rectified_kernels(x: Tensor) -> RectifiedKernels | None:
    """Return the backend for `x` if it has these kernels."""
    backend: Any = get_backend(x)
    return backend if backend.has_rectified_kernels else None


class ReluSpmm(torch.autograd.Function):
    """`out[i] = sum of weight * relu(x[j] + edge_attr @ matrix)`, for fixed edge inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: RectifiedKernels,
        view: CsrView,
        weight: Tensor | None,
        edge_attr: Tensor,
        x: Tensor,
        matrix: Tensor,
    ) -> Tensor:
        ctx.view, ctx.backend = view, backend
        ctx.save_for_backward(weight, edge_attr, x, matrix)
        return backend.relu_spmm(*view.get_weighted_csr(weight), edge_attr, x, matrix)[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (weight, edge_attr, *inputs), transposed = ctx.saved_tensors, ctx.view.transpose()

        def sum_messages(x: Tensor, matrix: Tensor) -> Tensor:
            messages = (gather_rows(transposed, x) + edge_attr @ matrix).relu()
            weighted = messages if weight is None else messages * weight.unsqueeze(-1)
            return sum_segments(ctx.view, weighted)

        if needs_differentiable_backward(grad_output):
            gradients = compute_differentiable_gradients(sum_messages, inputs, grad_output)
        else:
            csr, sorted_weight = transposed.get_weighted_csr(weight)
            x, matrix = inputs
            gradients = ctx.backend.relu_spmm(csr, sorted_weight, edge_attr, x, matrix, grad_output)
        return None, None, None, None, *gradients


def evaluate_leaky_dots(
    x: Tensor, y: Tensor, edge_attr: Tensor, matrix: Tensor, vectors: Tensor, negative_slope: float
) -> Tensor:
    """The definition of `LeakySddmm`, on the rows `x` and `y` of each edge."""
    hidden = x + y + torch.tensordot(edge_attr, matrix, 1) if len(matrix) else x + y
    return (F.leaky_relu(hidden, negative_slope) * vectors).sum(-1)


class LeakySddmm(torch.autograd.Function):
    """`RectifiedKernels.leaky_sddmm`, for a fixed `edge_attr` that may have no columns."""

    @staticmethod
    def forward(
        ctx: Any, backend: RectifiedKernels, view: CsrView, negative_slope: float, *inputs: Tensor
    ) -> Tensor:
        ctx.backend, ctx.view, ctx.negative_slope = backend, view, negative_slope
        ctx.save_for_backward(*inputs)
        return backend.leaky_sddmm(view.get_csr(), inputs[:-1], inputs[-1], negative_slope)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns, edge_attr, matrix, vectors = ctx.saved_tensors
        view, negative_slope = ctx.view, ctx.negative_slope

        def compute_scores(
            rows: Tensor, columns: Tensor, matrix: Tensor, vectors: Tensor
        ) -> Tensor:
            ends = gather_rows(view, rows), gather_rows(view.transpose(), columns)
            return evaluate_leaky_dots(*ends, edge_attr, matrix, vectors, negative_slope)

        if needs_differentiable_backward(grad_output):
            inputs = rows, columns, matrix, vectors
            gradients = compute_differentiable_gradients(compute_scores, inputs, grad_output)
            return None, None, None, *gradients[:2], None, *gradients[2:]

        def sum_slopes(side: CsrView, *ends: Tensor) -> tuple[Tensor, Tensor]:
            terms = *ends, edge_attr, matrix
            return ctx.backend.sum_leaky_slopes(
                side.get_csr(), terms, grad_output, negative_slope, side is view
            )

        row_slopes, matrix_slopes = sum_slopes(view, rows, columns)
        slopes = row_slopes, sum_slopes(view.transpose(), columns, rows)[0], matrix_slopes
        # leaky_relu(z) is z times its slope, so this gradient needs no pass over the edges.
        products = map(torch.mul, slopes, (rows, columns, matrix), strict=True)
        grad_vectors = torch.stack([x.sum(0) for x in products]).sum(0)
        grad_rows, grad_columns, grad_matrix = (x.mul_(vectors) for x in slopes)
        return None, None, None, grad_rows, grad_columns, None, grad_matrix, grad_vectors


class MaxSpmm(torch.autograd.Function):
    """`out[i] = maximum of x[j]` in each column. Ties share the gradient equally."""

    @staticmethod
    def forward(ctx: Any, backend: RectifiedKernels, view: CsrView, x: Tensor) -> Tensor:
        ctx.backend, ctx.view = backend, view
        maxima, tie_counts = backend.max_spmm(view.get_csr(), x)
        ctx.save_for_backward(x, maxima, tie_counts)
        return maxima

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, maxima, tie_counts), transposed = ctx.saved_tensors, ctx.view.transpose()

        def reduce_messages(x: Tensor) -> Tensor:
            rows = ctx.view.get_row_indices()
            return scatter(gather_rows(transposed, x), rows, 0, len(maxima), "max")

        if needs_differentiable_backward(grad_output):
            return None, None, *compute_differentiable_gradients(reduce_messages, [x], grad_output)
        shares = torch.div(grad_output, tie_counts)
        return None, None, ctx.backend.sum_matches(transposed.get_csr(), x, maxima, shares)
