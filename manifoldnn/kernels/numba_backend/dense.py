"""Operations on tall matrices, with autograd, where torch's are limited by memory traffic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manifoldnn.kernels import blocked_products
from manifoldnn.kernels.kernel_backend import needs_differentiable_backward
from manifoldnn.kernels.memory import allocate_like
from manifoldnn.kernels.numba_backend import matmul
from manifoldnn.kernels.numba_backend.copying import add_rows
from manifoldnn.kernels.numba_backend.threads import get_part_count

MAX_NARROW_WIDTH = 48
"""Up to this many columns on either side, the loops of `matmul` are faster than BLAS."""


def _launch_product(a: Tensor, b: Tensor, row_count: int, out: Tensor, part_count: int) -> None:
    """Run `multiply_matrices`, which is transposed if `out` has one matrix per part."""
    size, panels = matmul.plan_panels(b.size(1), a.element_size())
    operands: tuple[Any, ...] = a, b, row_count, *b.shape
    for first, end in panels:
        arguments = *operands, first, end, out.dim() == 3, False, out
        matmul.multiply_matrices(a.dtype, part_count, *arguments, vector_sizes=(size,))


def multiply_matrix(x: Tensor, matrix: Tensor) -> Tensor:
    """Return `x @ matrix` for a contiguous `x`."""
    out = allocate_like(x, x.size(0), matrix.size(1))
    if min(matrix.shape) <= MAX_NARROW_WIDTH:
        _launch_product(
            x, matrix.contiguous(), len(x), out, get_part_count(x.numel() + out.numel())
        )
        return out
    # BLAS makes several passes over its operands, so it is given blocks that stay in the cache.
    if x.size(0) < blocked_products.MIN_BLOCKED_ROWS:
        return torch.mm(x, matrix, out=out)
    (blocks, remainder), (out_blocks, out_remainder) = map(blocked_products.split_blocks, (x, out))
    torch.bmm(blocks, matrix.contiguous().expand(len(blocks), -1, -1), out=out_blocks)
    torch.mm(remainder, matrix, out=out_remainder)
    return out


def multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right` for contiguous operands."""
    shape = left.size(1), right.size(1)
    if min(shape) <= MAX_NARROW_WIDTH:
        part_count = get_part_count(left.numel() + right.numel())
        out = left.new_empty(part_count, *shape)
        _launch_product(left, right, shape[0], out, part_count)
        return out.sum(0)
    return blocked_products.multiply_transposed(left, right)


class Transpose(torch.autograd.Function):
    """`x.T.contiguous()` for at least 8 rows and columns."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = allocate_like(x, x.size(1), x.size(0))
        matmul.transpose_matrix(
            x.dtype, get_part_count(4 * x.numel()), x.contiguous(), *x.shape, out
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        is_plain = needs_differentiable_backward(grad_output)
        return grad_output.T if is_plain else Transpose.forward(ctx, grad_output)


def _concatenate_pooled(parts: Sequence[Tensor]) -> Tensor:
    out = allocate_like(parts[0], *parts[0].shape[:-1], sum(x.size(-1) for x in parts))
    targets = out.view(-1, out.size(-1)).split([x.size(-1) for x in parts], 1)
    for part, target in zip(parts, targets, strict=True):
        rows = part.reshape(target.shape)
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        arguments: tuple[Any, ...] = *rows.shape, target, out.size(-1), rows, rows.stride(0)
        add_rows(out.dtype, get_part_count(rows.numel()), *arguments, 1, 0, None, False, None)
    return out


class Concatenate(torch.autograd.Function):
    """`torch.cat(parts, -1)` into a pooled buffer."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.widths = [x.size(-1) for x in parts]
        return _concatenate_pooled(parts)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, ...]:
        return grad_output.split(ctx.widths, -1)


class Split(torch.autograd.Function):
    """`x.split(widths, -1)`, whose gradient is joined in a pooled buffer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
        return x.split(widths, -1)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        if any(map(needs_differentiable_backward, grad_outputs)):
            return torch.cat(grad_outputs, -1), None
        return _concatenate_pooled(grad_outputs), None
