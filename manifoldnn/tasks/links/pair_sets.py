"""Pairs of nodes to score, as a list or as a grid, so that each decoder is written once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manifoldnn.tasks.links.link_graph import LinkGraph
from manifoldnn.tasks.top_k import split_range

type RowReader = Callable[[Tensor], Tensor]
"""Maps node indices `(B,)` on the CPU to one row per node, on the network's device."""

type Scorer = Callable[[PairSet], Tensor]
"""Maps pairs to their scores, of shape `pairs.shape`."""

type PointScorer = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Scores two sets of points, with the arguments and the shapes of `Geometry.pair_dist`."""

_CHUNK_ELEMENT_COUNT = 2**22
# The intermediate results of a tile of distances stay in the CPU cache.
_TILE_ELEMENT_COUNT = 2**18
_TILE_ROW_COUNT = 512


class PathCounts(NamedTuple):
    """The weighted path counts of all pairs of a `PairSet`, or only the nonzero ones.

    Attributes:
        values: The counts.
        rows: The index of each count's source in `PairSet.sources`. It broadcasts to `values`.
        columns: The same for its target in `PairSet.targets`.
        flat_indices: The index of each count in the flattened scores; `None` if all are listed.
    """

    values: Tensor
    rows: Tensor
    columns: Tensor
    flat_indices: Tensor | None = None

    def add_scores(self, out: Tensor, scores: Tensor) -> Tensor:
        """Adds one score per count to the scores `out` of all pairs, in place."""
        if self.flat_indices is None:
            return out.add_(scores)
        return out.put_(self.flat_indices.to(out.device), scores, accumulate=True)


@dataclass(frozen=True, eq=False)
class PairSet(ABC):
    """Pairs between `sources` and `targets`, which are vectors of node indices on the CPU."""

    sources: Tensor
    targets: Tensor

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of a tensor with one score per pair."""

    @abstractmethod
    def gather_values(self, node_values: Tensor) -> list[Tensor]:
        """Returns `node_values` `(N,)` at the sources and at the targets, both of `shape`."""

    @abstractmethod
    def score_points(self, score: PointScorer, read_points: RowReader) -> Tensor:
        """Applies `score` to the points of each pair."""

    @abstractmethod
    def add_products(self, out: Tensor, read_left: RowReader, read_right: RowReader) -> None:
        """Adds the inner product of each source's left row and its target's right row to `out`."""

    @abstractmethod
    def count_paths(self, graph: LinkGraph, node_weights: Tensor) -> PathCounts:
        """Returns the path counts that `LinkGraph.count_all_paths` defines, on the CPU."""

    def count_paths_dense(self, graph: LinkGraph, node_weights: Tensor) -> Tensor:
        """Returns the path count of every pair, on the CPU."""
        counts = self.count_paths(graph, node_weights)
        return counts.add_scores(torch.zeros(self.shape), counts.values)


class PairList(PairSet):
    """The pairs `(sources[i], targets[i])`. Scores have shape `(P,)`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.sources),)

    def gather_values(self, node_values: Tensor) -> list[Tensor]:
        return [node_values[self.sources], node_values[self.targets]]

    def score_points(self, score: PointScorer, read_points: RowReader) -> Tensor:
        nodes, pairs = torch.stack([self.sources, self.targets]).unique(return_inverse=True)
        points = read_points(nodes)
        return score(points, points, pairs.to(points.device))

    def add_products(self, out: Tensor, read_left: RowReader, read_right: RowReader) -> None:
        width = read_left(self.sources[:1]).size(1)
        for chunk in split_range(len(out), max(1, _CHUNK_ELEMENT_COUNT // width)):
            out[chunk] += (read_left(self.sources[chunk]) * read_right(self.targets[chunk])).sum(1)

    def count_paths(self, graph: LinkGraph, node_weights: Tensor) -> PathCounts:
        counts = graph.count_paths_between(torch.stack([self.sources, self.targets]), node_weights)
        return PathCounts(counts, torch.arange(len(counts)), torch.arange(len(counts)))


class PairGrid(PairSet):
    """Every source with every target. The targets are distinct, and scores are `(S, T)`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.sources), len(self.targets)

    def gather_values(self, node_values: Tensor) -> list[Tensor]:
        values = node_values[self.sources, None], node_values[self.targets]
        return [endpoint_values.expand(self.shape) for endpoint_values in values]

    def score_points(self, score: PointScorer, read_points: RowReader) -> Tensor:
        x = read_points(self.sources)
        if torch.is_grad_enabled():
            return score(x, read_points(self.targets), None)
        out = x.new_empty(self.shape)
        row_count = min(len(x), _TILE_ROW_COUNT)
        for columns in split_range(len(self.targets), max(1, _TILE_ELEMENT_COUNT // row_count)):
            y = read_points(self.targets[columns])
            for rows in split_range(len(x), row_count):
                out[rows, columns] = score(x[rows], y, None)
        return out

    def add_products(self, out: Tensor, read_left: RowReader, read_right: RowReader) -> None:
        left = read_left(self.sources)
        for chunk in split_range(len(self.targets), max(1, _CHUNK_ELEMENT_COUNT // left.size(1))):
            out[:, chunk].addmm_(left, read_right(self.targets[chunk]).T)

    def mask_known_pairs(self, scores: Tensor, graph: LinkGraph) -> Tensor:
        """Sets the scores of links and of self-loops to minus infinity, in place."""
        scores[*graph.find_known_pairs(self.sources, self.targets)] = -math.inf
        return scores

    def count_paths(self, graph: LinkGraph, node_weights: Tensor) -> PathCounts:
        counts = graph.count_all_paths(self.sources, self.targets, node_weights)
        if isinstance(counts, np.ndarray):
            rows, columns = map(torch.arange, self.shape)
            return PathCounts(torch.from_numpy(counts), rows[:, None], columns)
        rows, columns = (torch.from_numpy(index).long() for index in counts.tocoo().coords)
        flat_indices = rows * len(self.targets) + columns
        return PathCounts(torch.from_numpy(counts.data), rows, columns, flat_indices)


def select_rows(matrix: Tensor, indices: Tensor) -> Tensor:
    """Returns the rows of `matrix` at `indices`, which may be on another device."""
    return matrix.index_select(0, indices.to(matrix.device))
