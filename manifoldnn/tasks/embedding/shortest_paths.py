"""Shortest-path distances from sampled sources, for connected and disconnected graphs."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, dijkstra
from torch import Tensor
from torch_geometric.utils import remove_self_loops, to_undirected

from manifoldnn.data import DataError, Graph
from manifoldnn.tasks.embedding.hierarchy import NodeLists


class GraphMetric:
    """The shortest-path metric of a graph, with edge weights as lengths and directions ignored.

    Attributes:
        edge_index: `[2, E]` edges in both directions, without self-loops or duplicates.
        lengths: `[E]` float64 lengths.
        components: `[N]` index of each node's connected component.
        component_sizes: The number of nodes in each component.

    Raises:
        DataError: If there is no edge, or a weight is not positive and finite.
    """

    def __init__(self, graph: Graph) -> None:
        self.node_count = node_count = graph.num_nodes
        edge_index, weights = graph.data.edge_index.cpu(), graph.data.get("edge_weight")
        lengths = torch.ones(edge_index.size(1)) if weights is None else weights.detach().cpu()
        edge_index, lengths = remove_self_loops(edge_index, lengths.flatten().double())
        if len(lengths) == 0:
            raise DataError(f"{graph.name} has no edge between two different nodes.")
        if len(invalid := (~(lengths.isfinite() & (lengths > 0))).nonzero()):
            source, target = graph.ids[edge_index[:, invalid[0, 0]].numpy()]
            weight = float(lengths[invalid[0, 0]])
            raise DataError(
                "objective='distance' reads edge weights as lengths, which must be positive and "
                f"finite, but the edge from {source!r} to {target!r} has {weight:g}. "
                "Convert the weights, or ignore them with --weight none (weight=False in `load`)."
            )
        self.edge_index, self.lengths = to_undirected(edge_index, lengths, node_count, "min")
        rows, columns = self.edge_index.int().numpy()
        self._matrix = csr_array((self.lengths.numpy(), (rows, columns)), (node_count, node_count))
        self.components = torch.from_numpy(connected_components(self._matrix)[1]).long()
        self.component_sizes = self.components.bincount()

    def sample_sources(self, source_count: int) -> Tensor:
        """Return `[source_count, components]` nodes. Only smaller components repeat nodes."""
        nodes = torch.randperm(self.node_count)
        pairs = torch.stack([self.components[nodes], nodes])
        members = NodeLists.from_pairs(pairs, len(self.component_sizes))
        return members.values[members.starts + torch.arange(source_count)[:, None] % members.counts]

    def compute_distances(self, sources: Tensor) -> Iterator[Tensor]:
        """For each row of `sources`, yield the `[N]` distances to the source in each component."""
        for row in sources.numpy():
            yield torch.from_numpy(dijkstra(self._matrix, indices=row, min_only=True))

    def find_shortest_edges(self) -> tuple[Tensor, Tensor]:
        """Return the edges, and their lengths, that no path of several edges is shorter than."""
        minima = self.lengths.new_full((self.node_count,), np.inf)
        minima.scatter_reduce_(0, self.edge_index[0], self.lengths, "amin")
        is_shortest = self.lengths <= minima[self.edge_index].sum(0)
        return self.edge_index[:, is_shortest], self.lengths[is_shortest]
