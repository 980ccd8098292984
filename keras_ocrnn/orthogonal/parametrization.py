"""From the stored weights to W = R(Ω) B, on either path.

The base point B is an orthogonal matrix, or a vector that stands for the diagonal matrix D.
"""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_ocrnn.native.choice import tuned_here
from keras_ocrnn.orthogonal import spectral
from keras_ocrnn.orthogonal.retractions import Retraction

# Radians of rotation per stored unit, near Ω = 0. An optimiser such as Adam moves every weight by
# about its learning rate, and W is applied once per time step, so W must move more slowly than the
# rest. Saved weights depend on this number.
RADIANS_PER_UNIT = 0.2


class _Built(NamedTuple):
    key: tuple[bytes, bytes]
    factors: Any
    base: np.ndarray  # A vector if B is diagonal.
    matrix: np.ndarray


def _times(matrix: np.ndarray, base: np.ndarray) -> np.ndarray:
    from keras_ocrnn.native.matmul import product

    return matrix * base if base.ndim == 1 else product(matrix, base)


class Parametrization:
    """One layer's map from Ω's stored upper triangle and the base point to W."""

    def __init__(self, retraction: Retraction) -> None:
        self.retraction = retraction
        self.scale = RADIANS_PER_UNIT / abs(float(retraction.slope(np, 0.0)))
        self._last: _Built | None = None

    def pack(self, omega: Any) -> Any:
        """The stored form of Ω, of which only the strict upper triangle is read."""
        positions = np.flatnonzero(~np.tri(omega.shape[0], dtype=bool))
        return keras.ops.take(keras.ops.ravel(omega), positions) / self.scale

    def skew(self, stored: Any, n: int) -> Any:
        """Ω."""
        return spectral.skew(stored * self.scale, n)

    def portable(self, stored: Any, base: Any) -> Any:
        """W, in `keras.ops`."""
        rotation = spectral.retract(self.skew(stored, base.shape[0]), self.retraction)
        return rotation * base if len(base.shape) == 1 else rotation @ base

    def _build(self, stored: np.ndarray, base: np.ndarray) -> _Built:
        """Remembered for the backward pass, and for `predict`'s next batch."""
        key, last = (stored.tobytes(), base.tobytes()), self._last
        if last is None or last.key != key:
            from keras_ocrnn.orthogonal import schur

            if last and last.key[1] == key[1]:
                base = last.base
            else:
                base = (
                    base.diagonal()
                    if base.ndim == 2 and np.count_nonzero(base) == len(base) and base.diagonal().all()
                    else base
                ).copy()
            factors = schur.factorize(stored, len(base), self.retraction, self.scale)
            self._last = last = _Built(key, factors, base, _times(factors.rotation, base))
        return last

    def matrix(self, stored: np.ndarray, base: np.ndarray) -> np.ndarray:
        """W, in NumPy. The caller must not write to it."""
        return self._build(stored, base).matrix

    def gradient(self, stored: np.ndarray, base: np.ndarray, upstream: np.ndarray) -> np.ndarray:
        """The gradient for `stored` from that for W, in NumPy."""
        from keras_ocrnn.orthogonal import schur

        built = self._build(stored, base)
        return schur.gradient(_times(upstream, built.base.T), built.factors, self.retraction, self.scale)

    def __call__(self, stored: Any, base: Any) -> Any:
        """W, by the fastest path that is safe here."""
        if keras.backend.standardize_dtype(stored.dtype) != "float32" or not tuned_here():
            return self.portable(stored, base)
        from keras_ocrnn.native import bridge

        return bridge.apply(
            lambda stored, base: [self.matrix(stored, base).copy()],
            lambda stored, base, _, upstream: [self.gradient(stored, base, upstream)],
            lambda stored, base: [self.portable(stored, base)],
            inputs=[stored],
            constants=[base],
            shapes=[(base.shape[0],) * 2],
        )[0]
