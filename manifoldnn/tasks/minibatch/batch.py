"""A batch of a graph that is processed in sampled subgraphs or in blocks, never as a whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from manifoldnn.data import Graph
from manifoldnn.data.sampling.neighbor_index import NeighborIndex
from manifoldnn.data.sampling.subgraph import Sample
from manifoldnn.tasks.definitions.batch import Batch
from manifoldnn.tasks.definitions.network import Network, PairNetwork
from manifoldnn.tasks.definitions.schema import Schema
from manifoldnn.tasks.minibatch.layerwise import HostGraph, find_unipartite_layer
from manifoldnn.tasks.settings import Settings

# A step masks the edges of its own pairs, and most of the graph must remain to predict them from.
_MIN_PAIR_STEP_COUNT = 4
_DECODE_CHUNK_SIZE = 1 << 14


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledBatch(Batch):
    """Items of a `HostGraph`. Its `x` is empty, so call `batch.logits(network)`.

    Attributes:
        graph: The source of features and neighbors.
        device: The network's device.
        fanout: In a training step, the number of neighbors to sample per node and layer. With
            `None` the logits are exact and have no gradient.
    """

    graph: HostGraph
    device: torch.device
    fanout: int | None = None

    @classmethod
    def from_graph(
        cls,
        schema: Schema,
        graph: Graph,
        edge_mask: Tensor | None = None,
        block_size: int | None = None,
    ) -> Self:
        """Like `schema.encode_inputs`, but reads a feature tensor only in the requested rows."""
        edge_index, edge_weight = schema.encode_edges(graph, edge_mask)
        index = NeighborIndex(edge_index, graph.num_nodes, edge_weight)
        read_rows = schema.get_row_reader(graph, edge_mask)
        host_graph = HostGraph(read_rows, edge_index, edge_weight, index, block_size)
        return cls(
            torch.empty(0, 0), edge_index, edge_weight, graph=host_graph, device=torch.device("cpu")
        )

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def asking(
        self, items: Tensor, target: Tensor | None = None, item_features: Tensor | None = None
    ) -> Self:
        return replace(self, items=items.cpu(), target=target, item_features=item_features)

    def steps(self, batch_size: int | None, fanout: int) -> Iterator[Batch]:
        item_count = self.items.size(-1)
        step_count = math.ceil(item_count / (batch_size or item_count))
        if self.items.dim() == 2:
            step_count = min(max(step_count, _MIN_PAIR_STEP_COUNT), item_count)
        # Equal sizes, because a last step of one or two items would have a very noisy gradient.
        for indices in torch.randperm(item_count).tensor_split(step_count):
            yield replace(self._select_items(indices), fanout=fanout)

    def shares(self, count: int) -> list[Batch]:
        item_count = self.items.size(-1)
        shards = torch.arange(item_count).tensor_split(min(count, item_count))
        return [self._select_items(indices) for indices in shards]

    def sample_subgraph(self, network: Network) -> tuple[Sample, Tensor]:
        """Samples a training step's subgraph. Also returns the items as indices into it."""
        assert self.fanout is not None
        seeds, items = self.items.unique(return_inverse=True)
        masked_pairs = self.items if self.items.dim() == 2 else None
        return self.graph.sample_subgraph(network, seeds, self.fanout, masked_pairs), items

    def logits(self, network: nn.Module) -> Tensor:
        if not isinstance(network, Network):
            raise TypeError(f"batch_size needs a task's own network, not {type(network).__name__}.")
        if self.fanout is None:
            nodes, items = self.items.unique(return_inverse=True)
            logits = self.decode(network, self.graph.embed(network, nodes), items)
        else:
            sample, items = self.sample_subgraph(network)
            logits = self._decode_chunk(network, self.graph.forward_sampled(network, sample), items)
        return network.adjust_logits(logits, self.item_features)

    def points(self, network: Network) -> Tensor:
        return self.graph.embed(network, torch.arange(self.graph.index.num_nodes))

    @torch.no_grad()
    def decode(self, network: Network, points: Tensor, items: Tensor) -> Tensor:
        """As `Batch.decode`, but `points` stay on the CPU and `items` may also be nodes `(B,)`."""
        logits = []
        for chunk in items.cpu().split(_DECODE_CHUNK_SIZE, dim=-1):
            rows, local_items = chunk.unique(return_inverse=True)
            chunk_points = points.index_select(0, rows).to(self.device)
            logits.append(self._decode_chunk(network, chunk_points, local_items).cpu())
        return torch.cat(logits)

    def _decode_chunk(self, network: Network, points: Tensor, items: Tensor) -> Tensor:
        if isinstance(network, PairNetwork):
            return network.decode(points, items.to(self.device))
        return network.gnn.head(points.index_select(0, items.to(self.device)))

    def _select_items(self, indices: Tensor) -> Self:
        assert self.target is not None
        item_features = None if self.item_features is None else self.item_features[indices]
        return self.asking(self.items[..., indices], self.target[indices], item_features)


def find_full_batch_requirement(network: Network) -> str | None:
    """Names a feature of `network` that sampling and layer-wise inference do not support."""
    if network.reads_edge_attr:
        return "A layer that takes edge features"
    if getattr(network.gnn, "jk_mode", None) is not None:
        return "The option jk"
    if any(getattr(module, "flow", None) == "target_to_source" for module in network.modules()):
        return "flow='target_to_source'"
    return find_unipartite_layer(network.gnn)


def validate_sampling_settings(settings: Settings) -> None:
    """Raises `ValueError` if a model with these settings cannot train on sampled subgraphs."""
    options = settings.conv_options
    conflicts = {
        f"smoothing={settings.smoothing}": settings.smoothing,
        f"jk={options.get('jk')!r}": options.get("jk"),
        "flow='target_to_source'": options.get("flow") == "target_to_source",
    }
    for setting, is_set in conflicts.items():
        if is_set:
            raise ValueError(f"{setting} requires full-batch training. Omit it or batch_size.")
