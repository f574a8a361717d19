"""Formulas that several spaces share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from manifoldnn.kernels.expression import Scalar
from manifoldnn.kernels.pair_formula import PairFormula

SERIES_LIMIT = 1e-8
"""Below this squared radius, two terms of a series are exact and have a gradient at zero."""


class Factors(NamedTuple):
    """Float64 factors of an excess, which grows from zero with the distance between x and y:

    `x.left[:2] . y.right[:2] + x.left[2] * y.right[2] * (x.vectors . y.vectors)`

    The absolute values of the first two products bound the terms that cancel.
    """

    left: Tensor
    right: Tensor
    vectors: Tensor


class Metric(NamedTuple):
    """A distance in the two forms that `geometry.math.pairwise` evaluates.

    Attributes:
        pair_formula: The exact distance of two rows.
        factorize: From points and c to their `Factors`.
        convert_excess: From the excess, c and the result's dtype to the distance.
        max_excess: The excess of the farthest points, where it cancels again.
    """

    pair_formula: PairFormula
    factorize: Callable[[Tensor, Tensor], Factors]
    convert_excess: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    max_excess: float = torch.inf


def split_radius(squared_radius: Scalar) -> tuple[Scalar, Scalar]:
    """Return whether a series applies, and the radius wherever it does not."""
    is_near = squared_radius < SERIES_LIMIT
    return is_near, torch.sqrt(torch.where(is_near, 1.0, squared_radius))


def safe_sqrt(square: Scalar) -> Scalar:
    """Return a square root that is zero, with gradient zero, at zero and below."""
    vanishes = square <= 0
    return torch.where(vanishes, 0.0, torch.sqrt(torch.where(vanishes, 1.0, square)))


def compute_dots(x: Tensor, y: Tensor) -> Tensor:
    """Return row-wise inner products, `[..., 1]`."""
    return (x * y).sum(-1, keepdim=True)


def compute_squared_norms(x: Tensor) -> Tensor:
    """Return each row's squared norm, `[..., 1]`."""
    return x.square().sum(-1, keepdim=True)


def get_tolerance(x: Tensor) -> float:
    """Return the relative error that `contains` accepts."""
    return max(1e-4, 4 * torch.finfo(x.dtype).eps)


def factorize_squared_chord(x: Tensor, c: Tensor | None = None) -> Factors:
    """Return the factors of |x - y|²."""
    x = x.double()
    squared_norm = compute_squared_norms(x)
    one = torch.ones_like(squared_norm)
    left, right = [squared_norm, one, one], [one, squared_norm, -2 * one]
    return Factors(torch.cat(left, -1), torch.cat(right, -1), x)


def round_excess(excess: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a positive `excess` in at least float32, so that its square root has a gradient."""
    dtype = torch.promote_types(dtype, torch.float32)
    return excess.to(dtype).clamp_min(torch.finfo(dtype).tiny)


def convert_cosh_excess(excess: Tensor, c: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the hyperbolic distance d from `excess` = cosh(sqrt(c) d) - 1."""
    excess = round_excess(excess, dtype)
    return torch.addcmul(excess, excess.sqrt(), (excess + 2).sqrt()).log1p() * c.rsqrt().to(
        excess.dtype
    )
