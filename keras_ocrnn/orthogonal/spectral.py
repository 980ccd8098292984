"""The portable retraction, in `keras.ops`.

With ΩᵀΩ = Q Σ² Qᵀ, the rotation is Q cos θ Qᵀ + Ω Q (sin θ / σ) Qᵀ. The singular values of a skew
matrix come in equal pairs, where the derivative of `eigh` does not exist, so the gradient is
written out with the Daleckii-Krein formula.
"""

from typing import Any

import keras
from keras import ops

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.retractions import Retraction


def skew(upper: Any, n: int) -> Any:
    """The n x n skew matrix whose strict upper triangle, row by row, is `upper`."""
    i, j = ops.arange(n, dtype="int32")[:, None], ops.arange(n, dtype="int32")[None, :]
    position = ops.where(j > i, i * (2 * n - i - 3) // 2 + j, 0)
    half = ops.take(ops.pad(upper, [(1, 0)]), position)
    return half - ops.transpose(half)


def orthogonalized(matrix: Tensor) -> Tensor:
    """An orthogonal matrix as it is, and any other repaired by QR."""
    q, r = ops.qr(matrix)
    return ops.where(ops.diagonal(r) < 0, -q, q)


class _Spectrum:
    """The retraction and its derivative at one Ω."""

    def __init__(self, omega: Any, retraction: Retraction) -> None:
        self.retraction = retraction
        # The distance below which a difference quotient is less accurate than the derivative.
        self.close = 1e-5 if keras.backend.standardize_dtype(omega.dtype) == "float64" else 3e-3
        # TensorFlow's `eigh` raises on NaN. It reaches the result through Ω Q, as in any layer.
        self.q = ops.eigh(ops.nan_to_num(ops.transpose(omega) @ omega, posinf=0, neginf=0))[1]
        self.omega_q = omega @ self.q
        self.squares = ops.sum(ops.square(self.omega_q), axis=0)
        self.cos, self.sinc = self._values(ops.sqrt(self.squares + 1e-24))

    def _values(self, sigma: Any) -> tuple[Any, Any]:
        angle = self.retraction.angle(ops, sigma)
        return ops.cos(angle), ops.sin(angle) / sigma

    def _divided(self, values: Any, slopes: Any) -> Any:
        gap = self.squares[:, None] - self.squares
        near = ops.abs(gap) < self.close * (1 + self.squares[:, None] + self.squares)
        quotient = (values[:, None] - values) / ops.where(near, ops.ones_like(gap), gap)
        return ops.where(near, (slopes[:, None] + slopes) / 2, quotient)

    def rotation(self) -> Any:
        # A huge Ω spoils the product.
        return orthogonalized((self.q * self.cos + self.omega_q * self.sinc) @ ops.transpose(self.q))

    def gradient(self, upstream: Any) -> Any:
        sigma = ops.sqrt(self.squares + self.close / 100)
        (cos, sinc), slope = self._values(sigma), self.retraction.slope(ops, sigma)
        g_q = upstream @ self.q
        inner = self._divided(self.cos, -sinc * slope / 2) * (ops.transpose(self.q) @ g_q)
        inner += self._divided(self.sinc, (cos * slope - sinc) / (2 * sigma * sigma)) * (
            ops.transpose(self.omega_q) @ g_q
        )
        return (self.omega_q @ (inner + ops.transpose(inner)) + g_q * self.sinc) @ ops.transpose(self.q)


def retract(omega: Any, retraction: Retraction) -> Any:
    """The rotation for the skew matrix `omega`, computed in float64 where the backend has it."""

    @ops.custom_gradient
    def rotate(omega: Any) -> Any:
        spectrum = _Spectrum(omega, retraction)

        @ops.custom_gradient
        def gradient(omega: Any, upstream: Any) -> Any:
            def second_gradient(direction: Any) -> Any:
                # Only a Hessian for the recurrent weights needs this. It is a central difference.
                step = 1e-3 / (ops.sqrt(ops.sum(ops.square(direction))) + 1e-20)
                ahead, behind = (_Spectrum(omega + sign * step * direction, retraction) for sign in (1, -1))
                return (
                    (ahead.gradient(upstream) - behind.gradient(upstream)) / (2 * step),
                    (ahead.rotation() - behind.rotation()) / (2 * step),
                )

            return spectrum.gradient(upstream), second_gradient

        return spectrum.rotation(), lambda upstream: gradient(omega, upstream)

    dtype = keras.backend.standardize_dtype(omega.dtype)
    return ops.cast(rotate(ops.cast(omega, "float64" if keras.config.backend() == "tensorflow" else dtype)), dtype)
