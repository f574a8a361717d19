"""Projection of hyperbolic space of any dimension onto the Poincaré disk."""

import torch
from torch import Tensor

from manifoldnn.geometry import Geometry, Lorentz
from manifoldnn.geometry.conversions import hyperboloid_to_ball

_STEP_COUNT = 300
_MIN_PAIR_COUNT = 200_000
_PAIRS_PER_STEP = 10_000


def to_disk(points: Tensor, center: int | None = None) -> Tensor:
    """Maps points to the Poincaré disk, preserving their hyperbolic distances as well as possible.

    An isometry first moves their centroid to the origin. Above two dimensions, the points start at
    their true radius in their principal plane, and then move to reduce the squared error of
    sampled pairwise distances.

    Args:
        points: `[N, k + 1]` points of the unit hyperboloid, time first.
        center: The index of the point to move to the origin, instead of the centroid.

    Returns:
        `[N, 2]` float64 points of the unit disk.
    """
    geometry = Lorentz().double()
    points = points.detach().cpu().double()
    tangents = _compute_centered_tangents(points, geometry, center)
    planar = project_on_principal_plane(tangents)
    if tangents.size(1) > 2:
        planar = torch.nn.functional.normalize(planar) * tangents.norm(dim=1, keepdim=True)
        fitted = geometry.exp0(_minimize_stress(planar, points, geometry))
        planar = _compute_centered_tangents(fitted, geometry, center)
    return hyperboloid_to_ball(geometry.exp0(planar))


@torch.no_grad()
def compute_distance_error(
    geometry: Geometry, points: Tensor, plane: Geometry, projected: Tensor
) -> float:
    """Returns the relative root-mean-square error of sampled distances after a projection."""
    pairs = torch.randint(len(points), (2, 20_000), generator=torch.Generator().manual_seed(1))
    expected = geometry.pair_dist(points, points, pairs.to(points.device)).cpu().double()
    error = (plane.pair_dist(projected, projected, pairs) - expected).norm()
    return float(error / expected.norm()) if expected.any() else 0.0


def project_on_principal_plane(vectors: Tensor) -> Tensor:
    """Projects `[N, k]` onto the plane through zero that preserves the most length, `[N, 2]`."""
    if vectors.size(1) <= 2:
        return torch.nn.functional.pad(vectors, (0, 2 - vectors.size(1)))
    return vectors @ torch.linalg.eigh(vectors.T @ vectors).eigenvectors[:, [-1, -2]]


def sample_geodesics(start: Tensor, end: Tensor, step_count: int = 16) -> Tensor:
    """Returns `[E, step_count + 1, 2]` points on the geodesics between `[E, 2]` disk points."""
    a, b = (torch.view_as_complex(point.contiguous())[:, None] for point in (start, end))
    # The Möbius map that takes a to 0 makes the geodesic a radius. Equal Euclidean steps along it
    # would concentrate at a, so the steps have equal hyperbolic length.
    translated = (b - a) / (1 - a.conj() * b)
    length = translated.abs().clamp(max=1 - 1e-15).atanh()
    fractions = torch.linspace(0, 1, step_count + 1, dtype=start.dtype)
    radius = (fractions * length).tanh() * translated.sgn()
    return torch.view_as_real((radius + a) / (1 + a.conj() * radius))


def _compute_centered_tangents(points: Tensor, geometry: Lorentz, center: int | None) -> Tensor:
    """Returns `log0` of the points after the isometry that moves the center to the origin."""
    base = geometry.project(points.mean(0)[None]) if center is None else points[center][None]
    origin = geometry.lift(torch.zeros_like(base[:, 1:]))
    return geometry.transp(base, origin, geometry.logmap(base, points))[:, 1:]


@torch.enable_grad()
def _minimize_stress(planar: Tensor, points: Tensor, geometry: Lorentz) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    pair_count = min(len(points) ** 2 * 4, max(_MIN_PAIR_COUNT, 20 * len(points)))
    pairs = torch.randint(len(points), (2, pair_count), generator=generator)
    expected = geometry.pair_dist(points, points, pairs)
    planar = planar.clone().requires_grad_()
    optimizer = torch.optim.Adam([planar], lr=0.03 * min(float(expected.mean()), 3.0))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEP_COUNT)
    for _ in range(_STEP_COUNT):
        batch = torch.randint(pair_count, (min(pair_count, _PAIRS_PER_STEP),), generator=generator)
        fitted = geometry.exp0(planar)
        optimizer.zero_grad()
        errors = geometry.pair_dist(fitted, fitted, pairs[:, batch]) - expected[batch]
        errors.square().mean().backward()
        optimizer.step()
        scheduler.step()
    return planar.detach()
