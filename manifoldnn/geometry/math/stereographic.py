"""The stereographic model, for a curvature `c` of either sign.

The metric is the Euclidean one scaled by 2 / (1 + c|x|²). Each formula is a function of z = c times
a squared norm, with a power series around z = 0, so values and gradients are smooth in `c`.
"""

import torch
from torch import Tensor

from manifoldnn.geometry.math.common import (
    Factors,
    Metric,
    compute_dots,
    compute_squared_norms,
    convert_cosh_excess,
    factorize_squared_chord,
    round_excess,
    safe_sqrt,
)
from manifoldnn.geometry.math.rows import RowMap, create_row
from manifoldnn.kernels.expression import Scalar
from manifoldnn.kernels.pair_formula import Pair, PairFormula
from manifoldnn.kernels.row_program import Row

# Below this |z| the series are exact to rounding. Above it, the closed forms' derivatives with
# respect to c lose at most three digits.
_SERIES_LIMIT = 1e-3
_TAN_SERIES = (1, 1 / 3, 2 / 15, 17 / 315, 62 / 2835, 1382 / 155925)
_ATAN_SERIES = (1, -1 / 3, 1 / 5, -1 / 7, 1 / 9, -1 / 11)
_ASIN_SERIES = (1, 1 / 6, 3 / 40, 5 / 112, 35 / 1152, 63 / 2816)

# From this value of |c| |x|² on, a `Pair` separates the component of y - x along x.
_DIRECTION_THRESHOLD = 1e-4
_EPS = 2.0**-53
# Closer to the antipode at pi / 2, a small bias would turn a point's direction arbitrarily.
_MAX_ANGLE = 1.5


def _evaluate_series(coefficients: tuple[float, ...], z: Scalar) -> Scalar:
    z, total = torch.where(torch.abs(z) < _SERIES_LIMIT, z, 0.0), coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * z + coefficient
    return total


def _split_regions(z: Scalar) -> tuple[Scalar, Scalar]:
    """Return whether the series applies, and sqrt(|z|) wherever it does not."""
    is_series = torch.abs(z) < _SERIES_LIMIT
    return is_series, torch.sqrt(torch.where(is_series, 1.0, torch.abs(z)))


def exp0(row: Row, max_angle: float | None = None) -> Scalar:
    """The exponential map at the origin: the scale tan(√z) / √z, or tanh(√-z) / √-z."""
    z = row.c * row.squared_norm
    is_series, r = _split_regions(z)
    spherical = torch.tan(r if max_angle is None else r.clamp_max(max_angle))
    closed_form = torch.where(z > 0, spherical, torch.tanh(r).clamp_max(1 - 4 * row.eps)) / r
    return torch.where(is_series, _evaluate_series(_TAN_SERIES, z), closed_form)


def saturating_exp0(row: Row) -> Scalar:
    """`exp0`, stopping before the antipode, past which coordinates would change sign."""
    return exp0(row, _MAX_ANGLE)


def log0(row: Row) -> Scalar:
    """The logarithmic map at the origin: the scale atan(√z) / √z, or atanh(√-z) / √-z."""
    z = row.c * row.squared_norm
    is_series, r = _split_regions(z)
    closed_form = torch.where(z > 0, torch.atan(r), torch.atanh(r.clamp_max(1 - 8 * row.eps))) / r
    return torch.where(is_series, _evaluate_series(_ATAN_SERIES, z), closed_form)


def clip_to_ball(row: Row) -> Scalar:
    """Rescale a row that is too close to the boundary, which exists only for c < 0."""
    squared_radius, limit = -row.c * row.squared_norm, 1 - 4 * row.eps
    is_outside = squared_radius > limit * limit
    return torch.where(is_outside, limit * torch.rsqrt(squared_radius.clamp_min(0.5)), 1.0)


projx = RowMap.from_formula(clip_to_ball, reads_head=False)


def mobius_add(row: Row) -> tuple[Scalar, Scalar]:
    """The coefficients of x and y in x ⊕ y, where x is the row and y the bias's point."""
    c, xx, xy, yy = row.c, row.squared_norm, row.bias_dot, row.bias_squared_norm
    x_factor, y_factor = (1 + c * xx).clamp_min(row.eps), (1 + c * yy).clamp_min(row.eps)
    # The two forms of the denominator are equal. Each is free of cancellation for its sign of c.
    hyperbolic = x_factor * y_factor - c * (xx + 2 * xy + yy)
    spherical = 1 - 2 * c * xy + c * c * xx * yy
    scale = 1 / torch.where(c > 0, spherical, hyperbolic).clamp_min(_EPS * x_factor * y_factor)
    return (1 - c * (2 * xy + yy)) * scale, x_factor * scale


def _compute_arc_ratio(z: Scalar, squared_cosine: Scalar) -> Scalar:
    """Return asin(√z) / √z, or asinh(√-z) / √-z, given an accurate value of 1 - z."""
    is_series, r = _split_regions(z)
    closed_form = torch.where(z > 0, torch.atan2(r, safe_sqrt(squared_cosine)), torch.asinh(r)) / r
    return torch.where(is_series, _evaluate_series(_ASIN_SERIES, z), closed_form)


