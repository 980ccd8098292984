"""The thesis's Algorithms 2 and 3: Ω, Q and Σ as three independent weights.

They start from ΩᵀΩ = Q Λ Qᵀ, with Σ = (I − Λ)^(1/2) for orRNN and (I + Λ)^(−1/2) for pdRNN. Nothing
holds them together after that, so W drifts from orthogonality. The gradients of eqs. 2.12 to 2.14
and 2.21 to 2.23 are the plain derivatives of the expressions in `matrix`.
"""

from typing import NamedTuple

import keras
from keras import ops

from keras_ocrnn.native.seam import exact_matmul
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal import spectral
from keras_ocrnn.orthogonal.parametrization import AddWeight, Parametrization, read
from keras_ocrnn.orthogonal.retractions import Orthographic


class _Factors(NamedTuple):
    q: Tensor
    sigma: Tensor


class CoordinateRule(Parametrization):
    """Holds `q` and `sigma` beside Ω, stored over the same `scale`."""

    @property
    def can_rebase(self) -> bool:
        return False

    @property
    def _orthographic(self) -> bool:
        return isinstance(self.retraction, Orthographic)

    def add_trained_weights(self, add_weight: AddWeight, initializer: keras.Initializer, **options: object) -> None:
        super().add_trained_weights(add_weight, initializer, **options)
        n = self.units
        self.q = self._add_trained(add_weight, "omega_q", (n, n), lambda: self._initial_factors(initializer).q)
        self.sigma = self._add_trained(
            add_weight, "omega_sigma", (n,), lambda: self._initial_factors(initializer).sigma
        )

    def _initial(self, initializer: keras.Initializer) -> Tensor:
        stored = super()._initial(initializer)
        if not self._orthographic:
            return stored
        # Brings Ω into the domain, so that W starts as the exact rule's does.
        rotation = spectral.retract(self.function.skew(stored), self.retraction)
        return self._pack((rotation - ops.transpose(rotation)) / 2)

    def _initial_factors(self, initializer: keras.Initializer) -> _Factors:
        """A Keras initializer gives the same values at each call, so these fit the initial Ω."""
        omega = self.function.skew(self._initial(initializer))
        squares, q = ops.eigh(exact_matmul(ops.transpose(omega), omega))
        sigma = ops.sqrt(ops.relu(1 - squares)) if self._orthographic else ops.rsqrt(1 + squares)
        return _Factors(q / float(self.scale), sigma / float(self.scale))

    def matrix(self) -> Tensor:
        """(Ω + Q Σ Qᵀ) D or (I + Ω) Q Σ Qᵀ D."""
        omega, q, sigma = self.skew_matrix(), read(self.q, self.dtype), read(self.sigma, self.dtype)
        symmetric = exact_matmul(q * (sigma * float(self.scale**3)), ops.transpose(q))
        skew = omega if self._orthographic else exact_matmul(omega, symmetric)
        return (symmetric + skew) * read(self.base_point, self.dtype)
