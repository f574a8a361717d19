"""The hyperboloid: row formulas, and distance, exp, log and transport free of cancellation.

The space part of a point or tangent vector is the data, and time is derived from it. Everything
is evaluated in float64 and rounded once.
"""

import math

import torch
from torch import Tensor

from manifoldnn.geometry.math.common import (
    Factors,
    Metric,
    compute_dots,
    compute_squared_norms,
    convert_cosh_excess,
    get_tolerance,
    safe_sqrt,
    split_radius,
)
from manifoldnn.geometry.math.rows import RowMap, create_row
from manifoldnn.kernels.backend import assert_all, can_assert_without_sync
from manifoldnn.kernels.expression import Scalar
from manifoldnn.kernels.pair_formula import Pair, PairFormula
from manifoldnn.kernels.reference import decompose_pair
from manifoldnn.kernels.row_program import Row

REQUIREMENT = "have time = sqrt(1/c + |space|²)"
_FLOAT64_EPS = 2.0**-52


def compute_time(row: Row) -> tuple[Scalar, Scalar]:
    """Keep the space part, and set the time that puts it on the hyperboloid."""
    return torch.sqrt(1 / row.c + row.squared_norm), 1


def normalize_sum(row: Row) -> tuple[Scalar, Scalar]:
    """The centroid s / sqrt(-c<s,s>). It is NaN outside the future cone."""
    squared_time, n, c = row.head * row.head, row.squared_norm, row.c
    is_empty, interval = squared_time + n <= row.eps**9, squared_time - n
    is_outside = (row.head < 0) | (interval < -1e-3 * squared_time)
    noise = _FLOAT64_EPS * squared_time
    interval = torch.where(
        is_empty | is_outside, 1.0, torch.where(interval > noise, interval, noise)
    )
    scale = torch.where(is_empty, 0.0, torch.where(is_outside, math.nan, torch.rsqrt(c * interval)))
    return torch.sqrt(1 / c + scale * scale * n), scale


def exp0(row: Row) -> tuple[Scalar, Scalar]:
    """The exponential map at the origin."""
    squared_radius = row.c * row.squared_norm
    is_near, r = split_radius(squared_radius)
    time = torch.where(is_near, 1 + squared_radius / 2, torch.cosh(r)) * torch.rsqrt(row.c)
    return time, torch.where(is_near, 1 + squared_radius / 6, torch.sinh(r) / r)


def log0(row: Row) -> Scalar:
    """The logarithmic map at the origin."""
    squared_radius = row.c * row.squared_norm
    is_near, r = split_radius(squared_radius)
    return torch.where(is_near, 1 - squared_radius / 6, torch.asinh(r) / r)


def _scale_to_unit_curvature(row: Row) -> tuple[Scalar, Scalar]:
    return torch.sqrt(1 + row.c * row.squared_norm), torch.sqrt(row.c)


recompute_time = RowMap.from_formula(compute_time, reads_head=True)
to_unit_hyperboloid = RowMap.from_formula(_scale_to_unit_curvature, reads_head=True)


def contains(x: Tensor, c: Tensor) -> Tensor:
    """Return whether each row lies on the hyperboloid, up to rounding."""
    time = recompute_time(x, c)[..., 0]
    return ((x[..., 0] - time).abs() <= get_tolerance(x) * time) & (time < math.inf)


def _boost_pair(pair: Pair) -> tuple[Scalar, Scalar]:
    """Return `along` and |y|² once x is boosted to the origin: y = residual + along * x."""
    xx, step_dot, ee, c = pair
    # Near the origin x has no direction, and the plain boost does not cancel.
    is_near = c * xx < 1
    a = torch.sqrt(torch.where(is_near, 1.0, xx))
    p = torch.where(is_near, 0.0, step_dot / a)
    b = a + p
    tx, ty = (
        torch.sqrt(1 + c * xx),
        torch.sqrt(1 + c * (ee + torch.where(is_near, xx + 2 * step_dot, b * b))),
    )
    plain = c * (step_dot / (1 + tx) - (2 * step_dot + ee) / (tx + ty))
    z = torch.where(b > 0, (p * (a + b) - c * xx * ee) / (tx * abs(b) + a * ty), tx * b - a * ty)
    return torch.where(is_near, plain, z / a), ee + torch.where(
        is_near, plain * (2 * step_dot + plain * xx), z * z
    )


def _compute_distance(pair: Pair) -> Scalar:
    return torch.asinh(safe_sqrt(pair.c * _boost_pair(pair)[1])) * torch.rsqrt(pair.c)


def _factorize_cosh(x: Tensor, c: Tensor) -> Factors:
    (space,) = _get_space_parts(x)
    time = _compute_cosh(space, c)
    one = torch.ones_like(time)
    return Factors(torch.cat([time, one, one], -1), torch.cat([time, -one, -c * one], -1), space)


METRIC = Metric(
    PairFormula(_compute_distance, 1.0, head_count=1), _factorize_cosh, convert_cosh_excess
)


def _get_space_parts(*vectors: Tensor) -> list[Tensor]:
    return [v[..., 1:].double() for v in vectors]


