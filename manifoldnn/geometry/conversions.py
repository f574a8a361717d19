"""Isometries between the models of hyperbolic space with curvature -c.

Points of the hyperboloid are `[..., k + 1]`. Those of the Poincaré ball and of the Klein model are
`[..., k]`, within radius 1/sqrt(c). Each map is evaluated in float64 and rounded once.
"""

import torch
from torch import Tensor

from manifoldnn.geometry.math import lorentz, poincare
from manifoldnn.geometry.math.common import compute_squared_norms
from manifoldnn.geometry.math.rows import RowMap
from manifoldnn.kernels.backend import assert_all, can_assert_without_sync

type Curvature = float | Tensor

_lift_to_hyperboloid = RowMap.from_formula(lorentz.compute_time, reads_head=False)


def _validate_entries(x: Tensor, is_valid: Tensor, message: str) -> Tensor:
    """Return `x`, or raise. Where that would synchronize the device, invalid entries become NaN."""
    if not can_assert_without_sync(x):
        return x.where(is_valid, torch.nan)
    assert_all(is_valid, message)
    return x


def _validate_curvature(c: Curvature) -> Tensor:
    c = torch.as_tensor(c, dtype=torch.float64)
    return _validate_entries(c, (c > 0) & c.isfinite(), "c must be positive and finite.")


def _compute_boundary_gap(x: Tensor, c: Tensor) -> Tensor:
    """Return 1 - c|x|² in float64, for `x` inside the ball."""
    gap = 1 - c * compute_squared_norms(x.double())
    message = "Poincaré and Klein points must have a norm below 1/sqrt(c)."
    return _validate_entries(gap, ~(gap <= 0), message)


def _round_into_ball(x: Tensor, c: Tensor, dtype: torch.dtype) -> Tensor:
    return poincare.projx(x.to(dtype), c)


def hyperboloid_to_ball(x: Tensor, c: Curvature = 1.0) -> Tensor:
    """Map hyperboloid points `[..., k + 1]` to Poincaré points `[..., k]`."""
    space, c = x[..., 1:].double(), _validate_curvature(c)
    return _round_into_ball(space / (1 + (1 + c * compute_squared_norms(space)).sqrt()), c, x.dtype)


def hyperboloid_to_klein(x: Tensor, c: Curvature = 1.0) -> Tensor:
    """Map hyperboloid points `[..., k + 1]` to Klein points `[..., k]`."""
    space, c = x[..., 1:].double(), _validate_curvature(c)
    return _round_into_ball(space / (1 + c * compute_squared_norms(space)).sqrt(), c, x.dtype)


def ball_to_hyperboloid(x: Tensor, c: Curvature = 1.0) -> Tensor:
    """Map Poincaré points `[..., k]` to hyperboloid points `[..., k + 1]`."""
    c = _validate_curvature(c)
    return _lift_to_hyperboloid((2 * x / _compute_boundary_gap(x, c)).to(x.dtype), c)


def klein_to_hyperboloid(x: Tensor, c: Curvature = 1.0) -> Tensor:
    """Map Klein points `[..., k]` to hyperboloid points `[..., k + 1]`."""
    c = _validate_curvature(c)
    return _lift_to_hyperboloid((x / _compute_boundary_gap(x, c).sqrt()).to(x.dtype), c)


def ball_to_klein(x: Tensor, c: Curvature = 1.0) -> Tensor:
    """Map Poincaré points `[..., k]` to Klein points `[..., k]`."""
    c = _validate_curvature(c)
    return _round_into_ball(2 * x / (2 - _compute_boundary_gap(x, c)), c, x.dtype)


def klein_to_ball(x: Tensor, c: Curvature = 1.0) -> Tensor:
    """Map Klein points `[..., k]` to Poincaré points `[..., k]`."""
    c = _validate_curvature(c)
    return _round_into_ball(x / (1 + _compute_boundary_gap(x, c).sqrt()), c, x.dtype)
