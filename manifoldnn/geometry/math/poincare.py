"""The Poincaré ball. A point stops short of the boundary by more than rounding can move it."""

import torch
from torch import Tensor

from manifoldnn.geometry.math.common import (
    Factors,
    Metric,
    convert_cosh_excess,
    factorize_squared_chord,
    safe_sqrt,
    split_radius,
)
from manifoldnn.geometry.math.rows import RowMap
from manifoldnn.kernels.expression import Scalar
from manifoldnn.kernels.pair_formula import Pair, PairFormula
from manifoldnn.kernels.row_program import Row


def exp0(row: Row) -> Scalar:
    """The exponential map at the origin."""
    squared_radius = row.c * row.squared_norm
    is_near, r = split_radius(squared_radius)
    return torch.where(
        is_near, 1 - squared_radius / 3, torch.tanh(r).clamp_max(1 - 4 * row.eps) / r
    )


def log0(row: Row) -> Scalar:
    """The logarithmic map at the origin."""
    squared_radius = row.c * row.squared_norm
    is_near, r = split_radius(squared_radius)
    return torch.where(
        is_near, 1 + squared_radius / 3, torch.atanh(r.clamp_max(1 - 8 * row.eps)) / r
    )


def clip_to_ball(row: Row) -> Scalar:
    """Rescale a row that lies too close to the boundary, or beyond it."""
    is_near, r = split_radius(row.c * row.squared_norm)
    return torch.where(is_near | (r < 1 - 4 * row.eps), 1.0, (1 - 4 * row.eps) / r)


projx = RowMap.from_formula(clip_to_ball, reads_head=False)


def mobius_add(row: Row) -> tuple[Scalar, Scalar]:
    """The coefficients of x and y in x ⊕ y, where x is the row and y the bias's point."""
    x_gap = (1 - row.c * row.squared_norm).clamp_min(row.eps)
    y_gap = (1 - row.c * row.bias_squared_norm).clamp_min(row.eps)
    squared_sum = (row.c * (row.squared_norm + 2 * row.bias_dot + row.bias_squared_norm)).clamp_min(
        0.0
    )
    scale = 1 / (x_gap * y_gap + squared_sum)
    return (x_gap + squared_sum) * scale, x_gap * scale


def _compute_distance(pair: Pair) -> Scalar:
    xx, step_dot, squared_chord, c = pair
    x_gap = 1 - c * xx
    y_gap = x_gap - c * (2 * step_dot + squared_chord)
    # Rounding may move a point onto the boundary. Any further out, it has no distance.
    y_gap = torch.where(y_gap < -1e-14, torch.nan, y_gap.clamp_min(2.0**-53))
    return 2 * torch.asinh(safe_sqrt(c * squared_chord / (x_gap * y_gap))) * torch.rsqrt(c)


def _factorize_cosh(x: Tensor, c: Tensor) -> Factors:
    left, right, vectors = factorize_squared_chord(x)
    gap = 1 - c * left[..., :1]
    return Factors(left * (2 * c / gap), right / gap, vectors)


METRIC = Metric(PairFormula(_compute_distance, torch.inf), _factorize_cosh, convert_cosh_excess)
