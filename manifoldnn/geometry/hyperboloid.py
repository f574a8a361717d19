"""What `Lorentz` and `Mixed` share: points on the hyperboloid, and the maps onto it."""

from __future__ import annotations  # `inspect.signature` would miss the TYPE_CHECKING names.

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from manifoldnn.geometry.fusion.fast_path import fast_path
from manifoldnn.geometry.fusion.points import PlacedPoints, Points, get_rows
from manifoldnn.geometry.linear import Linear
from manifoldnn.geometry.math import lorentz
from manifoldnn.geometry.radial import RadialGeometry
from manifoldnn.sparse.features import apply_linear

if TYPE_CHECKING:
    import geoopt

_HEAD_DEPENDENCIES = (
    *("split_heads", "dots", "readout", "place"),
    *("lift", "lower", "lift_formula", "lower_formula"),
)


class Hyperboloid(RadialGeometry):
    """Points are (time, space) with time = sqrt(1/c + |space|²); the coordinates are the space."""

    hyperbolic = True
    lift_formula = staticmethod(lorentz.compute_time)
    lower_formula = staticmethod(lambda row: 1)
    embed_formula = staticmethod(lambda row: (row.head, 1))
    exp0_formula = staticmethod(lorentz.exp0)
    log0_formula = staticmethod(lorentz.log0)
    _metric = lorentz.METRIC
    _ignored_attributes = RadialGeometry._ignored_attributes | {"bounded"}

    def __init__(self, c: float = 1.0, learnable: bool = False, bounded: bool = False) -> None:
        super().__init__(c, learnable)
        self.bounded = bounded

    def to_float64(self, x: Tensor) -> Tensor:
        """Return `x` in float64, as exactly as the geometry knows it."""
        return x.double()

    @fast_path("readout", "lower", "lower_formula")
    def dots(self, x: Tensor, vectors: Tensor) -> Tensor:
        # Padding the vectors is far cheaper than slicing the points, forward and backward.
        return apply_linear(x, lorentz.pad_time(vectors)).to(x.dtype)

    def _get_coordinates(self, x: Points) -> Tensor | None:
        """Return the rows of points whose lift is pending, which are their coordinates."""
        is_lifted = isinstance(x, PlacedPoints) and x.geometry is self and x.bias is None
        return get_rows(x) if is_lifted else None

    @fast_path(*_HEAD_DEPENDENCIES)
    def _defer_heads(self, x: Points, heads: int) -> Points:
        if (coordinates := self._get_coordinates(x)) is None:
            return super()._defer_heads(x, heads)
        return PlacedPoints(self, coordinates.unflatten(-1, (heads, -1)), None)

    @fast_path(*_HEAD_DEPENDENCIES)
    def _dot_points(self, x: Points, vectors: Tensor) -> Tensor:
        if (coordinates := self._get_coordinates(x)) is None:
            return super()._dot_points(x, vectors)
        return apply_linear(coordinates, vectors).to(coordinates.dtype)

    def linear(self, *sizes: Any, **options: Any) -> torch.nn.Module:
        return (BoundedLinear if self.bounded else Linear)(*sizes, geometry=self, **options)

    @property
    def has_own_linear(self) -> bool:
        return self.bounded or type(self).linear is not Hyperboloid.linear

    def exp0(self, v: Tensor) -> Tensor:
        return lorentz.validate_range(super().exp0(v))

    def to_hyperboloid(self, x: Tensor) -> Tensor:
        return lorentz.to_unit_hyperboloid(x, self.c, dtype=torch.float64)

    @cached_property
    def manifold(self) -> geoopt.Manifold:
        from manifoldnn.geometry.manifolds import LorentzManifold  # geoopt is slow to import.

        return LorentzManifold(self)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", bounded=True" if self.bounded else "")


class BoundedLinear(Linear):
    """HyboNet's linear map, whose output stays within a learned radius.

    Of u = Wx + b, the first entry sets the time, (s * sigmoid(u0) + 1.1) / sqrt(c), and the rest
    give the direction. The scale s is learned from 10. With no direction, the result is the origin.
    """

    extra_row_count = 1
    geometry: Hyperboloid

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.log_scale = torch.nn.Parameter(torch.tensor(math.log(10)))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        torch.nn.init.constant_(self.log_scale, math.log(10))

    def _place_product(self, u: Tensor) -> Tensor:
        first, direction = (u if self.bias is None else u + self.bias).split(
            [1, u.size(-1) - 1], -1
        )
        time = self.log_scale.exp() * first.sigmoid() + 1.1
        radius = ((time.square() - 1) / self.geometry.c).sqrt()
        length = torch.linalg.vector_norm(direction, dim=-1, keepdim=True)
        return self.geometry.lift(
            direction * (radius / length.masked_fill(length < 1e-15, math.inf))
        )
