"""The three maps from a skew matrix Ω to a rotation.

Ω acts on mutually orthogonal planes, on each as a singular value σ times a quarter turn. Every
retraction keeps those planes and turns each by an angle θ(σ), so that one function defines it.
The formulas are plain functions, so that the kernels can compile them. `xp` is `numpy` or `keras.ops`.
"""

import abc
import math
from collections.abc import Callable
from types import ModuleType
from typing import ClassVar

import numpy as np

from keras_ocrnn.native.tensor import Tensor

type _Formula = Callable[[ModuleType, Tensor], Tensor]
_KNEE = 0.9
_SLOPE_AT_KNEE = 1 / math.sqrt(1 - _KNEE**2)
_ANGLE_LEFT = math.acos(_KNEE)


def cayley_angle(xp: ModuleType, sigma: Tensor) -> Tensor:
    return -2 * xp.arctan(sigma)


def cayley_slope(xp: ModuleType, sigma: Tensor) -> Tensor:
    return -2 / (1 + sigma * sigma)


def polar_angle(xp: ModuleType, sigma: Tensor) -> Tensor:
    return xp.arctan(sigma)


def polar_slope(xp: ModuleType, sigma: Tensor) -> Tensor:
    return 1 / (1 + sigma * sigma)


def _past_knee(xp: ModuleType, sigma: Tensor) -> Tensor:
    return 1 / (1 + xp.maximum(sigma - _KNEE, 0) * (_SLOPE_AT_KNEE / _ANGLE_LEFT))


def orthographic_angle(xp: ModuleType, sigma: Tensor) -> Tensor:
    return xp.arcsin(xp.minimum(sigma, _KNEE)) + _ANGLE_LEFT * (1 - _past_knee(xp, sigma))


def orthographic_slope(xp: ModuleType, sigma: Tensor) -> Tensor:
    return _past_knee(xp, sigma) ** 2 / xp.sqrt(1 - xp.minimum(sigma, _KNEE) ** 2)


FORMULAS = cayley_angle, cayley_slope, polar_angle, polar_slope, _past_knee, orthographic_angle, orthographic_slope


class Retraction(abc.ABC):
    """A map from skew matrices to rotations.

    Attributes:
        angle: θ(σ), for σ ≥ 0.
        slope: dθ/dσ.
        NUMBER: What the kernels know it by.
    """

    angle: _Formula
    slope: _Formula
    NUMBER: ClassVar[int]

    @abc.abstractmethod
    def singular_value(self, angle: np.ndarray) -> np.ndarray:
        """The σ that turns a plane by `angle`, which is in [0, π/2)."""


class Cayley(Retraction):
    """(I + Ω)⁻¹ (I − Ω)."""

    angle = staticmethod(cayley_angle)
    slope = staticmethod(cayley_slope)
    NUMBER = 0

    def singular_value(self, angle: np.ndarray) -> np.ndarray:
        return np.tan(angle / 2)


class Polar(Retraction):
    """(I + Ω) (I + ΩᵀΩ)^(−1/2)."""

    angle = staticmethod(polar_angle)
    slope = staticmethod(polar_slope)
    NUMBER = 1

    def singular_value(self, angle: np.ndarray) -> np.ndarray:
        return np.tan(angle)


class Orthographic(Retraction):
    """Ω + (I − ΩᵀΩ)^(1/2).

    The formula ends at σ = 1, where its slope is infinite. So it is used as it stands up to a knee at
    σ = 0.9, and from there the angle approaches 90° along a hyperbola that joins with the same
    slope. That is the formula applied to an Ω whose larger singular values are squeezed into
    (0.9, 1): no weights lie outside the domain, and no gradient is zero or infinite.
    """

    angle = staticmethod(orthographic_angle)
    slope = staticmethod(orthographic_slope)
    NUMBER = 2

    def singular_value(self, angle: np.ndarray) -> np.ndarray:
        beyond = _KNEE + (_ANGLE_LEFT / (np.pi / 2 - angle) - 1) * _ANGLE_LEFT / _SLOPE_AT_KNEE
        return np.where(np.sin(angle) <= _KNEE, np.sin(angle), beyond)


RETRACTIONS: dict[str, Retraction] = {"cayley": Cayley(), "orthographic": Orthographic(), "polar": Polar()}
