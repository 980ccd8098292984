"""The portable retraction, in `keras.ops`.

With ΩᵀΩ = Q Σ² Qᵀ, the rotation is Q cos θ Qᵀ + Ω Q (sin θ / σ) Qᵀ. The singular values of a skew
matrix come in equal pairs, where the derivative of `eigh` does not exist, so the gradient is
written out with the Daleckii-Krein formula.
"""

import keras
from keras import ops

from keras_ocrnn.native import seam
from keras_ocrnn.native.function import Tensors
from keras_ocrnn.native.seam import exact_matmul
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.retractions import Retraction


def skew(upper: Tensor, n: int) -> Tensor:
    """The n x n skew matrix whose strict upper triangle, row by row, is `upper`."""
    i, j = ops.arange(n, dtype="int32")[:, None], ops.arange(n, dtype="int32")[None, :]
    position = ops.where(j > i, i * (2 * n - i - 3) // 2 + j, 0)
    half = ops.take(ops.pad(upper, [(1, 0)]), position)
    return half - ops.transpose(half)


def widened(tensor: Tensor) -> Tensor:
    """In float64 on TensorFlow. On the other backends `keras.ops` does not keep that type."""
    return ops.cast(tensor, "float64") if keras.config.backend() == "tensorflow" else tensor


def orthogonalized(matrix: Tensor) -> Tensor:
    """An orthogonal matrix as it is, and any other repaired by QR."""
    q, r = ops.qr(matrix)
    return ops.where(ops.diagonal(r) < 0, -q, q)


def _eigenvectors(omega: Tensor) -> Tensor:
    """Q, as a constant."""
    omega = ops.stop_gradient(omega)
    # TensorFlow's `eigh` raises on NaN. It reaches the result through Ω Q, as in any layer.
    return ops.eigh(ops.nan_to_num(exact_matmul(ops.transpose(omega), omega), posinf=0, neginf=0))[1]


class _Spectrum:
    """The retraction and its derivative at one Ω."""

    def __init__(self, omega: Tensor, q: Tensor, retraction: Retraction) -> None:
        self.retraction = retraction
        # The distance below which a difference quotient is less accurate than the derivative.
        self.close = 1e-5 if keras.backend.standardize_dtype(omega.dtype) == "float64" else 3e-3
        self.q = q
        self.omega_q = exact_matmul(omega, q)
        self.squares = ops.sum(ops.square(self.omega_q), axis=0)
        self.cos, self.sinc = self._values(ops.sqrt(self.squares + 1e-24))

    def _values(self, sigma: Tensor) -> tuple[Tensor, Tensor]:
        angle = self.retraction.angle(ops, sigma)
        return ops.cos(angle), ops.sin(angle) / sigma

    def _divided(self, values: Tensor, slopes: Tensor) -> Tensor:
        gap = self.squares[:, None] - self.squares
        near = ops.abs(gap) < self.close * (1 + self.squares[:, None] + self.squares)
        quotient = (values[:, None] - values) / ops.where(near, ops.ones_like(gap), gap)
        return ops.where(near, (slopes[:, None] + slopes) / 2, quotient)

    def _differences(self) -> tuple[Tensor, Tensor]:
        """The divided differences of cos θ and of sin θ / σ, as functions of σ²."""
        sigma = ops.sqrt(self.squares + self.close / 100)
        (cos, sinc), slope = self._values(sigma), self.retraction.slope(ops, sigma)
        sinc_slopes = (cos * slope - sinc) / (2 * sigma * sigma)
        return self._divided(self.cos, -sinc * slope / 2), self._divided(self.sinc, sinc_slopes)

    def rotation(self) -> Tensor:
        # A huge Ω spoils the product.
        return orthogonalized(exact_matmul(self.q * self.cos + self.omega_q * self.sinc, ops.transpose(self.q)))

    def gradient(self, upstream: Tensor) -> Tensor:
        (of_cos, of_sinc), g_q = self._differences(), exact_matmul(upstream, self.q)
        inner = of_cos * exact_matmul(ops.transpose(self.q), g_q) + of_sinc * exact_matmul(
            ops.transpose(self.omega_q), g_q
        )
        in_basis = exact_matmul(self.omega_q, inner + ops.transpose(inner)) + g_q * self.sinc
        return exact_matmul(in_basis, ops.transpose(self.q))

    def derivative(self, direction: Tensor) -> Tensor:
        """How the rotation changes along a direction. This is the transpose of `gradient`."""
        (of_cos, of_sinc), d_q = self._differences(), exact_matmul(direction, self.q)
        inner = exact_matmul(ops.transpose(self.omega_q), d_q)
        inner = inner + ops.transpose(inner)
        in_basis = exact_matmul(self.q, of_cos * inner) + exact_matmul(self.omega_q, of_sinc * inner) + d_q * self.sinc
        return exact_matmul(in_basis, ops.transpose(self.q))


def retract(omega: Tensor, retraction: Retraction) -> Tensor:
    """The rotation for the skew matrix `omega`, computed in float64 where the backend has it."""

    def rotation(omega: Tensor, q: Tensor) -> Tensor:
        return _Spectrum(omega, q, retraction).rotation()

    def gradient(omega: Tensor, q: Tensor, upstream: Tensor) -> Tensor:
        return _Spectrum(omega, q, retraction).gradient(upstream)

    def second_gradients(point: Tensors, direction: Tensor) -> list[Tensor | None]:
        """Only a Hessian for the recurrent weights needs the first of these. It is a central difference."""
        omega, q, upstream = point
        step = ops.stop_gradient(1e-3 / (ops.sqrt(ops.sum(ops.square(direction))) + 1e-20))
        moved = omega + step * direction, omega - step * direction
        ahead, behind = (gradient(near, _eigenvectors(near), upstream) for near in moved)
        return [(ahead - behind) / (2 * step), None, _Spectrum(omega, q, retraction).derivative(direction)]

    def gradients(point: Tensors, upstream: Tensor) -> list[Tensor | None]:
        return [seam.with_gradient(gradient, second_gradients, *point, upstream), None]

    precise = widened(omega)
    return ops.cast(seam.with_gradient(rotation, gradients, precise, _eigenvectors(precise)), omega.dtype)
