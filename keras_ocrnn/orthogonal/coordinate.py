"""The thesis's Algorithms 2 and 3: Ω, Q and Σ as three independent weights.

They start from ΩᵀΩ = Q Λ Qᵀ, with Σ = (I − Λ)^(1/2) for orRNN and (I + Λ)^(−1/2) for pdRNN. Nothing
holds them together after that, so W drifts from orthogonality. The gradients of eqs. 2.12 to 2.14
and 2.21 to 2.23 are the plain derivatives of the expressions in `combine`.
"""

from typing import Any

from keras import ops

from keras_ocrnn.orthogonal import spectral
from keras_ocrnn.orthogonal.parametrization import Parametrization
from keras_ocrnn.orthogonal.retractions import Orthographic


class CoordinateRule(Parametrization):
    """Builds W with `combine`. The inherited maps then take that W for `stored`, and pass it on."""

    @property
    def _orthographic(self) -> bool:
        return isinstance(self.retraction, Orthographic)

    def pack(self, omega: Any) -> Any:
        stored = super().pack(omega)
        if not self._orthographic:
            return stored
        # Brings Ω into the domain, so that W starts as the exact rule's does.
        rotation = spectral.retract(self.skew(stored, omega.shape[0]), self.retraction)
        return super().pack((rotation - ops.transpose(rotation)) / 2)

    def initial_factors(self, omega: Any) -> tuple[Any, Any]:
        """The stored Q and Σ that fit Ω."""
        squares, q = ops.eigh(ops.transpose(omega) @ omega)
        sigma = ops.sqrt(ops.relu(1 - squares)) if self._orthographic else ops.rsqrt(1 + squares)
        return q / self.scale, sigma / self.scale

    def combine(self, omega: Any, q: Any, sigma: Any, signs: Any) -> Any:
        """(Ω + Q Σ Qᵀ) D or (I + Ω) Q Σ Qᵀ D, from the stored Q and Σ."""
        symmetric = (q * (sigma * self.scale**3)) @ ops.transpose(q)
        return (symmetric + (omega if self._orthographic else omega @ symmetric)) * signs

    def portable(self, stored: Any, base: Any) -> Any:
        return stored

    def gradient(self, stored: Any, base: Any, upstream: Any) -> Any:
        return upstream

    matrix = __call__ = portable
