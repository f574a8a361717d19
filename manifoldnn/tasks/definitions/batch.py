"""The input of one forward pass."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from manifoldnn.sparse import Adjacency

if TYPE_CHECKING:
    from manifoldnn.tasks.definitions.network import Network, PairNetwork

_PAIRS_PER_CHUNK = 1 << 17


@dataclass(frozen=True, eq=False)
class Batch:
    """A graph, and the items in it to predict.

    Attributes:
        x: Features `(N, F)`, or indices of the network's embedding table `(N,)`. If the network
            takes both, the index is the last column.
        edge_index: The edges that carry messages, `(2, E)`.
        edge_weight: Their weights `(E,)`, if any.
        items: Nodes `(B,)`, pairs of nodes `(2, B)`, or the graph of each node `(N,)`.
        target: The label of each item, `(B,)` or `(B, outputs)`, if known.
        edge_attr: The encoded edge features `(E, D)`, if any.
        item_features: The inputs that bypass message passing, `(B, K)`, if any.
    """

    x: Tensor
    edge_index: Tensor
    edge_weight: Tensor | None = None
    items: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    target: Tensor | None = None
    edge_attr: Tensor | None = None
    item_features: Tensor | None = None

    @cached_property
    def adjacency(self) -> Adjacency:
        """The edges, validated once for all passes over this batch."""
        return Adjacency(self.edge_index, self.edge_weight, len(self.x))

    def to(self, device: torch.device) -> Self:
        """Return the batch on `device`. Tensors that are already there are not copied."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        moved = {name: v.to(device) for name, v in values.items() if isinstance(v, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def asking(
        self, items: Tensor, target: Tensor | None = None, item_features: Tensor | None = None
    ) -> Self:
        """Return a batch of other items that shares this graph's tensors."""
        batch = replace(self, items=items, target=target, item_features=item_features)
        return batch.to(self.x.device)

    def steps(self, batch_size: int | None, fanout: int) -> Iterator[Batch]:
        """Yield the mini-batches to train on: this batch, unless it is a `SampledBatch`."""
        yield self

    def shares(self, count: int) -> list[Batch]:
        """Split the items into at most `count` shards, if that reduces the work of each."""
        return [self]

    def logits(self, network: nn.Module) -> Tensor:
        """Return the network's outputs for the items, `(B, outputs)`."""
        return network(self)

    def points(self, network: Network) -> Tensor:
        """Return the network's point for each node, or for each graph of a set."""
        return network.embed(self)

    def decode(self, network: PairNetwork, points: Tensor, items: Tensor) -> Tensor:
        """Decode any number of pairs `(2, P)` in bounded memory. The result is on the CPU."""
        chunks = (part.contiguous() for part in items.to(points.device).split(_PAIRS_PER_CHUNK, 1))
        return torch.cat([network.decode(points, chunk).cpu() for chunk in chunks])
