"""The sparse operations of the backend, each with its one backward pass.

Arguments are already validated and in a working dtype. Each function starts with its definition
in torch's own operations, which transforms and exports use.
"""

from typing import Any

import torch
from torch import Tensor

from manifoldnn.kernels.backend import get_backend, needs_plain_operations
from manifoldnn.kernels.csr import Cache, CsrIndex
from manifoldnn.kernels.kernel_backend import (
    compute_differentiable_gradients,
    needs_differentiable_backward,
)
from manifoldnn.kernels.reference import select_rows
from manifoldnn.sparse.cache import get_cached
from manifoldnn.sparse.topology import Topology


class CsrView:
    """A topology as a matrix whose rows are the targets, or the sources if `is_transposed`.

    `weight_cache` keeps the sorted copies of the one weight tensor that the view is used with.
    """

    def __init__(
        self, topology: Topology, is_transposed: bool = False, weight_cache: Cache | None = None
    ) -> None:
        self.topology, self.is_transposed, self.weight_cache = topology, is_transposed, weight_cache

    def transpose(self) -> CsrView:
        return CsrView(self.topology, not self.is_transposed, self.weight_cache)

    def get_row_indices(self) -> Tensor:
        """Return each edge's row, in the unsorted order."""
        return self.topology.get_endpoints()[0 if self.is_transposed else 1]

    def get_csr(self) -> CsrIndex:
        return self.topology.get_csr(self.is_transposed)

    def get_incidence(self) -> CsrIndex:
        """Return the index that sums one value per edge, in the unsorted order, into its row."""
        csr = self.get_csr()
        return get_cached(
            csr.cache,
            "incidence",
            lambda: CsrIndex(csr.row_pointers, csr.permutation, csr.permutation),
        )

    def get_weighted_csr(self, weight: Tensor | None) -> tuple[CsrIndex, Tensor | None]:
        """Return the index, and `weight` in its order."""
        csr = self.get_csr()
        if weight is None or csr.is_presorted:
            return csr, weight
        cache = {} if self.weight_cache is None else self.weight_cache
        key = "sorted", self.is_transposed, weight.dtype
        return csr, get_cached(
            cache, key, lambda: get_backend(weight).sort_weights(csr, weight.detach())
        )


def gather_rows(view: CsrView, x: Tensor) -> Tensor:
    """Return `x[i]` for each edge (i, j). Its gradient is a deterministic sum."""
    if needs_plain_operations(x) or not x.requires_grad:
        return select_rows(x, view.get_row_indices())
    return _GatherRows.apply(view, x)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: CsrView, x: Tensor) -> Tensor:
        ctx.view = view
        return select_rows(x, view.get_row_indices())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor]:
        return None, sum_segments(ctx.view, grad_output)


def sum_segments(view: CsrView, values: Tensor) -> Tensor:
    """Return each row's sum of `[E, ...]` values."""
    if needs_plain_operations(values):
        index = view.get_row_indices().view(-1, *[1] * (values.dim() - 1)).expand_as(values)
        row_count = view.topology.size[0 if view.is_transposed else 1]
        return values.new_zeros(row_count, *values.shape[1:]).scatter_add(0, index, values)
    width = values.shape[1:].numel()
    sums = _SumSegments.apply(view, values.reshape(values.size(0), width))
    return sums.view(sums.size(0), *values.shape[1:])


class _SumSegments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: CsrView, values: Tensor) -> Tensor:
        ctx.view = view
        return get_backend(values).spmm(view.get_incidence(), None, values)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor]:
        return None, gather_rows(ctx.view, grad_output)


def spmm(view: CsrView, x: Tensor, weight: Tensor | None) -> Tensor:
    """Return `out[i] = sum of weight * x[j]` over the edges (i, j)."""
    if needs_plain_operations(x) or (weight is not None and needs_plain_operations(weight)):
        messages = gather_rows(view.transpose(), x)
        return sum_segments(view, messages if weight is None else messages * weight.unsqueeze(-1))
    if torch.is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad)
    ):
        return _Spmm.apply(view, x, weight)
    return get_backend(x).spmm(*view.get_weighted_csr(weight), x)


