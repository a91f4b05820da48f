"""Elementary functions of our own, since those of libraries give different bits on different machines."""

import math
from collections.abc import Sequence

from canter.compiler.language import *

LOWEST = -3e38  # stands for minus infinity where a difference of two must not be NaN
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
# ln Φ(−x) from 0 to 6, fitted for the least error in x Φ(−x).
_LOG_NORMAL_TAIL = (-0.69314655, -0.797912956, -0.318109047, -0.0368794908, 0.00551351469, -5.07728804e-4, 2.0145304e-5)


def nearest(x: Value) -> Value:
    """The nearest integer, as i32, for |x| < 2²². Ties go to the even one."""
    return (x + _ROUNDER).view(i32) - full(_ROUNDER, f32).view(i32)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = full(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _split_exp(x: Value) -> tuple[Value, Value]:
    """2ⁿ and eʳ − 1, where x = n ln 2 + r."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER + 127)
    twos = shifted - (_ROUNDER + 127)
    rest = fma(twos, _LN2_HIGH - math.log(2), fma(twos, -_LN2_HIGH, x))
    return (shifted.view(i32) << 23).view(f32), rest * polynomial(rest, [1 / math.factorial(n) for n in range(1, 7)])


def exp(x: Value) -> Value:
    """It saturates beyond ±80."""
    power, fraction = _split_exp(minimum(80.0, maximum(-80.0, x)))
    return fma(power, fraction, power)


def decay(x: Value) -> Value:
    """eˣ for x ≤ 0. It is exactly 1 at 0, and exactly 0 below −80, short of the slow subnormal numbers."""
    power, fraction = _split_exp(x)
    return where(x < -80.0, 0.0, fma(power, fraction, power))


def decay_minus_one(x: Value) -> Value:
    """eˣ − 1 for x ≤ 0, accurate near 0."""
    power, fraction = _split_exp(maximum(-80.0, x))
    return fma(power, fraction, power - 1.0)


def _log_ratio(s: Value) -> Value:
    """ln((1 + s) / (1 − s)) for |s| ≤ 1/3."""
    return s * polynomial(s * s, [2 / n for n in range(1, 16, 2)])


def log(x: Value) -> Value:
    """For normal, positive numbers."""
    twos = (x.view(i32) >> 23) - 127
    mantissa = (x.view(i32) - (twos << 23)).view(f32)
    return fma(twos.to(f32), math.log(2), _log_ratio((mantissa - 1.0) / (mantissa + 1.0)))


def log_one_minus(x: Value) -> Value:
    """ln(1 − x) for x from 0 to 1/2, accurate near 0."""
    return -_log_ratio(x / (2.0 - x))


def _logistic(numerator: Value, x: Value) -> Value:
    return numerator / (exp(-x) + 1.0)


def sigmoid(x: Value) -> Value:
    return _logistic(full(1.0, f32), x)


def silu(x: Value) -> Value:
    return _logistic(x, x)


def gelu(x: Value) -> Value:
    """The tanh form, through (1 + tanh u) / 2 = sigmoid 2u."""
    slope = 2 * math.sqrt(2 / math.pi)
    return _logistic(x, x * fma(x * x, slope * 0.044715, slope))


def erf_gelu(x: Value) -> Value:
    """x Φ(x) = max(x, 0) − |x| Φ(−|x|), within 1e-7 before rounding. Beyond 6, the second term is less than that."""
    size = minimum(6.0, absolute(x))
    power, fraction = _split_exp(polynomial(size, _LOG_NORMAL_TAIL))
    return fma(-size, fma(power, fraction, power), maximum(0.0, x))


def squared_relu(x: Value) -> Value:
    return where(x < 0.0, 0.0, x * x)


def tanh(x: Value) -> Value:
    below = decay_minus_one(absolute(x) * -2.0)
    magnitude = -below / (below + 2.0)
    return where(x < 0.0, -magnitude, magnitude)


def softplus(x: Value) -> Value:
    small = decay(-absolute(x))
    return maximum(0.0, x) + _log_ratio(small / (small + 2.0))


def cosine_and_sine(turns: Value) -> tuple[Value, Value]:
    """Of a float64 number of whole turns."""
    x = (turns - floor(turns + 0.5)) * math.tau
    cosine, sine = ([(-1) ** n / math.factorial(2 * n + odd) for n in range(11)] for odd in (0, 1))
    return polynomial(x * x, cosine), x * polynomial(x * x, sine)