def _compute_distance(pair: Pair) -> Scalar:
    xx, step_dot, squared_residual, c = pair
    is_near = torch.abs(c) * xx < _DIRECTION_THRESHOLD
    squared_along = torch.where(is_near, 0.0, step_dot * step_dot / torch.where(is_near, 1.0, xx))
    squared_chord = squared_residual + squared_along
    x_factor = 1 + c * xx
    factors = x_factor * (x_factor + c * (2 * step_dot + squared_chord)).clamp_min(_EPS)
    # 1 - z as a sum of squares, which stays exact at antipodes.
    squared_area = xx * squared_residual - torch.where(is_near, step_dot * step_dot, 0.0)
    squared_cosine = ((x_factor + c * step_dot) ** 2 + c * c * squared_area) / factors
    excess = squared_chord / factors
    return 2 * safe_sqrt(excess) * _compute_arc_ratio(c * excess, squared_cosine)


def _factorize_excess(x: Tensor, c: Tensor) -> Factors:
    """Return the factors of |x - y|² / ((1 + c|x|²)(1 + c|y|²)) = sin²(√c d / 2) / c."""
    left, right, vectors = factorize_squared_chord(x)
    factor = 1 + c * left[..., :1]
    return Factors(left / factor, right / factor, vectors)


def _convert_excess(excess: Tensor, c: Tensor, dtype: torch.dtype) -> Tensor:
    # The caller synchronizes anyway, so only one of the three forms is evaluated.
    excess = round_excess(excess, torch.float64)
    if c.abs() * excess.detach().max() < _SERIES_LIMIT:
        return 2 * excess.sqrt() * _evaluate_series(_ASIN_SERIES, c * excess)
    if c < 0:
        return convert_cosh_excess(-2 * c * excess, -c, torch.float64 if c.requires_grad else dtype)
    return (excess.sqrt() * c.sqrt()).clamp_max(1 - _EPS).asin() * (2 * c.rsqrt())


_PAIR_FORMULA = PairFormula(_compute_distance, _DIRECTION_THRESHOLD)


def create_metric(c: Tensor) -> Metric:
    """Return the metric. For c > 0 the excess is largest, 1 / c, between antipodes."""
    max_excess = c.detach().clamp_min(1e-300).reciprocal()
    return Metric(_PAIR_FORMULA, _factorize_excess, _convert_excess, max_excess)  # type: ignore[arg-type]


def compute_conformal_factor(x: Tensor, c: Tensor) -> Tensor:
    """Return 2 / (1 + c|x|²) in float64, `[..., 1]`."""
    return 2 / (1 + c * compute_squared_norms(x.double()))


def _describe_step(x: Tensor, y: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return -x ⊕ y as a numerator and a denominator, the z of the distance, and 1 + c|y|²."""
    x_factor, y_factor = (1 + c * compute_squared_norms(point) for point in (x, y))
    scaled_chord, factors = c * compute_squared_norms(y - x), x_factor * y_factor
    denominator = torch.maximum(factors - scaled_chord, _EPS * factors)
    return x_factor * (y - x) + scaled_chord * x, denominator, scaled_chord / factors, y_factor


def add_points(x: Tensor, y: Tensor, c: Tensor) -> Tensor:
    """The Möbius sum x ⊕ y."""
    numerator, denominator, _, _ = _describe_step(-x.double(), y.double(), c)
    return projx((numerator / denominator).to(x.dtype), c)


def expmap(x: Tensor, u: Tensor, c: Tensor) -> Tensor:
    """The exponential map at `x`."""
    v = compute_conformal_factor(x, c) / 2 * u
    return add_points(x, exp0(create_row(compute_squared_norms(v), c, eps=2 * _EPS)) * v, c)


def logmap(x: Tensor, y: Tensor, c: Tensor) -> Tensor:
    """The logarithmic map at `x`."""
    numerator, _, z, y_factor = _describe_step(x.double(), y.double(), c)
    squared_cosine = (1 - z).clamp_min(_EPS)
    scale = _compute_arc_ratio(z, squared_cosine) * squared_cosine.rsqrt() / y_factor
    return (scale * numerator).to(torch.result_type(x, y))


def transp(x: Tensor, y: Tensor, u: Tensor, c: Tensor) -> Tensor:
    """Parallel transport of `u` from `x` to `y`: a rotation in their plane, and a rescaling."""
    dtype, x, y, u = u.dtype, x.double(), y.double(), u.double()

    def apply_generator(w: Tensor) -> Tensor:
        return c * (compute_dots(x, w) * (y - x) - compute_dots(y - x, w) * x)

    _, denominator, _, y_factor = _describe_step(x, y, c)
    rotated = apply_generator(u)
    change = (1 + c * compute_dots(x, y)) * rotated + apply_generator(rotated)
    return ((u + 2 * change / denominator) * (y_factor * compute_conformal_factor(x, c) / 2)).to(
        dtype
    )
