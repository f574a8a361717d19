"""Runs a network on a sampled subgraph, or exactly, one layer and one block of nodes at a time."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from manifoldnn.data.sampling.neighbor_index import ALL, NeighborIndex
from manifoldnn.data.sampling.subgraph import Sample
from manifoldnn.geometry.module import skip_input_validation
from manifoldnn.kernels.device import get_device
from manifoldnn.models import GNN
from manifoldnn.nn import APPNP, Sequential
from manifoldnn.nn.introspection import takes_graph
from manifoldnn.sparse import Adjacency, dense
from manifoldnn.sparse.topology import Topology
from manifoldnn.tasks.definitions.network import Network

MAX_BLOCK_ELEMENTS = 1 << 24
"""The maximum number of input elements that a block gathers, unless one node needs more."""


@dataclass(frozen=True, eq=False)
class HostGraph:
    """A graph that stays in host memory, and whose features are read on demand.

    Attributes:
        read_rows: Maps nodes `(B,)` to their rows of `Batch.x`.
        edge_index: The edges that carry messages, `(2, E)`.
        edge_weight: Their weights `(E,)`, if any.
        index: The incoming edges of each node.
        block_size: The maximum number of target nodes per block in `embed`, if any.
    """

    read_rows: Callable[[Tensor], Tensor]
    edge_index: Tensor
    edge_weight: Tensor | None
    index: NeighborIndex
    block_size: int | None = None

    def sample_subgraph(
        self, network: Network, seeds: Tensor, fanout: int, masked_pairs: Tensor | None
    ) -> Sample:
        """Samples one hop around `seeds` `(B,)` per graph layer, without `masked_pairs`' edges."""
        if name := find_unipartite_layer(network.gnn):
            raise ValueError(f"{name} requires full-batch training. Omit batch_size.")
        hop_count = sum(map(takes_graph, network.gnn.convs))
        return self.index.sample(seeds, [fanout] * hop_count, masked_pairs)

    def forward_sampled(self, network: Network, sample: Sample) -> Tensor:
        """Returns the points of a sample's seeds, `(B, columns)`."""
        graphs: Sequence[Adjacency | None] = sample.build_layer_adjacencies(
            self.edge_weight, get_device(network)
        )
        x = self._read_inputs(network, sample.nodes)
        for layer, graph in enumerate(graphs or [None] * network.gnn.num_layers):
            x = _apply_layer(network.gnn, layer, x, graph)
        return x

    @torch.no_grad()
    def embed(self, network: Network, nodes: Tensor) -> Tensor:
        """Returns the exact points of distinct `nodes` `(B,)`, on the CPU, `(B, columns)`.

        Each layer is computed once for each node that the result depends on, so memory holds
        the points of two layers and one block. Smoothing takes a few more copies of the points.
        """
        if not network.smoothing:
            return self._apply_layers(network, nodes)
        points = self._apply_layers(network, torch.arange(self.index.num_nodes))
        # Each step reads the points of all nodes, so smoothing runs on the host, which has them.
        geometry = copy.deepcopy(network.geometry).cpu()
        appnp = APPNP(network.smoothing, network.restart, geometry=geometry)
        return appnp.propagate_steps(points, _BlockwiseGcnAdjacency(self))[nodes]

    def iter_blocks(
        self, nodes: Tensor, width: int, fanouts: list[int]
    ) -> Iterator[tuple[slice, Sample]]:
        """Yields slices of `nodes` `(B,)`, with their incoming edges unless `fanouts` is empty."""
        start = 0
        for chunk in self.index.split_by_edge_count(nodes, max(1, MAX_BLOCK_ELEMENTS // width)):
            for block in chunk.split(self.block_size or len(chunk)):
                yield slice(start, start + len(block)), self.index.sample(block, fanouts)
                start += len(block)

    def _apply_layers(self, network: Network, nodes: Tensor) -> Tensor:
        gnn, device = network.gnn, get_device(network)
        fanouts = [ALL] if takes_graph(gnn.convs[0]) else []
        targets_by_layer = [nodes]
        for _ in range(gnn.num_layers - 1):
            targets_by_layer.insert(
                0, self.index.get_one_hop_nodes(targets_by_layer[0]) if fanouts else nodes
            )
        read_inputs: Callable[[Tensor], Tensor] = partial(self._read_inputs, network)
        for layer, targets in enumerate(targets_by_layer):
            width = max(gnn.hidden_channels, 0 if layer else gnn.in_channels)
            for rows, sample in self.iter_blocks(targets, width, fanouts):
                graph = (
                    sample.build_layer_adjacencies(self.edge_weight, device)[0] if fanouts else None
                )
                out = _apply_layer(gnn, layer, read_inputs(sample.nodes), graph)
                if rows.start == 0:
                    points = torch.empty(len(targets), out.size(1), dtype=out.dtype)
                points[rows] = out
            row_of_node = torch.empty(self.index.num_nodes, dtype=torch.long)
            row_of_node[targets] = torch.arange(len(targets))
            read_inputs = partial(_gather_points, points, row_of_node, points.new_empty(0), device)
        return points

    def _read_inputs(self, network: Network, nodes: Tensor) -> Tensor:
        x = self.read_rows(nodes).to(get_device(network))
        return network.gnn.input_dropout(network.encode_features(x))


class _BlockwiseGcnAdjacency(Adjacency):
    """A `HostGraph` whose `sum` has GCN's weights, which exist for only one block at a time."""

    fused = False

    def __init__(self, graph: HostGraph) -> None:
        topology = Topology(graph.edge_index, (graph.index.num_nodes,) * 2)
        super().__init__(Adjacency.from_topology(topology, graph.edge_weight))
        self._graph = graph

    def sum(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        for rows, sample in self._graph.iter_blocks(torch.arange(len(x)), x.size(1), [ALL]):
            block = sample.build_layer_adjacencies(self._graph.edge_weight, x.device)[0]
            out[rows] = block.normalize_gcn(1.0, x.dtype).sum(x.index_select(0, sample.nodes))
        return out


def find_unipartite_layer(gnn: GNN) -> str | None:
    """Names a layer that cannot take the (source, target) pair of inputs that a block has."""
    conv = gnn.convs[0]
    starts_with_linear = isinstance(conv, Sequential) and not takes_graph(conv[0])
    for layer in conv.modules():
        if isinstance(layer, MessagePassing):
            # A PyG layer that takes a pair declares it in the annotation of `x`.
            is_from_pyg = type(layer).__module__.startswith("torch_geometric.")
            if starts_with_linear or (
                is_from_pyg and layer.forward.__annotations__.get("x") is Tensor
            ):
                return type(layer).__name__
    return None


def _apply_layer(gnn: GNN, layer: int, x: Tensor, graph: Adjacency | None) -> Tensor:
    """Computes one layer for the graph's targets, which are the first rows of `x`."""
    with skip_input_validation():
        return gnn.step(layer, x if graph is None else (x, dense(x)[: graph.size[1]]), graph)


def _gather_points(
    points: Tensor, row_of_node: Tensor, buffer: Tensor, device: torch.device, nodes: Tensor
) -> Tensor:
    """Gathers into `buffer`, whose reuse between blocks avoids page faults on new memory."""
    out = buffer.resize_(len(nodes), points.size(1)).detach()
    return torch.index_select(points, 0, row_of_node.index_select(0, nodes), out=out).to(device)
