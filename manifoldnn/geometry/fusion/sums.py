"""Sums of points that are described, but not yet evaluated, so that a geometry can fuse them."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from manifoldnn.geometry.fusion.points import Points, get_rows, select_points
from manifoldnn.kernels.backend import assert_all, can_assert_without_sync
from manifoldnn.sparse import Adjacency

type Summation = Callable[..., Tensor]
type Weights = Sequence[float | Tensor] | None
type Transform = Callable[[Points], Tensor]


class NeighborSum(NamedTuple):
    """`summation(graph, *sources, *targets)`, or without a `summation` the graph's plain sum."""

    summation: Summation | None
    graph: Adjacency
    points: Sequence[Points]
    source_count: int

    def evaluate_terms(self, embed: Transform) -> list[Tensor]:
        """Return tensors that add up to the sum of the embedded points: at most two."""
        vectors = map(embed, self.points)
        if self.summation is None:
            return [self.graph.sum(*vectors)]
        return [self.summation(self.graph, *vectors)]

    def separate_points(self) -> tuple[NeighborSum | None, Sequence[Points]]:
        """Return a sum and points that add up to this sum, in at most two terms together."""
        if self.summation is sum_gated and len(self.points) == 4:
            return self.with_points(self.points[:3]), self.points[3:]
        return self, ()

    def validate_weights(self, geometry_name: str) -> None:
        self.graph.require_nonnegative(
            f"{geometry_name} takes centroids, so edge_weight cannot be negative or NaN. "
            "Make the weights non-negative, or use the Euclidean or Mixed geometry."
        )

    def is_linear(self) -> bool:
        """Return whether this is known to be a weighted sum of the points."""
        return self.summation is None and self.graph.fused

    def is_column_separable(self) -> bool:
        return self.graph.fused

    def is_row_separable(self) -> bool:
        graph = self.graph
        return (
            graph.fused
            and graph.is_row_separable
            and get_rows(self.points[0]).dim() == 2 + (graph.node_dim == 0)
        )

    def with_points(self, points: Sequence[Points]) -> NeighborSum:
        return NeighborSum(self.summation, self.graph, points, self.source_count)

    def select_rows(self, index: Tensor) -> NeighborSum:
        graph, sources = self.graph.extract_in_subgraph(index)
        points = [
            select_points(x, sources if i < self.source_count else index)
            for i, x in enumerate(self.points)
        ]
        return NeighborSum(self.summation, graph, points, self.source_count)


class PointSum(NamedTuple):
    """The sum of equally shaped `points`, each times its weight, with `NeighborSum`'s methods."""

    points: Sequence[Points]
    weights: Weights

    def evaluate_terms(self, embed: Transform) -> list[Tensor]:
        terms = [embed(x) for x in self.points]
        if self.weights is not None:
            pairs = zip(terms, self.weights, strict=True)
            terms = [v if isinstance(w, int) and w == 1 else v * w for v, w in pairs]
        return terms if len(terms) <= 2 else [reduce(torch.add, terms[:-1]), terms[-1]]

    def separate_points(self) -> tuple[PointSum | None, Sequence[Points]]:
        return (None, self.points) if self.weights is None and len(self.points) <= 2 else (self, ())

    def validate_weights(self, geometry_name: str) -> None:
        message = f"{geometry_name} takes centroids, so weights cannot be negative."
        for weight in self.weights or ():
            if not isinstance(weight, Tensor):
                if not weight >= 0:
                    raise ValueError(message)
            elif can_assert_without_sync(weight):
                assert_all(weight >= 0, message)

    def is_linear(self) -> bool:
        return True

    def is_column_separable(self) -> bool:
        return True

    def is_row_separable(self) -> bool:
        shape, *others = (get_rows(x).shape[:-1] for x in self.points)
        has_scalar_weights = all(
            not isinstance(w, Tensor) or w.numel() == 1 for w in self.weights or ()
        )
        return bool(shape) and has_scalar_weights and others == [shape] * len(others)

    def with_points(self, points: Sequence[Points]) -> PointSum:
        return type(self)(points, self.weights)

    def select_rows(self, index: Tensor) -> PointSum:
        return self.with_points([select_points(x, index) for x in self.points])

    def get_operands(self, points: Sequence[Tensor]) -> tuple[Sequence[Tensor], Weights]:
        """Return the arguments of `Geometry.add`, given the evaluated `points`."""
        return points, self.weights


class HeadMean(PointSum):
    """The mean over the attention heads of one `[nodes, heads, columns]` tensor of points."""

    def evaluate_terms(self, embed: Transform) -> list[Tensor]:
        return [embed(self.points[0]).mean(-2)]

    def separate_points(self) -> tuple[PointSum, Sequence[Points]]:
        return self, ()

    def get_operands(self, points: Sequence[Tensor]) -> tuple[Sequence[Tensor], Weights]:
        heads = points[0].unbind(-2)
        return heads, [1 / len(heads)] * len(heads)


type DeferredSum = NeighborSum | PointSum


def evaluate_sum(total: DeferredSum, embed: Transform) -> Tensor:
    """Return the sum of the embedded points."""
    return reduce(torch.add, total.evaluate_terms(embed))


def sum_gated(
    graph: Adjacency, query: Tensor, value: Tensor, key: Tensor, skip: Tensor | None = None
) -> Tensor:
    """The summation `graph.gated_sum(key, query, value) + skip`, which a geometry may fuse."""
    total = graph.gated_sum(key, query, value)
    if skip is None:
        return total
    # A fused sum is a new tensor that autograd does not save, so it can take the skip in place.
    is_same_type = (total.dtype, total.shape) == (skip.dtype, skip.shape)
    return total.add_(skip) if graph.fused and is_same_type else total + skip


def describe_aggregation(x: Points, graph: Adjacency) -> NeighborSum:
    """Return the plain sum of each target's in-neighbors."""
    if (rows := get_rows(x)).dim() < 2:
        raise ValueError(f"x must have shape [nodes, columns], but has {list(rows.shape)}.")
    return NeighborSum(None, graph.with_size(rows.size(graph.node_dim)), (x,), 1)
