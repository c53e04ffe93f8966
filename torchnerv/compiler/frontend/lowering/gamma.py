"""The logarithm of the gamma function and its first two derivatives, as formulas with no branch.

Each takes Stirling's series for large arguments, Γ(x + 1) = x Γ(x) to reach those or a Taylor
series, and Γ(x) Γ(1 - x) = π / sin(πx) for negative ones.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from torchnerv.compiler.frontend.lowering.formulas import absolute, log
from torchnerv.compiler.ir.values import Value, apply, custom, equal, where

_EULER = 0.5772156649015329
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510  # B2, B4, ...


class _Terms(NamedTuple):
    """How many terms of each series a dtype needs, and from where Stirling's is that exact."""

    taylor: int
    sine: int
    stirling: int
    large: int


_TERMS = {torch.float32: _Terms(11, 7, 4, 4), torch.float64: _Terms(25, 11, 8, 9)}


@cache
def _taylor_coefficient(k: int) -> float:
    """Return that of t^k in lgamma(2 + t), which for k > 1 is (-1)^k (ζ(k) - 1) / k."""
    if k == 1:
        return 1 - _EULER
    end = 1000.0  # from where the formula of Euler and Maclaurin gives the rest of ζ
    rest = end ** (1 - k) / (k - 1) + end**-k / 2 + k * end ** (-k - 1) / 12
    return (-1) ** k * math.fsum([*(n**-k for n in range(2, int(end))), rest]) / k


def _series(coefficients: Sequence[float], x: Value) -> Value:
    """Return the sum of the coefficients times x, x² and so on."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * x
    return total


def _sine(t: Value) -> Value:
    """Return sin(πt) / π for |t| <= 1/2."""
    powers = range(1, _TERMS[t.dtype].sine)
    factors = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in powers]
    return t + t * _series(factors, t * t)


def _bernoulli(dtype: torch.dtype) -> list[tuple[int, float]]:
    """Return the Bernoulli numbers that Stirling's series needs, each after its index."""
    return [(2 * k + 2, b) for k, b in enumerate(_BERNOULLI[: _TERMS[dtype].stirling])]


def _raw_lgamma(x: Value) -> Value:
    terms, is_reflected = _TERMS[x.dtype], x < -0.5
    a = where(is_reflected, -x, x)
    whole = apply("round", a)
    t, is_small = a - whole, whole <= terms.large

    # Γ(a) is Γ(2 + t) times this product, or over it. The zeros at 1 and 2 are then exact.
    product = where(whole < 1, absolute(a) * (a + 1), where(whole < 2, a, 1))
    for k in range(2, terms.large):
        product = where(whole > k, product * (t + k), product)
    logarithm = log(where(is_small, product, a))
    taylor = _series([_taylor_coefficient(k + 1) for k in range(terms.taylor)], t)
    small = taylor + where(whole < 2, -logarithm, logarithm)

    (_, first), *others = _bernoulli(x.dtype)
    inverse = 1 / a
    rest = first / 2 + _series([b / (k * (k - 1)) for k, b in others], inverse * inverse)
    large = (a - 0.5) * (logarithm - 1) + (rest * inverse + (math.log(2 * math.pi) - 1) / 2)

    direct = where(is_small, small, large)
    reflected = where(absolute(t) > 0, -log(absolute(a * _sine(t))) - direct, math.inf)
    return where(is_reflected, reflected, direct)


def _raw_digamma(x: Value) -> Value:
    shift, a = _TERMS[x.dtype].large, where(x < 0, 1 - x, x)
    inverse = 1 / (a + shift)
    rest = _series([b / k for k, b in _bernoulli(x.dtype)], inverse * inverse) + 0.5 * inverse
    for k in reversed(range(shift)):
        rest = rest + 1 / (a + k if k else a)  # the sign of a zero chooses the infinity
    direct, t = log(a + shift) - rest, x - apply("round", x)
    cotangent = math.pi * _sine(0.5 - absolute(t)) / _sine(t)  # times π
    return where(x < 0, where(equal(t, 0), math.nan, direct - cotangent), direct)


def _trigamma(x: Value) -> Value:
    """Return the derivative of `digamma`, with the series cut off where torch cuts it.

    In float64 that leaves an error of 1e-9, by which gradients would otherwise differ from the
    plain loop's. At a pole, torch's rounding of πx makes the result huge and not infinite.
    """
    is_reflected = x < 0.5
    a = where(is_reflected, 1 - x, x)
    inverse = 1 / (a + 6)
    direct = (1 + 0.5 * inverse + _series(_BERNOULLI[:3], inverse * inverse)) * inverse
    for k in reversed(range(6)):
        direct = direct + 1 / ((a + k) * (a + k))
    t = x - apply("round", x) if x.dtype == torch.float32 else x  # or πx would lose its digits
    sine = apply("sin", math.pi * where(is_reflected, where(equal(t, 0), x, t), 0.5))
    return where(is_reflected, math.pi**2 / (sine * sine) - direct, direct)


def digamma(x: Value) -> Value:
    return custom(_raw_digamma(x), [x], lambda g, _: [g * _trigamma(x)])


def lgamma(x: Value) -> Value:
    return custom(_raw_lgamma(x), [x], lambda g, _: [g * digamma(x)])
