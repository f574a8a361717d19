"""A `ProjectedSum` that reads float32 rows and accumulates in float64, with its autograd.

The gather over the edges dominates a layer's time, and float64 rows would double it. Forward, only
the recomputed heads need float64. Backward, so do the rows that lie far from the origin.
"""

from typing import Any

import torch
from torch import Tensor

from manifoldnn.kernels.csr import CsrIndex, SparseMatrix
from manifoldnn.kernels.kernel_backend import (
    compute_differentiable_gradients,
    needs_differentiable_backward,
)
from manifoldnn.kernels.projected_sum import ProjectedSum, SumInputs
from manifoldnn.kernels.row_program import RowCall, RowInputs
from manifoldnn.kernels.triton_backend.row_map import RowMapLauncher
from manifoldnn.kernels.triton_backend.spmm import SplitRows, sum_edges

_GATHERED_TERMS = "x", "key", "query"


def _get_edges(matrix: SparseMatrix, weight: Tensor | None) -> tuple[CsrIndex, Tensor | None, bool]:
    """Return the index, the weights, and whether they are sorted: only if that copy is cached."""
    if weight is not None and matrix.weight_cache is None:
        return matrix.get_csr(), weight, False
    return *matrix.get_weighted_csr(weight), True


def _embed_term(operation: ProjectedSum, inputs: SumInputs, name: str) -> SplitRows:
    call = RowCall(operation.embeds[name], torch.float32)
    return RowMapLauncher(call, inputs.get_term(name)).compute_split_output()


class FusedProjectedSum(torch.autograd.Function):
    """`Backend.project_sum`."""

    @staticmethod
    def forward(ctx: Any, operation: ProjectedSum, *tensors: Any) -> Tensor:
        inputs = SumInputs(*tensors)
        names = _GATHERED_TERMS[: 1 if inputs.key is None else None]
        x, *gate = terms = [_embed_term(operation, inputs, name) for name in names]
        csr, weight, is_sorted = _get_edges(operation.matrix, inputs.weight)
        needs_derivatives = bool(gate) and any(ctx.needs_input_grad)
        sums, key_derivatives, _ = sum_edges(
            csr, x, weight, is_sorted, gate, needs_derivatives=needs_derivatives
        )
        ctx.operation = operation
        parts = [part for term in terms for part in term[:2]]
        ctx.save_for_backward(*inputs, sums, key_derivatives, *parts)
        return RowMapLauncher(*operation.describe_projection(sums, inputs)).run_forward()[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        operation, saved, input_count = ctx.operation, ctx.saved_tensors, len(SumInputs._fields)
        inputs, (sums, key_derivatives, *parts) = (
            SumInputs(*saved[:input_count]),
            saved[input_count:],
        )
        if needs_differentiable_backward(grad_output):
            return None, *compute_differentiable_gradients(
                lambda *x: operation.definition(operation, SumInputs(*x)), inputs, grad_output
            )
        needs = dict(zip(SumInputs._fields, ctx.needs_input_grad[1:], strict=True))
        x, *gate = terms = list(map(SplitRows, parts[::2], parts[1::2], strict=True))
        gradients: dict[str, Any] = {}
        projection = RowMapLauncher(*operation.describe_projection(sums, inputs))
        needs_grad = True, True, needs["bias"], needs["c"], False, needs["addend_bias"]
        grad_sums, others = projection.run_backward(
            grad_output, needs_grad, max_rounded_head=operation.max_rounded_head
        )
        gradients["addend"], gradients["bias"], gradients["c"], _, gradients["addend_bias"] = others

        def needs_term(name: str) -> bool:
            return name in operation.embeds and (needs[name] or needs[f"{name}_bias"] or needs["c"])

        def differentiate_term(name: str, gradient: Tensor, factors: SplitRows | None) -> None:
            if not needs_term(name):
                return
            # The program runs on its own output, which the sum has read, with a zero bias.
            rows = RowInputs(terms[_GATHERED_TERMS.index(name)].values, None, None, inputs.c)
            call = RowCall(operation.embeds[name], torch.float32, term_dtype=gradient.dtype)
            needs_grad = True, False, needs[f"{name}_bias"], needs["c"], False, False
            launcher = RowMapLauncher(call, rows, omits_head=True)
            grad_rows, (_, grad_bias, grad_c, *_) = launcher.run_backward(
                gradient, needs_grad, factors
            )
            gradients[name], gradients[f"{name}_bias"] = grad_rows.values, grad_bias
            if grad_c is not None:
                gradients["c"] += grad_c

        differentiate_term("key", key_derivatives, grad_sums)
        if needs_term("x") or needs_term("query") or needs["weight"]:
            csr, weight, is_sorted = _get_edges(operation.matrix.transpose(), inputs.weight)
            # The gate is symmetric in key and query, so the same sum runs over the reversed edges.
            grad_embedded, query_derivatives, gradients["weight"] = sum_edges(
                csr,
                grad_sums,
                weight,
                is_sorted,
                gate[::-1],
                row_features=x if needs["weight"] else None,
                needs_derivatives=needs_term("query"),
            )
            del grad_sums
            differentiate_term("x", grad_embedded, None)
            del grad_embedded
            differentiate_term("query", query_derivatives, x)
        if needs["c"]:
            gradients["c"] = gradients["c"].to(inputs.c.device).view_as(inputs.c)
        return None, *map(gradients.get, SumInputs._fields)
