"""Dropout in one pass. Both passes derive the mask from one seed, so it is never stored."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from manifoldnn.kernels.memory import allocate_like
from manifoldnn.kernels.numba_backend.launch import Floats, Kernel, partition_range
from manifoldnn.kernels.numba_backend.random_bits import GOLDEN_RATIO, mix_bits
from manifoldnn.kernels.numba_backend.threads import get_part_count


class Dropout(torch.autograd.Function):
    """Dropout with a `probability` below 1. As a diagonal linear map, it is its own gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, probability: float, seed: int) -> Tensor:
        ctx.mask = probability, seed
        out, count = allocate_like(x, *x.shape), x.numel()
        drop_entries(x.dtype, get_part_count(count), x.contiguous(), count, *ctx.mask, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        if torch._C._has_storage(grad_output):
            return Dropout.apply(grad_output, *ctx.mask), None, None
        # A kernel cannot read a batch of gradients.
        ones = torch.ones(grad_output.shape, dtype=grad_output.dtype, device=grad_output.device)
        return grad_output * Dropout.apply(ones, *ctx.mask), None, None


@Kernel
def drop_entries(
    part: int,
    part_count: int,
    x: Floats,
    entry_count: int,
    probability: float,
    seed: int,
    out: Floats,
) -> None:
    """out = x * 0 with `probability`, and otherwise x / (1 - probability)."""
    threshold = np.uint64(probability * 2.0**64)
    dropped, kept = type(x[0])(0), type(x[0])(1 / (1 - probability))
    for entry in range(*partition_range(entry_count, part, part_count)):
        bits = mix_bits(np.uint64(seed) + np.uint64(entry) * GOLDEN_RATIO)
        out[entry] = x[entry] * (dropped if bits < threshold else kept)
