"""Polar coordinates about the origin of any geometry, calibrated with `exp0` and `dist` alone."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from manifoldnn.geometry import Geometry

# At this radius, in units of curvature, float32 still resolves a direction to a tenth of its cone.
MAX_RADIUS = 24.0
_NORM_RANGE = (1e-4, 1e15)
_NORM_RATIO = 1.25
_MAX_FLAT_RADIUS = 1e4
# The cone angle at radius 2 in hyperbolic space of curvature -1. Flat space never gets below pi/3.
_UNIT_CONE_ANGLE = math.acos(math.tanh(1))


class PolarChart:
    """Maps a radius and a direction to a point, and measures the cone angle at each radius.

    The cone angle at radius r is the angle between two directions whose points at radius r are
    also r apart. It is pi/3 in flat space, and about 2 exp(-r/2) in hyperbolic space.

    Attributes:
        unit: The length in which radii are given: 1/sqrt(c) in hyperbolic space, and at most 1
            in other spaces, where it is small enough for `MAX_RADIUS` to be valid.
        max_radius: The largest radius, in units, that the geometry represents accurately.
    """

    @torch.no_grad()
    def __init__(self, geometry: Geometry, dim: int, device: torch.device) -> None:
        self.geometry = geometry
        axes = torch.linalg.qr(torch.randn(8, dim, 2, dtype=torch.float64)).Q.to(device)
        angles = torch.logspace(-7, math.log10(math.pi), 96, dtype=torch.float64, device=device)
        directions = (axes @ torch.stack([angles.cos(), angles.sin()])).mT
        origin = geometry.exp0(directions.new_zeros(1, dim))

        samples = [(0.0, 0.0, math.pi / 3)]
        norm, unit = _NORM_RANGE[0], None
        while norm < _NORM_RANGE[1] and samples[-1][0] < (unit or _MAX_FLAT_RADIUS) * MAX_RADIUS:
            points = geometry.exp0(norm * directions.flatten(0, 1)).unflatten(0, (len(axes), -1))
            radius = float(geometry.dist(origin, points[:, 0]).mean())
            separations = geometry.dist(points[:, :1], points).mean(0)
            # Stop at a sphere's antipode, at a ball's boundary, or where `dist(x, x)` is inexact.
            is_growing = radius > samples[-1][0] * 1.001 or radius == samples[-1][0] == 0
            if not (is_growing and separations.isfinite().all() and separations[0] < 0.1):
                break
            cone_angle = float(angles[(separations < radius).sum().clamp(max=len(angles) - 1)])
            if radius > 0:
                samples.append((radius, norm, cone_angle))
            if unit is None and radius > 0 and cone_angle < _UNIT_CONE_ANGLE:
                unit = radius / (1 + _NORM_RATIO)  # Radius 2 lies within the last step.
            norm *= _NORM_RATIO
        if len(samples) < 3:
            raise ValueError(
                f"{geometry} cannot be trained: dist(exp0(0), exp0(v)) must be finite and "
                "increase with the norm of v."
            )
        radii, self._norms, self._cone_angles = angles.new_tensor(samples).T.contiguous()
        self.unit = unit or min(1.0, float(radii[-1]) / MAX_RADIUS)
        self._radii = radii / self.unit
        self.max_radius = min(MAX_RADIUS, float(self._radii[-1]))

    def compute_points(self, radii: Tensor, directions: Tensor) -> Tensor:
        """Map `[N]` radii and `[N, dim]` directions of any length to points."""
        return self.geometry.exp0(
            normalize(directions) * self._interpolate_table(self._norms, radii)[:, None]
        )

    def compute_cone_angles(self, radii: Tensor) -> Tensor:
        """Return the cone angle at each of `[N]` radii."""
        return self._interpolate_table(self._cone_angles.log(), radii).exp()

    def _interpolate_table(self, values: Tensor, radii: Tensor) -> Tensor:
        slopes = values.diff() / self._radii.diff()
        indices = torch.searchsorted(self._radii[1:-1], radii.detach())
        return values[indices] + slopes[indices] * (radii - self._radii[indices])
