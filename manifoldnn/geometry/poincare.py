"""Hyperbolic space in the Poincaré ball, where sums are taken in the tangent space."""

from __future__ import annotations  # `inspect.signature` would miss the TYPE_CHECKING names.

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from manifoldnn.geometry.conversions import ball_to_hyperboloid
from manifoldnn.geometry.math import poincare
from manifoldnn.geometry.radial import RadialGeometry

if TYPE_CHECKING:
    import geoopt


class Poincare(RadialGeometry):
    """The ball of radius 1/sqrt(c). Coordinates are tangent vectors at the origin.

    A bias is added by Möbius addition; without one, a network here is the Euclidean network.
    In float32 the ball ends at coordinates of norm 7.3 / sqrt(c), and longer ones are cut to that.

    Args:
        c: The curvature is -c.
        learnable: Whether to learn c. It then stays within a factor of 1000 of its start.
    """

    hyperbolic = True
    requirement = "have a norm below 1/sqrt(c)"
    supports_half_precision = False
    lift_formula = staticmethod(poincare.exp0)
    lower_formula = staticmethod(poincare.log0)
    bias_formula = staticmethod(poincare.mobius_add)
    clip_formula = staticmethod(poincare.clip_to_ball)
    _metric = poincare.METRIC

    def to_hyperboloid(self, x: Tensor) -> Tensor:
        return ball_to_hyperboloid(x.double(), self.c) * self.c.sqrt()

    def contains(self, x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=-1, dtype=torch.float64) * self.c.sqrt() < 1

    @cached_property
    def manifold(self) -> geoopt.Manifold:
        from manifoldnn.geometry.manifolds import BallManifold  # geoopt is slow to import.

        return BallManifold(self)
