"""The epilogue of a layer: a sum of points, then a bias, then optionally a ReLU."""

from collections.abc import Callable, Sequence
from typing import Protocol, final

from torch import Tensor

from manifoldnn.geometry.fusion.points import Points, evaluate_points
from manifoldnn.geometry.fusion.sums import (
    DeferredSum,
    NeighborSum,
    PointSum,
    Summation,
    Weights,
    describe_aggregation,
)
from manifoldnn.sparse import Adjacency


class _Geometry(Protocol):
    """What an epilogue uses of a `Geometry`."""

    @property
    def has_own_sums(self) -> bool: ...
    @property
    def aggregate(self) -> Callable[..., Tensor]: ...
    @property
    def aggregate_with(self) -> Callable[..., Tensor]: ...
    @property
    def add(self) -> Callable[..., Tensor]: ...
    def _finish_points(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor: ...
    def _finish_coordinates(self, v: Tensor, bias: Tensor | None, relu: bool) -> Tensor: ...
    def _project_sum(self, total: DeferredSum, bias: Tensor | None, relu: bool) -> Tensor: ...


@final
class Ending:
    """A geometry's sums, each followed by `shift` and optionally by a ReLU on the coordinates.

    A geometry may take the three steps in one pass over memory. The result is the same.
    """

    def __init__(self, geometry: _Geometry, bias: Tensor | None = None, relu: bool = False) -> None:
        self.geometry, self.bias, self.relu = geometry, bias, relu

    def finish(self, x: Points) -> Tensor:
        """Return the points `x` after the bias and the ReLU."""
        return self.geometry._finish_points(evaluate_points(x), self.bias, self.relu)

    def lift(self, v: Tensor) -> Tensor:
        """Return `finish(geometry.lift(v))`."""
        return self.geometry._finish_coordinates(v, self.bias, self.relu)

    def aggregate(self, x: Points, graph: Adjacency) -> Tensor:
        """Return `finish(geometry.aggregate(x, graph))`."""
        return self.project_sum(describe_aggregation(x, graph))

    def aggregate_with(
        self,
        summation: Summation,
        graph: Adjacency,
        sources: Sequence[Points],
        targets: Sequence[Points] = (),
    ) -> Tensor:
        """Return `finish(geometry.aggregate_with(summation, graph, sources, targets))`."""
        return self.project_sum(NeighborSum(summation, graph, (*sources, *targets), len(sources)))

    def add(self, *points: Points, weights: Weights = None) -> Tensor:
        """Return `finish(geometry.add(*points, weights=weights))`."""
        return self.project_sum(PointSum(points, weights))

    def project_sum(self, total: DeferredSum) -> Tensor:
        """Return the finished points of `total`, through the geometry's own sums if it has any."""
        geometry = self.geometry
        if not geometry.has_own_sums:
            return geometry._project_sum(total, self.bias, self.relu)
        points = [evaluate_points(x) for x in total.points]
        if isinstance(total, PointSum):
            operands, weights = total.get_operands(points)
            return self.finish(geometry.add(*operands, weights=weights))
        if total.summation is None:
            return self.finish(geometry.aggregate(points[0], total.graph))
        sources, targets = points[: total.source_count], points[total.source_count :]
        return self.finish(geometry.aggregate_with(total.summation, total.graph, sources, targets))
