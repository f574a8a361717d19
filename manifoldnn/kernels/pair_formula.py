"""Pair formulas: symmetric functions of two rows, such as distances, free of cancellation."""

from collections.abc import Callable
from typing import NamedTuple

from manifoldnn.kernels.expression import Expression, Scalar


class Pair(NamedTuple):
    """What a formula reads of two rows x and y, where |x| <= |y|. All values are float64.

    Attributes:
        squared_norm: |x|².
        step_dot: The inner product of x and y - x.
        squared_residual: The squared norm of y - x without its component along x. Where
            |c| |x|² is below the formula's `threshold`, that component is not removed.
        c: The geometry's `c`.
    """

    squared_norm: Scalar
    step_dot: Scalar
    squared_residual: Scalar
    c: Scalar


class PairFormula:
    """A scalar function of a `Pair`.

    Args:
        function: The formula, in the arithmetic that `manifoldnn.kernels.expression` traces.
        threshold: The value of |c| |x|² from which x defines a direction. It must be positive.
        head_count: The number of leading columns that are ignored.
    """

    def __init__(
        self, function: Callable[[Pair], Scalar], threshold: float, head_count: int = 0
    ) -> None:
        self.function, self.threshold, self.head_count = function, threshold, head_count
        self.outputs = {"value": function(Pair(*map(Expression.create_input, Pair._fields)))}
