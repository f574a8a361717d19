"""The autograd that the backends with kernels share: row programs, softmax and tall products."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from manifoldnn.kernels import blocked_products
from manifoldnn.kernels.reference import Backend, EdgeSoftmax
from manifoldnn.kernels.row_program import RowCall, RowInputs, RowResults, has_row_shapes
from manifoldnn.kernels.tape.recorder import get_recorder

type RowGradients = tuple[Tensor | None, ...]
"""The gradients of the `RowInputs`, in any dtype. Without prologues, `addend` may share that of
`x`, and have None."""


class KernelBackend(Backend, ABC):
    """A backend that has forward and backward kernels for row programs and the softmax."""

    @abstractmethod
    def row_map_forward(self, call: RowCall, inputs: RowInputs) -> RowResults:
        """Return the results of `map_rows`, without autograd. The output must not be a view."""

    @abstractmethod
    def row_map_backward(
        self, call: RowCall, inputs: RowInputs, grad_output: Tensor, needs_grad: Sequence[bool]
    ) -> RowGradients:
        """Return at least the gradients that `needs_grad` selects. A missing bias is zero."""

    @abstractmethod
    def softmax_forward(self, softmax: EdgeSoftmax, terms: tuple[Tensor, ...]) -> Tensor:
        """Return the result of `normalize_scores`, without autograd."""

    @abstractmethod
    def softmax_backward(
        self, softmax: EdgeSoftmax, terms: tuple[Tensor, ...], result: Tensor, grad_output: Tensor
    ) -> Tensor:
        """Return the gradient of each edge's sum of terms, from a contiguous `grad_output`."""

    def normalize_scores(self, softmax: EdgeSoftmax, terms: tuple[Tensor, ...]) -> Tensor:
        if softmax.matrix.get_csr().edge_count and terms[0].numel():
            return _EdgeSoftmax.apply(self, softmax, *terms)
        return super().normalize_scores(softmax, terms)

    def map_rows(self, call: RowCall, inputs: RowInputs) -> RowResults:
        if recorder := get_recorder():
            return recorder.map_rows(call, inputs)
        if not self.fits_row_kernel(call, inputs):
            return super().map_rows(call, inputs)
        if not torch.is_grad_enabled():
            return self.row_map_forward(call, inputs)
        # A list carries the heads out, since each output of a Function has a fixed overhead.
        heads: list[Tensor | None] = []
        return _RowMap.apply((self, call, inputs, heads), *inputs), heads[0]

    def fits_row_kernel(self, call: RowCall, inputs: RowInputs) -> bool:
        """Return whether `row_map_forward` accepts these arguments."""
        return has_row_shapes(call, inputs)

    @abstractmethod
    def is_tall(self, x: Tensor) -> bool:
        """Return whether the next two methods are faster on the rows of `x` than `F.linear`."""

    def multiply_matrix(self, x: Tensor, matrix: Tensor) -> Tensor:
        """Return `x @ matrix` for a contiguous `x`, without autograd."""
        return x @ matrix

    def multiply_transposed(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left.T @ right` for contiguous operands, without autograd."""
        return blocked_products.multiply_transposed(left, right)

    def apply_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if not (
            self.is_tall(x)
            and x.is_contiguous()
            and (weight.dtype, weight.device, weight.shape[1:]) == (x.dtype, x.device, x.shape[-1:])
            and len(weight) > 0
            and not torch.is_autocast_enabled(x.device.type)
        ):
            return super().apply_linear(x, weight)
        if x.dim() == 2:
            return _TallLinear.apply(self, x, weight)
        return _TallLinear.apply(self, x.view(-1, x.size(-1)), weight).view(*x.shape[:-1], -1)


class _TallLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: KernelBackend, x: Tensor, weight: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(x, weight)
        return backend.multiply_matrix(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (_, needs_grad_x, needs_grad_weight) = ctx.saved_tensors, ctx.needs_input_grad
        if needs_differentiable_backward(grad_output):
            return None, grad_output @ weight, grad_output.T @ x
        backend, grad_output = ctx.backend, grad_output.contiguous()
        return (
            None,
            backend.multiply_matrix(grad_output, weight) if needs_grad_x else None,
            backend.multiply_transposed(grad_output, x.contiguous()) if needs_grad_weight else None,
        )


class _RowMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_: Tensor | None) -> Tensor:
        backend, call, inputs, heads = arguments
        out, first_heads = backend.row_map_forward(call, inputs)
        heads.append(first_heads)
        saves_output = call.can_replace_inputs(inputs.x.dtype)
        ctx.state = backend, call, saves_output
        ctx.save_for_backward(*((out, None, None, inputs.c) if saves_output else inputs))
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> RowGradients:
        (backend, call, saves_output), needs_grad = ctx.state, ctx.needs_input_grad[1:]
        x, *others = ctx.saved_tensors
        if saves_output and not call.program.input_head_count:
            x = x[..., 1:]
        inputs = RowInputs(x, *others)
        if needs_differentiable_backward(grad_output):
            gradients = _differentiate_reference(call, inputs, grad_output, needs_grad)
        else:
            gradients = backend.row_map_backward(call, inputs, grad_output, needs_grad)
        grad_x, grad_addend, grad_bias, grad_c, *grad_term_biases = gradients
        return (
            None,
            grad_x if needs_grad[0] else None,
            (grad_x if grad_addend is None else grad_addend) if needs_grad[1] else None,
            grad_bias if needs_grad[2] else None,
            grad_c.to(inputs.c.device).view_as(inputs.c)
            if needs_grad[3] and grad_c is not None
            else None,
            *grad_term_biases,
        )


def _differentiate_reference(
    call: RowCall, inputs: RowInputs, grad_output: Tensor, needs_grad: Sequence[bool]
) -> RowGradients:
    if inputs.bias is None and needs_grad[2]:
        width = inputs.x.size(-1) - call.program.input_head_count
        inputs = inputs._replace(bias=inputs.x.new_zeros(width))
    return compute_differentiable_gradients(
        lambda *tensors: _REFERENCE.map_rows(call, RowInputs(*tensors))[0], inputs, grad_output
    )


class _EdgeSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: KernelBackend, softmax: EdgeSoftmax, *terms: Tensor) -> Tensor:
        ctx.state = backend, softmax
        out = backend.softmax_forward(softmax, terms)
        # The definition reads the weights, so autograd must detect an in-place edit of them.
        ctx.save_for_backward(out, softmax.weight, *terms)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (backend, softmax), (out, _, *terms) = ctx.state, ctx.saved_tensors
        if needs_differentiable_backward(grad_output):
            gradients = compute_differentiable_gradients(softmax.definition, terms, grad_output)
            return None, None, *gradients
        gradient = backend.softmax_backward(softmax, terms, out, grad_output.contiguous())
        if len(terms) == 1:
            return None, None, gradient
        gradient, matrix = gradient.view(len(gradient), -1), softmax.matrix
        sums = (
            backend.spmm(m.get_incidence(), None, gradient) for m in (matrix.transpose(), matrix)
        )
        return None, None, *(total.view_as(x) for total, x in zip(sums, terms, strict=True))


_REFERENCE = Backend()


def needs_differentiable_backward(grad_output: Tensor) -> bool:
    """Return whether a backward pass is itself recorded or batched, so that no kernel applies."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or not torch._C._has_storage(grad_output)


def compute_differentiable_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad_output: Tensor
) -> tuple[Any, ...]:
    """Return the gradients of `function(*inputs)` through torch's own operations.

    An input that is None is passed on, and its gradient is None.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One view per argument separates the gradients of a tensor that is passed twice.
        views = {
            index: x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            for index, x in enumerate(inputs)
            if x is not None
        }
        out = function(*map(views.get, range(len(inputs))))
        gradients = torch.autograd.grad(
            out, [*views.values()], grad_output, create_graph=create_graph, materialize_grads=True
        )
    return tuple(map(dict(zip(views, gradients, strict=True)).get, range(len(inputs))))
