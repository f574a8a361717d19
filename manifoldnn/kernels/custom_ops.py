"""The backend under `torch.compile`: operators that call the device's backend at run time."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from manifoldnn.kernels.csr import CsrIndex
from manifoldnn.kernels.reference import Backend
from manifoldnn.kernels.row_program import PROGRAMS, RowCall, RowInputs, RowResults, has_row_shapes


class CustomOpBackend(Backend):
    """Sparse operations as opaque operators, and row programs where `has_row_kernels` is true.

    The compiler fuses the other operations by itself.
    """

    def __init__(
        self, get_backend: Callable[[Tensor], Backend], has_row_kernels: Callable[[Tensor], bool]
    ) -> None:
        self._has_row_kernels = has_row_kernels
        _register_row_operators(get_backend)

        @custom_op("manifoldnn::sort_csr", mutates_args=())
        def sort_csr(
            rows: Tensor, columns: Tensor, row_count: int, column_count: int
        ) -> tuple[Tensor, Tensor, Tensor]:
            csr = get_backend(rows).sort_csr(rows, columns, (row_count, column_count))
            return csr.row_pointers, csr.column_indices, csr.permutation

        @custom_op("manifoldnn::spmm", mutates_args=())
        def spmm(index: list[Tensor], weight: Tensor | None, x: Tensor) -> Tensor:
            return get_backend(x).spmm(CsrIndex(*index), weight, x)

        @custom_op("manifoldnn::gated_spmm", mutates_args=())
        def gated_spmm(
            index: list[Tensor], weight: Tensor | None, key: Tensor, query: Tensor, value: Tensor
        ) -> tuple[Tensor, Tensor]:
            return get_backend(key).gated_spmm(CsrIndex(*index), weight, key, query, value)

        @custom_op("manifoldnn::sddmm", mutates_args=())
        def sddmm(index: list[Tensor], row_features: Tensor, column_features: Tensor) -> Tensor:
            return get_backend(row_features).sddmm(CsrIndex(*index), row_features, column_features)

        sort_csr.register_fake(
            lambda rows, columns, row_count, _: (
                rows.new_empty(row_count + 1),
                *(rows.new_empty(rows.shape, dtype=torch.int32) for _ in range(2)),
            )
        )
        spmm.register_fake(lambda index, _, x: x.new_empty(index[0].size(0) - 1, *x.shape[1:]))
        gated_spmm.register_fake(
            lambda _, __, key, *___: (key.new_empty(key.shape), key.new_empty(key.shape))
        )
        sddmm.register_fake(lambda index, x, _: x.new_empty(index[1].size(0), *x.shape[1:-1]))

    def sort_csr(self, rows: Tensor, columns: Tensor, size: tuple[int, int]) -> CsrIndex:
        # The operator's backend may not check the indices, and the kernels trust them.
        is_valid = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
        torch._assert_async(is_valid.all(), "edge_index refers to a node that does not exist.")
        return CsrIndex(*torch.ops.manifoldnn.sort_csr(rows, columns, *size))

    def spmm(self, csr: CsrIndex, weight: Tensor | None, x: Tensor) -> Tensor:
        return torch.ops.manifoldnn.spmm(_get_tensors(csr), weight, x)

    def gated_spmm(
        self, csr: CsrIndex, weight: Tensor | None, key: Tensor, query: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        return torch.ops.manifoldnn.gated_spmm(_get_tensors(csr), weight, key, query, value)

    def sddmm(self, csr: CsrIndex, row_features: Tensor, column_features: Tensor) -> Tensor:
        return torch.ops.manifoldnn.sddmm(_get_tensors(csr), row_features, column_features)

    def map_rows(self, call: RowCall, inputs: RowInputs) -> RowResults:
        if call.needs_heads or not (
            self._has_row_kernels(inputs.x) and has_row_shapes(call, inputs)
        ):
            return super().map_rows(call, inputs)
        handles = [0 if p is None else p.handle for p in (call.program, *call.prologues)]
        dtypes = call.dtype, call.term_dtype or call.dtype
        return torch.ops.manifoldnn.map_rows(handles, *dtypes, *inputs), None


_ROW_PARAMETERS = (
    "int[] handles, ScalarType dtype, ScalarType term_dtype, "
    "Tensor x, Tensor? addend, Tensor? bias, Tensor c, Tensor? x_bias, Tensor? addend_bias"
)


def _decode_arguments(values: Sequence[Any]) -> tuple[RowCall, RowInputs]:
    (handle, first, second), dtype, term_dtype, *tensors = values
    prologues = PROGRAMS.get(first), PROGRAMS.get(second)
    return RowCall(PROGRAMS[handle], dtype, prologues, term_dtype), RowInputs(*tensors)


def _register_row_operators(get_backend: Callable[[Tensor], Any]) -> None:
    """Register `map_rows`, and its backward pass, which returns only the needed gradients."""

    @custom_op("manifoldnn::map_rows", mutates_args=(), schema=f"({_ROW_PARAMETERS}) -> Tensor")
    def map_rows(*values: Any) -> Tensor:
        call, inputs = _decode_arguments(values)
        return get_backend(inputs.x).row_map_forward(call, inputs)[0]

    schema = f"(Tensor grad_output, bool[] needs_grad, {_ROW_PARAMETERS}) -> Tensor[]"

    @custom_op("manifoldnn::map_rows_backward", mutates_args=(), schema=schema)
    def map_rows_backward(
        grad_output: Tensor, needs_grad: list[bool], *values: Any
    ) -> list[Tensor]:
        call, inputs = _decode_arguments(values)
        gradients = get_backend(inputs.x).row_map_backward(
            call, inputs, grad_output, (*needs_grad,)
        )
        pairs = compress(zip(gradients, inputs, strict=True), needs_grad)
        # An addend may share the gradient of x, but the results of an operator may not alias.
        return [(gradients[0].clone() if g is None else g).to(x).view_as(x) for g, x in pairs]

    @map_rows.register_fake
    def infer_output(*values: Any) -> Tensor:
        call, (x, *_) = _decode_arguments(values)
        width = call.get_width(x.size(-1))
        return x.new_empty(*x.shape[:-1], width + call.program.output_head_count, dtype=call.dtype)

    @map_rows_backward.register_fake
    def infer_gradients(_: Tensor, needs_grad: list[bool], *values: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in compress(values[3:], needs_grad)]

    def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call = inputs[:3]
        ctx.save_for_backward(*inputs[3:])

    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad[3:]
        gradients = iter(map_rows_backward(grad_output, needs_grad, *ctx.call, *ctx.saved_tensors))
        return None, None, None, *(next(gradients) if needs else None for needs in needs_grad)

    map_rows.register_autograd(backward, setup_context=save_inputs)


def _get_tensors(csr: CsrIndex) -> list[Tensor]:
    return [csr.row_pointers, csr.column_indices, csr.permutation]
