"""From the stored weights to W = R(Ω) D, on either path."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_ocrnn.native.choice import tuned_here
from keras_ocrnn.orthogonal import spectral
from keras_ocrnn.orthogonal.retractions import Retraction

if TYPE_CHECKING:
    from keras_ocrnn.orthogonal.schur import Factors

# Radians of rotation per stored unit, near Ω = 0. An optimiser such as Adam moves every weight by
# about its learning rate, and W is applied once per time step, so W must move more slowly than the
# rest. Saved weights depend on this number.
RADIANS_PER_UNIT = 0.2


class Parametrization:
    """One layer's map from Ω's stored upper triangle, and D's diagonal, to W."""

    def __init__(self, retraction: Retraction) -> None:
        self.retraction = retraction
        self.scale = RADIANS_PER_UNIT / abs(float(retraction.slope(np, 0.0)))
        self._last: tuple[bytes, Factors] | None = None

    def pack(self, omega: Any) -> Any:
        """The stored form of Ω, of which only the strict upper triangle is read."""
        positions = np.flatnonzero(~np.tri(omega.shape[0], dtype=bool))
        return keras.ops.take(keras.ops.ravel(omega), positions) / self.scale

    def skew(self, stored: Any, n: int) -> Any:
        """Ω."""
        return spectral.skew(stored * self.scale, n)

    def portable(self, stored: Any, signs: Any) -> Any:
        """W, in `keras.ops`."""
        return spectral.retract(self.skew(stored, signs.shape[0]), self.retraction) * signs

    def factors(self, stored: np.ndarray, signs: np.ndarray) -> "Factors":
        """W, in NumPy. It is remembered for the backward pass, and for `predict`'s next batch."""
        from keras_ocrnn.orthogonal import schur

        key, last = stored.tobytes() + signs.tobytes(), self._last
        if last is None or last[0] != key:
            self._last = last = key, schur.factorize(stored, signs, self.retraction, self.scale)
        return last[1]

    def gradient(self, stored: np.ndarray, signs: np.ndarray, upstream: np.ndarray) -> np.ndarray:
        """The gradient for `stored` from that for W, in NumPy."""
        from keras_ocrnn.orthogonal import schur

        return schur.gradient(upstream, self.factors(stored, signs), signs, self.retraction, self.scale)

    def __call__(self, stored: Any, signs: Any) -> Any:
        """W, by the fastest path that is safe here."""
        if keras.backend.standardize_dtype(stored.dtype) != "float32" or not tuned_here():
            return self.portable(stored, signs)
        from keras_ocrnn.native import bridge

        return bridge.apply(
            lambda stored, signs: [self.factors(stored, signs).matrix.copy()],
            lambda stored, signs, _, upstream: [self.gradient(stored, signs, upstream)],
            lambda stored, signs: [self.portable(stored, signs)],
            inputs=[stored],
            constants=[signs],
            shapes=[(signs.shape[0],) * 2],
        )[0]
