"""Arbitrary functions of edges, run a block at a time and recomputed in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from manifoldnn.kernels.backend import is_tracing
from manifoldnn.kernels.csr import get_block_edge_count
from manifoldnn.sparse.cache import get_cached
from manifoldnn.sparse.topology import Topology, build_incidence


class TargetBlock(NamedTuple):
    """Consecutive targets, and the indices, the endpoints and the incidence of their edges."""

    targets: Tensor
    edges: Tensor
    edge_index: Tensor
    incidence: Topology


def needs_blocks(topology: Topology, width: int) -> bool:
    """Return whether a tensor of `width` entries per edge is too large to exist at once."""
    return not is_tracing() and topology.index.size(1) > get_block_edge_count(topology.index, width)


def split_by_target(topology: Topology, width: int) -> list[TargetBlock]:
    """Return blocks that each hold all edges of their targets."""
    csr = topology.get_csr()

    def build_blocks() -> list[TargetBlock]:
        blocks = []
        for rows, edge_range in csr.split_rows(width):
            edges = csr.permutation[edge_range].long()
            index = torch.stack([endpoints.index_select(0, edges) for endpoints in topology.index])
            incidence = build_incidence(index[1] - rows.start, rows.stop - rows.start)
            targets = torch.arange(rows.start, rows.stop, device=index.device)
            blocks.append(TargetBlock(targets, edges, index, incidence))
        return blocks

    return get_cached(
        topology.cache, ("blocks", get_block_edge_count(topology.index, width)), build_blocks
    )


def run_blocks[T](
    function: Callable[[T], Tensor], blocks: Sequence[T], like: Tensor, dim: int
) -> Tensor:
    """Concatenate `function(block)` along `dim`, without keeping its intermediate tensors."""
    if not torch.is_grad_enabled():
        return torch.cat([function(block) for block in blocks], dim)
    # `like` tells `checkpoint` on which device to restore the random number generator.
    return torch.cat(
        [
            checkpoint(lambda b, _: function(b), block, like.detach(), use_reentrant=False)
            for block in blocks
        ],
        dim,
    )


class BlockReader:
    """Selects rows of `x` for one block after another, and sums their gradients in one buffer.

    With `index_select`, every block's backward pass would fill a tensor of the size of `x`.
    """

    def __init__(self, x: Tensor, dim: int) -> None:
        self._source = _GradientBuffer(x.detach(), dim)
        self._token = _ReturnBuffer.apply(self._source, x)

    def read_rows(self, index: Tensor) -> Tensor:
        return _ReadRows.apply(self._source, self._token, index)


class _GradientBuffer:
    def __init__(self, x: Tensor, dim: int) -> None:
        self.x, self.dim = x, dim
        self.gradient: Tensor | None = None


class _ReturnBuffer(torch.autograd.Function):
    """Returns a token. Its backward pass runs after that of every reader of the token."""

    @staticmethod
    def forward(ctx: Any, source: _GradientBuffer, x: Tensor) -> Tensor:
        ctx.source = source
        return x.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor | None]:
        gradient, ctx.source.gradient = ctx.source.gradient, None
        return None, gradient


class _ReadRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: _GradientBuffer, token: Tensor, index: Tensor) -> Tensor:
        ctx.source, ctx.index = source, index
        return source.x.index_select(source.dim, index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor, None]:
        source = ctx.source
        if source.gradient is None:
            source.gradient = grad_output.new_zeros(source.x.shape)
        source.gradient.index_add_(source.dim, ctx.index, grad_output)
        return None, grad_output.new_zeros(()), None
