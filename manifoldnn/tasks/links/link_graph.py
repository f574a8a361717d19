"""The undirected simple graph of a link task: degrees, candidates and weighted path counts."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from manifoldnn.data.statistics import build_simple_graph
from manifoldnn.tasks.top_k import split_range

# The maximum number of intermediate entries in memory while paths are counted.
_CHUNK_ENTRY_COUNT = 4_000_000


@dataclass(frozen=True, eq=False)
class LinkGraph:
    """A graph without directions, weights, parallel edges or self-loops, on the CPU.

    Attributes:
        adjacency: The symmetric 0/1 matrix `(N, N)`, with the masked links.
        source_count: In a bipartite graph, the number of nodes on the source side, which come
            first. `None` in any other graph.
        masked: The part of `adjacency` that degrees and paths ignore. It is subtracted from
            each row as that is read, so that a training step does not copy the graph.
    """

    adjacency: sparse.csr_array
    source_count: int | None = None
    masked: sparse.csr_array | None = None

    @classmethod
    def from_edges(
        cls, edge_index: Tensor, node_count: int, source_count: int | None = None
    ) -> LinkGraph:
        """Builds the graph of the edges `(2, E)`."""
        return cls(_build_adjacency(edge_index, node_count), source_count)

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return self.adjacency.shape[0]

    @property
    def link_count(self) -> int:
        """The number of links, including the masked ones."""
        return self.adjacency.nnz // 2

    @property
    def is_bipartite(self) -> bool:
        """Whether links join a source side to a target side."""
        return self.source_count is not None

    @property
    def queries(self) -> Tensor:
        """The nodes for which links are ranked: the source side, or all nodes."""
        return torch.arange(self.source_count or self.node_count)

    @property
    def candidates(self) -> Tensor:
        """The nodes that are ranked: the target side, or all nodes."""
        return torch.arange(self.source_count or 0, self.node_count)

    @property
    def candidate_count(self) -> int:
        """The number of `candidates`."""
        return self.node_count - (self.source_count or 0)

    @cached_property
    def degrees(self) -> Tensor:
        """The number of unmasked links of each node, `(N,)` in float32."""
        degrees = np.diff(self.adjacency.indptr)
        if self.masked is not None:
            degrees = degrees - np.diff(self.masked.indptr)
        return torch.from_numpy(degrees.astype(np.float32))

    @cached_property
    def degree_groups(self) -> tuple[Tensor, Tensor]:
        """The distinct values of `2 * degree + is_source`, and the index of each node's value."""
        keys = 2 * self.degrees.long()
        keys[: self.source_count or 0] += 1
        is_present = keys.bincount() > 0
        return is_present.nonzero()[:, 0], (is_present.cumsum(0) - 1)[keys]

    def sample_candidates(self, count: int) -> Tensor:
        """Returns `count` distinct candidates, or all if there are fewer, in random order."""
        # Unlike torch.randperm, this takes time in proportion to count on a large graph.
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        size = self.candidate_count
        sample = generator.choice(size, min(count, size), replace=False)
        return torch.from_numpy(sample) + (self.source_count or 0)

    def mask_links(self, links: Tensor) -> LinkGraph:
        """Returns the graph in which `links` `(2, P)`, and no others, are masked."""
        return replace(self, masked=_build_adjacency(links, self.node_count))

    def orient_links(self, links: Tensor) -> Tensor:
        """Lists `links` `(2, P)` as (query, candidate), in both directions unless bipartite."""
        if self.is_bipartite:
            return links.sort(0).values
        return torch.cat([links, links.flip(0)], dim=1)

    def find_known_pairs(self, queries: Tensor, candidates: Tensor) -> Tensor:
        """Returns the indices `(2, P)` of the (query, candidate) pairs that are known.

        Those are the links, masked or not, and each node paired with itself.
        """
        rows, nodes = self.adjacency[queries.numpy()].tocoo().coords
        rows = np.concatenate([rows, np.arange(len(queries))])
        columns = self.find_indices(candidates, np.concatenate([nodes, queries.numpy()]))
        return torch.from_numpy(np.stack([rows, columns])[:, columns >= 0])

    def find_indices(self, unique_nodes: Tensor, nodes: np.ndarray) -> np.ndarray:
        """Returns the index of each of `nodes` in `unique_nodes`, or -1."""
        indices = np.zeros(self.node_count, np.int64)
        indices[unique_nodes.numpy()] = np.arange(1, len(unique_nodes) + 1)
        return indices[nodes] - 1

    def count_all_paths(
        self, sources: Tensor, targets: Tensor, node_weights: Tensor
    ) -> sparse.csr_array | np.ndarray:
        """Counts the shortest paths that a new link can close, from each source to each target.

        Such a path has two edges, or three in a bipartite graph. It counts as the product of
        `node_weights` `(N,)` over its interior nodes.

        Returns:
            A matrix `(S, T)`. It is dense in a bipartite graph, where three edges join a large
            fraction of all pairs, and otherwise sparse.
        """
        last_edges, weights = self._get_rows(targets.numpy()), node_weights.numpy()
        if not self.is_bipartite:
            return self._count_prefixes(sources.numpy(), weights) @ last_edges.T
        counts = np.empty((len(sources), len(targets)), np.float32)
        for rows in split_range(len(sources), max(1, _CHUNK_ENTRY_COUNT // self.node_count)):
            paths = self._count_prefixes(sources[rows].numpy(), weights)
            counts[rows] = (last_edges @ paths.T.toarray(order="C")).T
        return counts

    def count_paths_between(self, pairs: Tensor, node_weights: Tensor) -> Tensor:
        """Returns the entries of `count_all_paths` for `pairs` `(2, P)`, in bounded memory."""
        degrees, (first, second) = self.degrees.numpy(), pairs.numpy()
        # Each pair lists the neighbors of `last` only, so its cost follows the lower degree.
        is_swapped = first > second if self.is_bipartite else degrees[first] < degrees[second]
        first, last = np.where(is_swapped, second, first), np.where(is_swapped, first, second)
        order = first.argsort(kind="stable")
        nodes, offsets = np.unique(first[order], return_index=True)
        entry_counts = degrees[last[order]].astype(np.int64)
        fanouts = self._get_rows(nodes) @ degrees if self.is_bipartite else degrees[nodes]
        entry_counts[offsets] += fanouts.clip(max=self.node_count).astype(np.int64)
        boundaries = np.flatnonzero(np.diff(entry_counts.cumsum() // _CHUNK_ENTRY_COUNT)) + 1

        counts = np.zeros(len(order), np.float32)
        for chunk in np.split(order, boundaries):
            sources, source_rows = np.unique(first[chunk], return_inverse=True)
            pair_indices, neighbors = self._get_rows(last[chunk]).tocoo().coords
            if len(neighbors):
                paths = self._count_prefixes(sources, node_weights.numpy())
                paths.sum_duplicates()  # Sorted rows are searched by bisection.
                values = paths[source_rows[pair_indices], neighbors]
                counts[chunk] = np.bincount(pair_indices, values, len(chunk))
        return torch.from_numpy(counts)

    def _get_rows(self, nodes: np.ndarray) -> sparse.csr_array:
        rows = self.adjacency[nodes]
        return rows if self.masked is None else rows - self.masked[nodes]

    def _count_prefixes(self, sources: np.ndarray, node_weights: np.ndarray) -> sparse.csr_array:
        """Returns the weighted counts of the paths from `sources`, without their last edge."""
        paths = self._get_rows(sources)
        paths.data *= node_weights[paths.indices]
        if self.is_bipartite:
            endpoints = np.unique(paths.indices)
            paths = paths[:, endpoints] @ self._get_rows(endpoints)
            paths.data *= node_weights[paths.indices]
        return paths


def _build_adjacency(edge_index: Tensor, node_count: int) -> sparse.csr_array:
    sources, targets = edge_index.cpu().numpy()
    return build_simple_graph(sources, targets, node_count, np.float32)
