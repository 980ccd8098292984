"""The arithmetic of a vector of units. Each activation has a derivative that can be read from its output."""

import numpy as np

from keras_ocrnn.native.compiling import inline
from keras_ocrnn.native.simd import LANES, Lanes, at, if_less, load, magnitude
from keras_ocrnn.rnn.activations import Kind

_ROUNDING = 2.0**-22  # Two units in the last place of a float32.
_MODRELU, _TANH, TWO_SLOPES = int(Kind.MODRELU), int(Kind.TANH), int(Kind.TWO_SLOPES)
# The rows of `per_unit`. The first three are those of `activations.Form.table`.
SLOPE_OUTSIDE, SLOPE_INSIDE, BEND, BIAS, CARRY, INFLOW, INVERSE_INFLOW = range(7)


@inline
def activate(kind: int, z: Lanes, per_unit: np.ndarray, j: int) -> Lanes:
    bias = load(at(per_unit, BIAS, j), LANES)
    if kind == _MODRELU:
        size = magnitude(z) + bias
        size = if_less(size, 0.0, 0.0, size)
        return if_less(z, 0.0, 0.0 - size, if_less(0.0, z, size, z))
    z = z + bias
    if kind == _TANH:
        # Lambert's continued fraction at z / 2, then the double-angle formula.
        u = if_less(9.0, z, 9.0, if_less(z, -9.0, -9.0, z)) * 0.5
        s = u * u
        odd = u * (((s * 36.0 + 6930.0) * s + 270270.0) * s + 2027025.0)
        even = (((s + 630.0) * s + 51975.0) * s + 945945.0) * s + 2027025.0
        return odd * even * 2.0 / (odd * odd + even * even)
    bend = load(at(per_unit, BEND, j), LANES)
    inside = if_less(z, 0.0, 0.0, if_less(bend, z, bend, z))
    return inside * load(at(per_unit, SLOPE_INSIDE, j), LANES) + (z - inside) * _slope_outside(per_unit, j)


@inline
def _slope_outside(per_unit: np.ndarray, j: int) -> Lanes:
    return load(at(per_unit, SLOPE_OUTSIDE, j), LANES)


@inline
def differentiate(kind: int, g: Lanes, target: Lanes, per_unit: np.ndarray, j: int) -> tuple[Lanes, Lanes]:
    """The gradients for z and for the bias, from the gradient `g` for the activation's output `target`."""
    if kind == _MODRELU:
        g = if_less(0.0, magnitude(target), g, if_less(load(at(per_unit, BIAS, j), LANES), 0.0, 0.0, g))
        return g, if_less(target, 0.0, 0.0 - g, if_less(0.0, target, g, 0.0))
    if kind == _TANH:
        g = g * (1.0 - target * target)
    else:
        inside, outside = load(at(per_unit, SLOPE_INSIDE, j), LANES), _slope_outside(per_unit, j)
        g = g * if_less(0.0, target, if_less(target, load(at(per_unit, BEND, j), LANES), inside, outside), outside)
    return g, g


@inline
def target_between(previous: Lanes, h: Lanes, per_unit: np.ndarray, j: int) -> Lanes:
    """Undoes the smoothing. The slope jumps at zero and at the bend, so those two must come out exactly."""
    kept, bend = previous * load(at(per_unit, CARRY, j), LANES), load(at(per_unit, BEND, j), LANES)
    target = (h - kept) * load(at(per_unit, INVERSE_INFLOW, j), LANES)
    # With a target of zero, h is the rounded product itself. A fused multiply and subtract would not give zero.
    target = if_less(kept, h, target, if_less(h, kept, target, 0.0))
    at_bend = kept + bend * load(at(per_unit, INFLOW, j), LANES)
    return if_less(magnitude(h - at_bend), (magnitude(h) + magnitude(kept)) * _ROUNDING, bend, target)
