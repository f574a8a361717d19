"""Products of geometries, among which a layer's dimensions are divided."""

from __future__ import annotations  # `inspect.signature` would miss the TYPE_CHECKING names.

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from manifoldnn.geometry.base import Geometry, infer_channels
from manifoldnn.geometry.fusion.fast_path import fast_path, is_relu
from manifoldnn.geometry.fusion.points import PlacedPoints, Points, evaluate_dense
from manifoldnn.geometry.fusion.sums import DeferredSum
from manifoldnn.geometry.module import GeometryModule
from manifoldnn.kernels.backend import get_backend
from manifoldnn.sparse import GraphLike

if TYPE_CHECKING:
    import geoopt


class Product(Geometry):
    """A product of geometries. A point is the factors' points, concatenated.

    Args:
        factors: The geometries, or one list of them.
        split: Each factor's proportion of the dimensions, as positive integers. Default: equal.
            `split=(2, 6)` gives exactly 2 and 6 of 8 channels, and 4 and 12 of 16.
    """

    requirement = "hold a point of each factor"

    def __init__(
        self, *factors: Geometry | Sequence[Geometry], split: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        flat = [g for f in factors for g in (f if isinstance(f, Sequence) else [f])]
        if not flat or not all(isinstance(factor, Geometry) for factor in flat):
            raise TypeError(f"Product needs geometry objects such as Lorentz(), but got {flat}.")
        self.split = tuple([1] * len(flat) if split is None else split)
        if len(self.split) != len(flat) or not all(type(s) is int and s > 0 for s in self.split):
            raise ValueError(
                f"split must give each of the {len(flat)} factors a positive integer, "
                f"but is {split}."
            )
        self.factors: Any = torch.nn.ModuleList(flat)
        has_own_test = type(self).contains is not Product.contains
        self.unconstrained = not has_own_test and all(factor.unconstrained for factor in flat)
        self._widths: dict[tuple[str, int], list[int]] = {}

    @property
    def takes_centroids(self) -> bool:
        has_own_projection = type(self).project is not Product.project
        return has_own_projection or any(factor.takes_centroids for factor in self.factors)

    def dimensions(self, channels: int) -> list[int]:
        """How many of `channels` dimensions each factor gets."""
        total = sum(self.split)
        ends = [(channels * part + total // 2) // total for part in accumulate(self.split)]
        return [high - low for low, high in pairwise([0, *ends])]

    def pieces(self, x: Tensor, kind: str = "points") -> tuple[Tensor, ...]:
        """Each factor's columns of some "points", "coordinates" or embedded "vectors"."""
        key = kind, int(x.size(-1))
        if key not in self._widths:
            channels = infer_channels(lambda k: sum(self._count_columns(k, kind)), key[1])
            self._widths[key] = self._count_columns(channels, kind)
        return get_backend(x).split_columns(x, self._widths[key])

    def _count_columns(self, channels: int, kind: str) -> list[int]:
        dimensions = self.dimensions(channels)
        if kind == "coordinates":
            return dimensions
        return self._call_factors("columns" if kind == "points" else "embedded_columns", dimensions)

    def _call_factors(self, method: str, *pieces: Iterable[Any], **options: Any) -> list[Any]:
        parts = zip(self.factors, *pieces, strict=True)
        return [getattr(factor, method)(*arguments, **options) for factor, *arguments in parts]

    def _map_factors(self, method: str, x: Tensor, kind: str, *more: Iterable[Any]) -> Tensor:
        return _concatenate_factors(self._call_factors(method, self.pieces(x, kind), *more))

    def _split_bias(self, bias: Tensor | None) -> Sequence[Tensor | None]:
        return [None] * len(self.split) if bias is None else self.pieces(bias, "coordinates")

    def lift(self, v: Tensor) -> Tensor:
        return self._map_factors("lift", v, "coordinates")

    def lower(self, x: Tensor) -> Tensor:
        return self._map_factors("lower", x, "points")

    @fast_path("lower")
    def readout(self, x: Tensor) -> Tensor:
        return self._map_factors("readout", x, "points")

    def embed(self, x: Tensor) -> Tensor:
        points = self.pieces(x)
        vectors = self._call_factors("embed", points)
        is_unchanged = all(v is point for v, point in zip(vectors, points, strict=True))
        return x if is_unchanged else _concatenate_factors(vectors)

    def project(self, s: Tensor) -> Tensor:
        return self._map_factors("project", s, "vectors")

    def exp0(self, v: Tensor) -> Tensor:
        return self._map_factors("exp0", v, "coordinates")

    def log0(self, x: Tensor) -> Tensor:
        return self._map_factors("log0", x, "points")

    @fast_path("lift")
    def place(self, v: Tensor, bias: Tensor | None) -> Tensor:
        return self._map_factors("place", v, "coordinates", self._split_bias(bias))

    @fast_path("lift", "lower", "place")
    def shift(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return (
            x if bias is None else self._map_factors("shift", x, "points", self._split_bias(bias))
        )

    @fast_path("lift", "lower")
    def map(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if is_relu(function):
            return _concatenate_factors(
                self._call_factors("map", [torch.relu] * len(self.split), self.pieces(x))
            )
        return super().map(function, x)

    def linear(self, *sizes: Any, **options: Any) -> torch.nn.Module:
        if any(factor.has_own_linear for factor in self.factors):
            return _FactorLinears(self, *sizes, **options)
        return super().linear(*sizes, **options)

    @property
    def has_own_linear(self) -> bool:
        is_overridden = type(self).linear is not Product.linear
        return is_overridden or any(factor.has_own_linear for factor in self.factors)

    @fast_path("lift", "lower", "embed", "project", "place", "shift", "map")
    def _project_sum(self, total: DeferredSum, bias: Tensor | None, relu: bool) -> Tensor:
        if not total.is_column_separable():
            return super()._project_sum(total, bias, relu)
        points = zip(*map(self._split_points, total.points), strict=True)
        parts = zip(self.factors, self._split_bias(bias), points, strict=True)
        return _concatenate_factors(
            [factor.ending(b, relu).project_sum(total.with_points(x)) for factor, b, x in parts]
        )

    def _split_points(self, x: Points) -> Sequence[Points]:
        if not (isinstance(x, PlacedPoints) and x.geometry is self):
            return self.pieces(evaluate_dense(x))
        parts = self.factors, self.pieces(x.rows, "coordinates"), self._split_bias(x.bias)
        return list(map(PlacedPoints, *parts, strict=True))

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        return _combine_distances(self._call_factors("dist", self.pieces(x), self.pieces(y)))

    @fast_path("dist")
    def pair_dist(self, x: Tensor, y: Tensor, pairs: GraphLike | None = None) -> Tensor:
        return _combine_distances(
            self._call_factors("pair_dist", self.pieces(x), self.pieces(y), pairs=pairs)
        )

    def contains(self, x: Tensor) -> Tensor:
        return torch.stack(self._call_factors("contains", self.pieces(x))).all(0)

    @fast_path("lift")
    def columns(self, channels: int) -> int:
        return sum(self._count_columns(channels, "points"))

    @fast_path("lift", "embed")
    def embedded_columns(self, channels: int) -> int:
        return sum(self._count_columns(channels, "vectors"))

    def matches(self, other: Geometry) -> bool:
        if (
            not isinstance(other, Product)
            or type(other) is not type(self)
            or other.split != self.split
        ):
            return False
        return all(f.matches(g) for f, g in zip(self.factors, other.factors, strict=True))

    @cached_property
    def manifold(self) -> geoopt.Manifold:
        from manifoldnn.geometry.manifolds import ProductManifold  # geoopt is slow to import.

        return ProductManifold(self)

    def extra_repr(self) -> str:
        return ", ".join([*map(repr, self.factors), f"split={self.split}"])


def _concatenate_factors(parts: list[Tensor]) -> Tensor:
    return get_backend(parts[0]).concatenate_columns(parts)


def _combine_distances(distances: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(distances, -1), dim=-1)


class _FactorLinears(GeometryModule):
    """Each factor's own linear map, from all columns of the input."""

    def __init__(
        self,
        geometry: Product,
        in_channels: int,
        out_channels: int,
        *arguments: Any,
        in_geometry: Geometry | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.set_geometries(geometry, in_geometry)
        self.maps = torch.nn.ModuleList(
            factor.linear(in_channels, k, *arguments, in_geometry=self.in_geometry, **options)
            for factor, k in zip(geometry.factors, geometry.dimensions(out_channels), strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        return _concatenate_factors([linear(x) for linear in self.maps])
