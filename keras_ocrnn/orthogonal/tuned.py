"""W = R(Ω) B and its gradient, by the CPU kernels."""

from typing import NamedTuple

import numpy as np

from keras_ocrnn.native.matmul import product
from keras_ocrnn.orthogonal import base_point, schur
from keras_ocrnn.orthogonal.retractions import Retraction


class _Built(NamedTuple):
    """W, what its gradient needs, and the bytes of the weights that it was built from."""

    upper_bytes: bytes
    base_bytes: bytes
    factors: schur.Factors
    base: np.ndarray
    matrix: np.ndarray


def _times(matrix: np.ndarray, base: np.ndarray) -> np.ndarray:
    return matrix * base if base.ndim == 1 else product(matrix, base)


class TunedRetraction:
    """Works on NumPy arrays. Ω's upper triangle is `scale * upper`."""

    def __init__(self, retraction: Retraction, scale: np.ndarray) -> None:
        self.retraction = retraction
        self.scale = scale.astype(np.float32)
        self._last: _Built | None = None

    def _build(self, upper: np.ndarray, stored_base: np.ndarray) -> _Built:
        """The last result is reused for equal weights: in the backward pass, and in `predict`'s next batch."""
        upper_bytes, base_bytes, last = upper.tobytes(), stored_base.tobytes(), self._last
        if last is not None and last.base_bytes == base_bytes:
            if last.upper_bytes == upper_bytes:
                return last
            base = last.base
        else:
            base = base_point.nearest_in_numpy(stored_base)
        factors = schur.factorize(upper * self.scale, len(base), self.retraction)
        self._last = built = _Built(upper_bytes, base_bytes, factors, base, _times(factors.rotation, base))
        return built

    def matrix(self, upper: np.ndarray, base: np.ndarray) -> np.ndarray:
        """W. The caller must not write to it."""
        return self._build(upper, base).matrix

    def gradient(self, upper: np.ndarray, base: np.ndarray, upstream: np.ndarray) -> np.ndarray:
        """The gradient for `upper`, from that for W."""
        built = self._build(upper, base)
        return schur.gradient(_times(upstream, built.base.T), built.factors, self.retraction) * self.scale
