"""The sphere, where sums are rescaled back onto the surface."""

from __future__ import annotations  # `inspect.signature` would miss the TYPE_CHECKING names.

from functools import cached_property
from typing import TYPE_CHECKING

from torch import Tensor

from manifoldnn.geometry.math import sphere
from manifoldnn.geometry.math.common import get_tolerance
from manifoldnn.geometry.radial import RadialGeometry

if TYPE_CHECKING:
    import geoopt


class Sphere(RadialGeometry):
    """The sphere of radius 1/sqrt(c). Coordinates are tangent vectors at the pole.

    A point of dimension k has k + 1 columns, and the pole lies on the first axis. Coordinates
    longer than pi / sqrt(c) wrap around, so logits are read from the last k columns instead.

    Args:
        c: The curvature is +c.
        learnable: Whether to learn c. It then stays within a factor of 1000 of its start.
    """

    requirement = "have norm 1/sqrt(c)"
    lift_formula = staticmethod(sphere.exp0)
    lower_formula = staticmethod(sphere.log0)
    embed_formula = staticmethod(lambda row: (row.head, 1))
    project_formula = staticmethod(sphere.normalize_sum)
    _metric = sphere.METRIC

    def readout(self, x: Tensor) -> Tensor:
        # Unlike `lower`, this orthogonal projection is continuous at the antipode, over which a
        # loss that rewards long coordinates would drive the points.
        return x[..., 1:]

    def contains(self, x: Tensor) -> Tensor:
        return (x.norm(dim=-1) * self.c.sqrt() - 1).abs() <= get_tolerance(x)

    @cached_property
    def manifold(self) -> geoopt.Manifold:
        from manifoldnn.geometry.manifolds import SphereManifold  # geoopt is slow to import.

        return SphereManifold(self)
