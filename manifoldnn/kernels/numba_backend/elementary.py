"""Elementary functions in float64 without branches or calls, so that they vectorize.

The C library's take 20 to 50 ns each, which is more than a row's pass through memory. These are
accurate to a few units in the last place.
"""

import math

from manifoldnn.kernels.numba_backend.block_values import (
    BlockValue,
    call_intrinsic,
    evaluate_polynomial,
    select_values,
)

# Adding this rounds a number to an integer, which then occupies the lowest bits.
_ROUNDING_OFFSET, _ROUNDING_OFFSET_BITS = 1.5 * 2.0**52, 0x4338000000000000
_ONE_BITS, _SQRT_HALF_BITS = 0x3FF0000000000000, 0x3FE6A09E667F3BCD
# ln 2 and pi / 2 in parts, whose products with a small integer are exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_HALF_PI_PARTS = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21

# Taylor coefficients, from the lowest power.
_EXPM1_SERIES = tuple(1 / math.factorial(k) for k in range(1, 14))
_ATANH_SERIES = tuple(1 / k for k in range(1, 25, 2))
_SIN_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(9))
_COS_SERIES = tuple((-1) ** k / math.factorial(2 * k) for k in range(9))


def tanh(x: BlockValue) -> BlockValue:
    z = select_values(abs(x) > 20.0, 40.0, 2.0 * abs(x))
    rounded = z * (1 / math.log(2)) + _ROUNDING_OFFSET
    n = rounded - _ROUNDING_OFFSET
    r = z - n * _LN2_HIGH - n * _LN2_LOW
    power = rounded.apply_to_bits(("shl", 52), ("add", _ONE_BITS))
    expm1 = power * r * evaluate_polynomial(_EXPM1_SERIES, r) + (power - 1.0)
    return call_intrinsic("copysign", expm1 / (expm1 + 2.0), x)


def log1p(x: BlockValue) -> BlockValue:
    # 1 + x = 2^n * m with m between sqrt(1/2) and sqrt(2), and log(m) = 2 atanh(s).
    u = 1.0 + x
    shifted = u.apply_to_bits(("sub", _SQRT_HALF_BITS))
    n = shifted.apply_to_bits(("ashr", 52), ("add", _ROUNDING_OFFSET_BITS)) - _ROUNDING_OFFSET
    m = shifted.apply_to_bits(("and_", (1 << 52) - 1), ("add", _SQRT_HALF_BITS))
    f = select_values(abs(n) < 1.0, x, m - 1.0)
    s = f / (2.0 + f)
    result = n * _LN2_HIGH + (2.0 * s * evaluate_polynomial(_ATANH_SERIES, s * s) + n * _LN2_LOW)
    special = select_values(u > 0.0, u, select_values(u >= 0.0, -math.inf, math.nan))
    return select_values((u > 0.0) & (u < math.inf), result, special)


def atanh(x: BlockValue) -> BlockValue:
    return call_intrinsic("copysign", 0.5 * log1p(2.0 * abs(x) / (1.0 - abs(x))), x)


def asinh(x: BlockValue) -> BlockValue:
    is_large = abs(x) > 1e100
    argument = select_values(
        is_large, abs(x), abs(x) + x * x / (1.0 + call_intrinsic("sqrt", 1.0 + x * x))
    )
    return call_intrinsic(
        "copysign", log1p(argument) + select_values(is_large, math.log(2), 0.0), x
    )


def _compute_shifted_sine(x: BlockValue, quarter_turns: int) -> BlockValue:
    rounded = x * (2 / math.pi) + _ROUNDING_OFFSET
    n, quadrant = rounded - _ROUNDING_OFFSET, rounded + quarter_turns
    r = x - n * _HALF_PI_PARTS[0] - n * _HALF_PI_PARTS[1] - n * _HALF_PI_PARTS[2]
    # Beyond 1e6 the reduction errs by about the spacing of x. The result stays on the unit circle.
    r = select_values(abs(r) > 0.79, 0.79, r)
    sine, cosine = (
        r * evaluate_polynomial(_SIN_SERIES, r * r),
        evaluate_polynomial(_COS_SERIES, r * r),
    )
    value = select_values(quadrant.test_bit(0), cosine, sine)
    return select_values(quadrant.test_bit(1), -value, value)


def sin(x: BlockValue) -> BlockValue:
    return _compute_shifted_sine(x, 0)


def cos(x: BlockValue) -> BlockValue:
    return _compute_shifted_sine(x, 1)


def tan(x: BlockValue) -> BlockValue:
    return sin(x) / cos(x)


def atan(x: BlockValue) -> BlockValue:
    # atan(z) = atan(pivot) + atan(s), for the nearest of three pivots.
    is_large = abs(x) > 1.0
    z = select_values(is_large, 1.0 / abs(x), abs(x))
    pivot = select_values(z < 0.2, 0.0, select_values(z < 0.6, 0.375, 0.75))
    angle = select_values(z < 0.2, 0.0, select_values(z < 0.6, math.atan(0.375), math.atan(0.75)))
    s = (z - pivot) / (1.0 + z * pivot)
    angle += s * evaluate_polynomial(_ATANH_SERIES, -s * s)
    return call_intrinsic("copysign", select_values(is_large, math.pi / 2 - angle, angle), x)


REPLACED_FUNCTIONS = ("tanh", "log1p", "atanh", "asinh", "sin", "cos", "tan", "atan")
