"""The base point B of W = R(Ω) B: an orthogonal matrix, or a vector of ±1 that stands for a diagonal one.

B is stored as a weight, and users do arithmetic on weights: they average snapshots, add noise, or
round them. So W is built from the orthogonal matrix nearest to the stored one.
"""

from keras import ops

from keras_ocrnn.native.seam import exact_matmul
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.spectral import orthogonalized

# A matrix counts as orthogonal while no entry of BᵀB − I is larger than this. Rounding to float32 stays below it.
TOLERANCE = 2e-6
STEPS = 30  # Each makes a small singular value half as large again.


def newton_step(matrix: Tensor) -> Tensor:
    """One Newton-Schulz step towards the nearest orthogonal matrix."""
    return 1.5 * matrix - 0.5 * exact_matmul(matrix, exact_matmul(ops.transpose(matrix), matrix))


def nearest(stored: Tensor) -> Tensor:
    """The nearest base point, in `keras.ops`."""
    if len(stored.shape) == 1:
        return ops.where(stored < 0, -ops.ones_like(stored), ops.ones_like(stored))

    def polar_factor() -> Tensor:
        # Newton-Schulz steps need only products. They start from singular values of at most 1.
        start = stored / (ops.sqrt(ops.sum(ops.square(stored))) + 1e-30)
        near = ops.fori_loop(0, STEPS, lambda _, b: newton_step(b), start)
        return orthogonalized(near)

    error = ops.max(ops.abs(exact_matmul(ops.transpose(stored), stored) - ops.eye(stored.shape[0], dtype=stored.dtype)))
    return ops.stop_gradient(ops.cond(error > TOLERANCE, polar_factor, lambda: stored))
