"""A space of constant curvature whose sign can be learned."""

from __future__ import annotations  # `inspect.signature` cannot resolve TYPE_CHECKING imports.

import math
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from manifoldnn.geometry.conversions import ball_to_hyperboloid
from manifoldnn.geometry.curvature import Curvature
from manifoldnn.geometry.math import stereographic
from manifoldnn.geometry.math.common import Metric
from manifoldnn.geometry.radial import RadialGeometry

if TYPE_CHECKING:
    import geoopt


class SignedCurvature(Curvature):
    """A real number. A learned one is its initial value plus `drift`, so it can cross zero."""

    def __init__(self, curvature: float, learnable: bool) -> None:
        if not math.isfinite(curvature):
            raise ValueError(f"curvature must be finite, but is {curvature}.")
        super().__init__(1.0, learnable)
        self.initial = torch.tensor(float(curvature), dtype=torch.float64)

    def forward(self) -> Tensor:
        return self.initial + self.drift.double() if self.learnable else self.initial


class Stereographic(RadialGeometry):
    """Hyperbolic, flat or spherical space in one model, by the sign of its curvature.

    At curvature -c this is `Poincare(c)`. At 0 it is flat, with twice the Euclidean distance, and
    above 0 it is the stereographic projection of a sphere. Coordinates are tangent vectors at the
    origin, sums are taken there, and a bias is added by Möbius addition. On a sphere, `lift` clips
    coordinates to norm 1.5 / sqrt(curvature), just before the antipode; `exp0` does not.

    Args:
        curvature: The sectional curvature, which the property `c` returns with its sign.
        learnable: Whether to learn it. It may then cross zero.
    """

    requirement = "be finite, with curvature * |x|² > -1"
    supports_half_precision = False
    lift_formula = staticmethod(stereographic.saturating_exp0)
    lower_formula = staticmethod(stereographic.log0)
    exp0_formula = staticmethod(stereographic.exp0)
    bias_formula = staticmethod(stereographic.mobius_add)
    clip_formula = staticmethod(stereographic.clip_to_ball)

    def __init__(self, curvature: float = -1.0, learnable: bool = False) -> None:
        super().__init__()
        self.curvature = SignedCurvature(curvature, learnable)
        # A head that requires hyperbolic space would fail once a learned curvature reached zero.
        self.hyperbolic = bool(curvature < 0) and not learnable

    @property
    def _metric(self) -> Metric:  # type: ignore[override]
        return stereographic.create_metric(self.c)

    def to_hyperboloid(self, x: Tensor) -> Tensor | None:
        return ball_to_hyperboloid(x.double() * (-self.c).sqrt()) if self.hyperbolic else None

    def contains(self, x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float64)
        return norm.isfinite() & (self.c * norm.square() > -1)

    @cached_property
    def manifold(self) -> geoopt.Manifold:
        from manifoldnn.geometry.manifolds import StereographicManifold  # geoopt imports slowly.

        return StereographicManifold(self)

    def extra_repr(self) -> str:
        return "curvature" + super().extra_repr().removeprefix("c")
