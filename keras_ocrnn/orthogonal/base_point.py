"""The base point B of W = R(Ω) B: an orthogonal matrix, or a vector of ±1 that stands for a diagonal one.

B is stored as a weight, and users do arithmetic on weights: they average snapshots, add noise, or
round them. So W is built from the orthogonal matrix nearest to the stored one.
"""

import numpy as np
from keras import ops

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.spectral import orthogonalized

# A matrix counts as orthogonal while no entry of BᵀB − I is larger than this. Rounding to float32 stays below it.
_TOLERANCE = 2e-6
_STEPS = 30  # Each makes a small singular value half as large again.


def nearest(stored: Tensor) -> Tensor:
    """The nearest base point, in `keras.ops`."""
    if len(stored.shape) == 1:
        return ops.where(stored < 0, -ops.ones_like(stored), ops.ones_like(stored))

    def polar_factor() -> Tensor:
        # Newton-Schulz steps need only products. They start from singular values of at most 1.
        start = stored / (ops.sqrt(ops.sum(ops.square(stored))) + 1e-30)
        near = ops.fori_loop(0, _STEPS, lambda _, b: 1.5 * b - 0.5 * b @ (ops.transpose(b) @ b), start)
        return orthogonalized(near)

    error = ops.max(ops.abs(ops.transpose(stored) @ stored - ops.eye(stored.shape[0], dtype=stored.dtype)))
    return ops.stop_gradient(ops.cond(error > _TOLERANCE, polar_factor, lambda: stored))


def nearest_in_numpy(stored: np.ndarray) -> np.ndarray:
    """The nearest base point as a new array, which is a vector if the matrix is diagonal."""
    from keras_ocrnn.native.matmul import product

    if stored.ndim == 2 and np.count_nonzero(stored) == len(stored) and stored.diagonal().all():
        stored = stored.diagonal()
    if stored.ndim == 1:
        return np.where(stored < 0, -1, 1).astype(stored.dtype)
    if np.abs(product(stored.T, stored) - np.eye(len(stored))).max() > _TOLERANCE:
        left, _, right = np.linalg.svd(stored)
        return product(left, right)
    return stored.copy()
