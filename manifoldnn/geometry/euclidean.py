"""Flat space, in which every template is PyG's layer."""

from __future__ import annotations  # `inspect.signature` would miss the TYPE_CHECKING names.

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from manifoldnn.geometry.base import Geometry
from manifoldnn.geometry.fusion.fast_path import fast_path, is_overridden
from manifoldnn.geometry.math.common import Metric, factorize_squared_chord, round_excess, safe_sqrt
from manifoldnn.geometry.math.pairwise import compute_metric_distances
from manifoldnn.kernels.pair_formula import PairFormula
from manifoldnn.sparse import GraphLike

if TYPE_CHECKING:
    import geoopt

_METRIC = Metric(
    PairFormula(lambda pair: safe_sqrt(pair.squared_residual), torch.inf),
    factorize_squared_chord,
    lambda excess, c, dtype: round_excess(excess, dtype).sqrt(),
)
_UNIT = torch.ones((), dtype=torch.float64, device="cpu")


class Euclidean(Geometry):
    """Flat space. A point is its own coordinates, so plain features are Euclidean points."""

    plain = unconstrained = True
    requirement = "be finite"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "plain" not in vars(cls) and is_overridden(cls, Euclidean, "lift", "lower", "embed"):
            cls.plain = False
        if "unconstrained" not in vars(cls) and is_overridden(cls, Euclidean, "contains"):
            cls.unconstrained = False

    def lift(self, v: Tensor) -> Tensor:
        return v

    def lower(self, x: Tensor) -> Tensor:
        return x

    @fast_path("dist", "lower")
    def pair_dist(self, x: Tensor, y: Tensor, pairs: GraphLike | None = None) -> Tensor:
        return compute_metric_distances(_METRIC, _UNIT, self.dist, x, y, pairs)

    def contains(self, x: Tensor) -> Tensor:
        return torch.isfinite(x).all(-1)

    @fast_path("lift")
    def columns(self, channels: int) -> int:
        return channels

    @fast_path("lift", "lower", "embed")
    def embedded_columns(self, channels: int) -> int:
        return channels

    @cached_property
    def manifold(self) -> geoopt.Manifold:
        import geoopt

        return geoopt.Euclidean(ndim=1)
