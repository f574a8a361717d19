"""The backend of devices that have no kernels of their own."""

from typing import Any

import torch
from torch import Tensor

from manifoldnn.kernels.reference import Backend


class TorchBackend(Backend):
    """The reference, without the float64 copy of each row that autograd would save."""

    def compute_squared_norms(self, x: Tensor) -> Tensor:
        return _SquaredNorms.apply(x)


class _SquaredNorms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        if x.dtype is torch.float64:
            return x.square().sum(-1, keepdim=True)
        return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float64).square_()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return x * (2 * grad_output).to(x.dtype)
