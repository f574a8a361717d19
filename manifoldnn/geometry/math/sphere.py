"""The sphere of radius 1/sqrt(c), whose pole lies on the first axis."""

import math

import torch
from torch import Tensor

from manifoldnn.geometry.math.common import (
    SERIES_LIMIT,
    Factors,
    Metric,
    compute_dots,
    compute_squared_norms,
    safe_sqrt,
    split_radius,
)
from manifoldnn.geometry.math.rows import RowMap, create_row
from manifoldnn.kernels.expression import Scalar
from manifoldnn.kernels.pair_formula import Pair, PairFormula
from manifoldnn.kernels.row_program import Row


def exp0(row: Row) -> tuple[Scalar, Scalar]:
    """The exponential map at the pole."""
    squared_radius = row.c * row.squared_norm
    is_near, r = split_radius(squared_radius)
    head = torch.where(is_near, 1 - squared_radius / 2, torch.cos(r)) * torch.rsqrt(row.c)
    return head, torch.where(is_near, 1 - squared_radius / 6, torch.sin(r) / r)


def log0(row: Row) -> Scalar:
    """The logarithmic map at the pole."""
    head, n = row.head, row.squared_norm
    is_north = head > 0
    is_near = is_north & (n < SERIES_LIMIT * head * head)
    # At the antipode the direction is lost, and any finite scale will do.
    r = torch.sqrt(torch.where(is_near | (n <= row.eps**4), 1.0, n))
    angle = 2 * torch.atan(
        r / (torch.sqrt(head * head + r * r) + torch.where(is_north, head, -head))
    )
    reciprocal = 1 / torch.where(is_near, head, 1.0)
    series = reciprocal * (1 - n * reciprocal * reciprocal / 3)
    return torch.where(
        is_near, series, torch.where(is_north, angle, math.pi - angle) / r
    ) * torch.rsqrt(row.c)


def normalize_sum(row: Row) -> tuple[Scalar, Scalar]:
    """Rescale a row onto the sphere. Zero gives the pole."""
    squared_norm = row.head * row.head + row.squared_norm
    is_empty = squared_norm <= row.eps**9
    scale = torch.where(
        is_empty, 0.0, torch.rsqrt(row.c * torch.where(is_empty, 1.0, squared_norm))
    )
    return torch.where(is_empty, torch.rsqrt(row.c), row.head * scale), scale


projx = RowMap.from_formula(normalize_sum, reads_head=True)


def _normalize_rows(x: Tensor) -> Tensor:
    x = x.double()
    return x * compute_squared_norms(x).rsqrt()


def _compute_distance(pair: Pair) -> Scalar:
    along = (pair.squared_norm + pair.step_dot) * torch.rsqrt(pair.squared_norm)
    return torch.atan2(safe_sqrt(pair.squared_residual), along) * torch.rsqrt(pair.c)


def _factorize_versine(x: Tensor, c: Tensor) -> Factors:
    x = x.double()
    scale = compute_squared_norms(x).rsqrt()
    one, zero = torch.ones_like(scale), torch.zeros_like(scale)
    return Factors(torch.cat([one, zero, scale], -1), torch.cat([one, zero, -scale], -1), x)


def _convert_versine(excess: Tensor, c: Tensor, dtype: torch.dtype) -> Tensor:
    return (1 - excess).clamp(2.0**-52 - 1, 1 - 2.0**-52).acos() * c.rsqrt()


METRIC = Metric(
    PairFormula(_compute_distance, 1e-300), _factorize_versine, _convert_versine, max_excess=2
)


def expmap(x: Tensor, u: Tensor, c: Tensor) -> Tensor:
    """The exponential map at `x`."""
    head, scale = exp0(create_row(compute_squared_norms(u.double()), c))
    return projx(head * _normalize_rows(x) + scale * u, c).to(x.dtype)


def logmap(x: Tensor, y: Tensor, c: Tensor) -> Tensor:
    """The logarithmic map at `x`. At the antipode, which has none, it is zero."""
    pole, end = _normalize_rows(x), y.double()
    head = compute_dots(pole, end)
    residual = end - head * pole
    scale = log0(create_row(compute_squared_norms(residual), c, head, torch.finfo(x.dtype).eps))
    return (scale * residual).to(x.dtype)


def transp(x: Tensor, y: Tensor, u: Tensor) -> Tensor:
    """Parallel transport of `u` along the shorter arc from `x` to `y`."""
    bisector = _normalize_rows(x) + _normalize_rows(y)
    factor = (
        2 * compute_dots(bisector, u.double()) / compute_squared_norms(bisector).clamp_min(1e-30)
    )
    return (u - factor * bisector).to(u.dtype)