class _Spmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: CsrView, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.view = view
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        return get_backend(x).spmm(*view.get_weighted_csr(weight), x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (_, needs_grad_x, needs_grad_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            None,
            spmm(ctx.view.transpose(), grad_output, weight) if needs_grad_x else None,
            sddmm(ctx.view, grad_output, x) if needs_grad_weight else None,
        )


def sddmm(view: CsrView, row_features: Tensor, column_features: Tensor) -> Tensor:
    """Return `row_features[i] . column_features[j]` for each edge (i, j)."""
    if needs_plain_operations(row_features):
        return (
            gather_rows(view, row_features) * gather_rows(view.transpose(), column_features)
        ).sum(-1)
    # torch.compile refuses a Function that gets one tensor twice.
    return _Sddmm.apply(view, row_features, column_features.view_as(column_features))


class _Sddmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: CsrView, row_features: Tensor, column_features: Tensor) -> Tensor:
        ctx.view = CsrView(view.topology, view.is_transposed)
        ctx.save_for_backward(row_features, column_features)
        return get_backend(row_features).sddmm(view.get_csr(), row_features, column_features)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        row_features, column_features = ctx.saved_tensors
        _, needs_grad_rows, needs_grad_columns = ctx.needs_input_grad
        return (
            None,
            spmm(ctx.view, column_features, grad_output) if needs_grad_rows else None,
            spmm(ctx.view.transpose(), row_features, grad_output) if needs_grad_columns else None,
        )


def compute_gated_message(query: Tensor, value: Tensor, key: Tensor) -> Tensor:
    """Return what `gated_spmm` sums."""
    return torch.sigmoid(key + query) * value


def gated_spmm(
    view: CsrView, weight: Tensor | None, key: Tensor, query: Tensor, value: Tensor
) -> Tensor:
    """Return `out[i] = sum of weight * sigmoid(key[i] + query[j]) * value[j]` for fixed weights."""
    if needs_plain_operations(key):
        return _sum_gated_messages(view, weight, key, query, value)
    return _GatedSpmm.apply(view, weight, key, query.view_as(query), value.view_as(value))


def _sum_gated_messages(
    view: CsrView, weight: Tensor | None, key: Tensor, query: Tensor, value: Tensor
) -> Tensor:
    query, value = gather_rows(view.transpose(), query), gather_rows(view.transpose(), value)
    messages = compute_gated_message(query, value, gather_rows(view, key))
    return sum_segments(view, messages if weight is None else messages * weight.unsqueeze(-1))


class _GatedSpmm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, view: CsrView, weight: Tensor | None, key: Tensor, query: Tensor, value: Tensor
    ) -> Tensor:
        out, key_derivative = get_backend(key).gated_spmm(
            *view.get_weighted_csr(weight), key, query, value
        )
        ctx.view = view
        ctx.save_for_backward(weight, key, query, value, key_derivative)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight, key, query, value, key_derivative = ctx.saved_tensors
        if needs_differentiable_backward(grad_output):
            return (
                None,
                None,
                *compute_differentiable_gradients(
                    lambda *inputs: _sum_gated_messages(ctx.view, weight, *inputs),
                    (key, query, value),
                    grad_output,
                ),
            )
        # The gate is symmetric in key and query, so the same sum runs over the reversed edges.
        backend = get_backend(key)
        csr, sorted_weight = ctx.view.transpose().get_weighted_csr(weight)
        grad_value, query_derivative = backend.gated_spmm(
            csr, sorted_weight, query, key, grad_output
        )
        grad_key = backend.multiply_entries(key_derivative, grad_output)
        return None, None, grad_key, query_derivative.mul_(value), grad_value
