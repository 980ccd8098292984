"""The three maps from a skew matrix Ω to a rotation.

Ω acts on mutually orthogonal planes, on each as a singular value σ times a quarter turn. Every
retraction keeps those planes and turns each by an angle θ(σ), so that one function defines it.
`xp` is `numpy` or `keras.ops`.
"""

import abc
import math
from typing import Any

import numpy as np


class Retraction(abc.ABC):
    """A map from skew matrices to rotations."""

    @abc.abstractmethod
    def angle(self, xp: Any, sigma: Any) -> Any:
        """θ(σ), for σ ≥ 0."""

    @abc.abstractmethod
    def slope(self, xp: Any, sigma: Any) -> Any:
        """dθ/dσ."""

    @abc.abstractmethod
    def singular_value(self, angle: np.ndarray) -> np.ndarray:
        """The σ that turns a plane by `angle`, which is in [0, π/2)."""


class Cayley(Retraction):
    """(I + Ω)⁻¹ (I − Ω)."""

    def angle(self, xp: Any, sigma: Any) -> Any:
        return -2 * xp.arctan(sigma)

    def slope(self, xp: Any, sigma: Any) -> Any:
        return -2 / (1 + sigma * sigma)

    def singular_value(self, angle: np.ndarray) -> np.ndarray:
        return np.tan(angle / 2)


class Polar(Retraction):
    """(I + Ω) (I + ΩᵀΩ)^(−1/2)."""

    def angle(self, xp: Any, sigma: Any) -> Any:
        return xp.arctan(sigma)

    def slope(self, xp: Any, sigma: Any) -> Any:
        return 1 / (1 + sigma * sigma)

    def singular_value(self, angle: np.ndarray) -> np.ndarray:
        return np.tan(angle)


class Orthographic(Retraction):
    """Ω + (I − ΩᵀΩ)^(1/2).

    The formula ends at σ = 1, where its slope is infinite. So it is used as it stands up to
    σ = `KNEE`, and from there the angle approaches 90° along a hyperbola that joins with the same
    slope. That is the formula applied to an Ω whose larger singular values are squeezed into
    (`KNEE`, 1): no weights lie outside the domain, and no gradient is zero or infinite.
    """

    KNEE = 0.9
    _SLOPE = 1 / math.sqrt(1 - KNEE**2)
    _ANGLE_LEFT = math.acos(KNEE)

    def _past_knee(self, xp: Any, sigma: Any) -> Any:
        return 1 / (1 + xp.maximum(sigma - self.KNEE, 0) * (self._SLOPE / self._ANGLE_LEFT))

    def angle(self, xp: Any, sigma: Any) -> Any:
        return xp.arcsin(xp.minimum(sigma, self.KNEE)) + self._ANGLE_LEFT * (1 - self._past_knee(xp, sigma))

    def slope(self, xp: Any, sigma: Any) -> Any:
        return self._past_knee(xp, sigma) ** 2 / xp.sqrt(1 - xp.minimum(sigma, self.KNEE) ** 2)

    def singular_value(self, angle: np.ndarray) -> np.ndarray:
        beyond = self.KNEE + (self._ANGLE_LEFT / (np.pi / 2 - angle) - 1) * self._ANGLE_LEFT / self._SLOPE
        return np.where(np.sin(angle) <= self.KNEE, np.sin(angle), beyond)


RETRACTIONS: dict[str, Retraction] = {"cayley": Cayley(), "orthographic": Orthographic(), "polar": Polar()}
