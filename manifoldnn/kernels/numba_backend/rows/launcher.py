"""Allocates the results of a row program, and runs its plan."""

import math
import threading
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from manifoldnn.kernels.kernel_backend import RowGradients
from manifoldnn.kernels.memory import allocate_like
from manifoldnn.kernels.numba_backend.launch import TEMPLATES
from manifoldnn.kernels.numba_backend.rows.interpreter import run_instructions
from manifoldnn.kernels.numba_backend.rows.plans import is_supported, plan_call
from manifoldnn.kernels.numba_backend.threads import get_part_count, run_parts
from manifoldnn.kernels.row_program import RowCall, RowInputs, RowResults

_C_INDEX = RowInputs._fields.index("c")


class _Workspace(threading.local):
    """Each calling thread's scratch memory."""

    size = address = 0

    def reserve_bytes(self, size: int) -> int:
        if self.size < size:
            self.memory = TEMPLATES[torch.float64].new_empty(size // 8)
            self.size, self.address = size, self.memory.data_ptr()
        return self.address


WORKSPACE = _Workspace()


def _convert_layout(x: Tensor) -> Tensor:
    """Return `x` with at most two axes, in a dtype and with strides that `is_supported` accepts."""
    x = x.reshape(-1, x.size(-1)) if x.dim() > 2 else x
    if is_supported(x.dtype, x.stride()):
        return x
    return allocate_like(TEMPLATES.get(x.dtype, TEMPLATES[torch.float32]), *x.shape).copy_(x)


def _run_call(
    call: RowCall, tensors: Sequence[Tensor | None], needs_grad: Sequence[bool] | None
) -> list[Tensor | None]:
    """Return the outputs of `plan_call`. `tensors` are its inputs."""
    assert tensors[0] is not None
    *shape, column_count = tensors[0].shape
    layouts = [None if x is None else (x.dtype, x.stride()) for x in tensors]
    if (plan := plan_call(call, column_count, needs_grad, *layouts)) is None:
        tensors = [None if x is None else _convert_layout(x) for x in tensors]
        layouts = [None if x is None else (x.dtype, x.stride()) for x in tensors]
        plan = plan_call(call, column_count, needs_grad, *layouts)
        assert plan is not None
    row_count = math.prod(shape)
    # The formulas cost a row about as much as 32 columns do.
    part_count = get_part_count(row_count * (column_count + 32))
    parts = (part_count,) if part_count > 1 else ()
    outputs = [
        out
        and allocate_like(TEMPLATES[out.dtype], *(parts if out.is_per_part else shape), out.width)
        for out in plan.outputs
    ]
    addresses = [0 if x is None else x.data_ptr() for x in (*tensors, *outputs)]
    workspace = WORKSPACE.reserve_bytes(part_count * plan.workspace_bytes)
    words = array("q", [*plan.words, row_count, workspace, len(addresses), *addresses])
    run_parts(run_instructions.get_entry_point((plan.dtype, ())), part_count, words.tobytes())
    return outputs


def run_forward(call: RowCall, inputs: RowInputs) -> RowResults:
    """`KernelBackend.row_map_forward`."""
    out, heads = _run_call(call, inputs, None)
    assert out is not None
    return out if call.dtype in TEMPLATES else out.to(call.dtype), heads


def run_backward(
    call: RowCall, inputs: RowInputs, grad_output: Tensor, needs_grad: Sequence[bool]
) -> RowGradients:
    """`KernelBackend.row_map_backward`."""
    gradients = _run_call(call, (*inputs, grad_output), needs_grad)
    # The gradients of c and of the biases arrive as partial sums.
    for index, terms in enumerate(gradients[2:], 2):
        if terms is not None and index == _C_INDEX:
            gradients[index] = terms.sum()
        elif terms is not None and terms.dim() == 2:
            gradients[index] = terms.sum(0)
    return tuple(gradients)
