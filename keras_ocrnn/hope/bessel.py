"""The von Mises-Fisher normaliser, without ever forming a Bessel function.

With g_ν = I_ν(κ) / κ^ν, Debye's expansion gives log g_ν for every κ once ν is large. The recurrence
g_{ν−1} = 2ν g_ν + κ² g_{ν+1}, which is stable downwards, leads from there to a small order.
"""

import functools
import math
from typing import Any

import numpy as np
from keras import ops
from numpy.polynomial import Polynomial

_LOWEST_ORDER, _TERMS = 12, 7  # Together they give about ten digits.


@functools.cache
def _debye_series(order: float) -> Polynomial:
    """The sum of u_k(t) / ν^k, by the recurrence that defines Debye's polynomials."""
    t = Polynomial([0, 1])
    term = total = Polynomial([1])
    for _ in range(_TERMS):
        term = (t**2 * (1 - t**2) * term.deriv() / 2 + ((1 - 5 * t**2) * term).integ() / 8) / order
        total = total + term
    return total


def _horner(polynomial: Polynomial, t: Any) -> Any:
    return functools.reduce(lambda total, c: total * t + c, polynomial.coef[::-1].tolist())


def log_vmf_normalizer(concentration: Any, dimension: int) -> Any:
    """log C_M(κ) = log(κ^(M/2−1) / ((2π)^(M/2) I_{M/2−1}(κ))), differentiable in κ.

    Args:
        concentration: κ ≥ 0, a tensor of any shape.
        dimension: M, the length of the unit vectors.
    """
    if isinstance(concentration, int | float | list):
        concentration = np.asarray(concentration, "float32")
    square = ops.square(concentration)
    steps = max(0, math.ceil(_LOWEST_ORDER - (dimension / 2 - 1)))
    order = dimension / 2 - 1 + steps
    r = ops.sqrt(square + order**2)
    series = _horner(_debye_series(order), order / r)
    log_g = r - order * ops.log(r + order) + ops.log(series * ops.rsqrt(r * (2 * math.pi)))
    # g_{ν+1} / g_ν is the derivative of log g_ν over κ.
    ratio = 1 / (r + order) - (0.5 + order / r * _horner(_debye_series(order).deriv(), order / r) / series) / (r * r)
    for step in range(steps):
        ratio = 1 / (square * ratio + 2 * (order - step))
        log_g = log_g - ops.log(ratio)
    return -log_g - dimension / 2 * math.log(2 * math.pi)