def _compute_cosh(space: Tensor, c: Tensor) -> Tensor:
    """Return the cosh of a point's radius, which is its time on the unit hyperboloid."""
    return (1 + c * compute_squared_norms(space)).sqrt()


def _boost_to_origin(x: Tensor, y: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the residual, `along` and the squared norm of `_boost_pair`."""
    pair, residual = decompose_pair(x, y, c, 1.0)
    return residual, *_boost_pair(pair)


def _transport_to_origin(x: Tensor, u: Tensor, c: Tensor) -> Tensor:
    """Return a tangent vector at `x` at the origin, where the metric is the Euclidean one."""
    t = _compute_cosh(x, c)
    return torch.addcmul(u, c * compute_dots(x, u) / (t * (1 + t)), x, value=-1)


def _build_tangent(x: Tensor, u: Tensor, c: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the tangent vector at `x` whose space part is `u`."""
    return torch.cat([c.sqrt() * compute_dots(x, u) / _compute_cosh(x, c), u], -1).to(dtype)


def validate_range(x: Tensor) -> Tensor:
    """Return the result of an exponential map, unless its time has overflowed."""
    # Elsewhere the check would synchronize the device, and the result holds inf.
    if can_assert_without_sync(x):
        assert_all(
            ~x[..., 0].isinf(),
            f"The exponential map ends past radius {math.log(torch.finfo(x.dtype).max):.0f} "
            f"(times 1/sqrt(c)), the most that {x.dtype} can hold. Scale the tangent vectors or "
            "the features down.",
        )
    return x


def expmap(x: Tensor, u: Tensor, c: Tensor) -> Tensor:
    """The exponential map at `x`."""
    dtype, (x, u) = torch.result_type(x, u), _get_space_parts(x, u)
    time, scale = exp0(create_row(compute_squared_norms(_transport_to_origin(x, u, c)), c))
    validate_range(time.to(dtype))
    end = recompute_time(pad_time(torch.addcmul(c.sqrt() * time * x, scale, u)), c)
    return validate_range(end.to(dtype))


def logmap(x: Tensor, y: Tensor, c: Tensor) -> Tensor:
    """The logarithmic map at `x`."""
    dtype, (x, y) = torch.result_type(x, y), _get_space_parts(x, y)
    residual, along, squared_norm = _boost_to_origin(x, y, c)
    t = _compute_cosh(x, c)
    # Transport from the origin to x stretches a vector's component along x by t.
    along = along * t + c * compute_dots(x, residual) / (1 + t)
    return _build_tangent(
        x, log0(create_row(squared_norm, c)) * torch.addcmul(residual, along, x), c, dtype
    )


def transp(x: Tensor, y: Tensor, u: Tensor, c: Tensor) -> Tensor:
    """Parallel transport of `u` along the geodesic from `x` to `y`."""
    dtype, (x, y, u) = u.dtype, _get_space_parts(x, y, u)
    residual, along, _ = _boost_to_origin(x, y, c)
    boosted = torch.addcmul(residual, along, x)
    factor = (
        c * compute_dots(boosted, _transport_to_origin(x, u, c)) / (1 + _compute_cosh(boosted, c))
    )
    return _build_tangent(y, torch.addcmul(u, factor, x + y), c, dtype)


def inner(x: Tensor, u: Tensor, v: Tensor, c: Tensor) -> Tensor:
    """The inner product of two tangent vectors at `x`, `[..., 1]`."""
    dtype, (x, u, v) = u.dtype, _get_space_parts(x, u, v)
    return compute_dots(_transport_to_origin(x, u, c), _transport_to_origin(x, v, c)).to(dtype)


def egrad2rgrad(x: Tensor, gradient: Tensor, c: Tensor) -> Tensor:
    """The Riemannian gradient at `x`, from the gradient with respect to its columns."""
    point, grad_space = _get_space_parts(x, gradient)
    grad_space = grad_space + gradient[..., :1] * c.sqrt() / _compute_cosh(point, c) * point
    return _build_tangent(
        point, grad_space + c * compute_dots(point, grad_space) * point, c, gradient.dtype
    )


def compute_normal_part(x: Tensor, u: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Return <x, u>, which is zero for a tangent vector, and the size of the terms that cancel."""
    point, space = _get_space_parts(x, u)
    time = _compute_cosh(point, c) / c.sqrt()
    return compute_dots(point, space) - time * u[..., :1], time * safe_sqrt(
        compute_squared_norms(u.double())
    )


def proju(x: Tensor, u: Tensor, c: Tensor) -> Tensor:
    """The orthogonal projection of `u` onto the tangent space at `x`."""
    (normal, size), (point, space) = compute_normal_part(x, u, c), _get_space_parts(x, u)
    # At a large radius, removing a rounding error would move the vector by much more than that.
    is_noise = normal.abs() <= 2 * torch.finfo(u.dtype).eps * size
    normal = normal - (normal * is_noise).detach()
    return _build_tangent(point, space + c * normal * point, c, u.dtype)


def pad_time(v: Tensor) -> Tensor:
    """Return space parts with a zero time column."""
    return torch.nn.functional.pad(v, (1, 0))
