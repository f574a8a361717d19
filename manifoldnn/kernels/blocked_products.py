"""Products of tall matrices in blocks of rows.

A block stays in a CPU's cache, and on a GPU each block of a sum over rows gets its own threads.
"""

import torch
from torch import Tensor

_BLOCK_ROWS = 512
MIN_BLOCKED_ROWS = 8 * _BLOCK_ROWS


def split_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the whole blocks of rows of `x` as a batch, and the remaining rows."""
    row_count = x.size(0) // _BLOCK_ROWS * _BLOCK_ROWS
    return x[:row_count].unflatten(0, (-1, _BLOCK_ROWS)), x[row_count:]


def multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right` for contiguous operands."""
    if left.size(0) < MIN_BLOCKED_ROWS or left.size(1) * right.size(1) > _BLOCK_ROWS * 64:
        return left.T @ right
    (left_blocks, left_remainder), (right_blocks, right_remainder) = map(
        split_blocks, (left, right)
    )
    return torch.bmm(left_blocks.mT, right_blocks).sum(0).addmm_(left_remainder.T, right_remainder)
