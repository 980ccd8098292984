"""The penalty that keeps projection vectors orthogonal."""

import math
from typing import Any

import keras
from keras import ops

# The loss's pull on each of the M²/2 angles falls about as 1/M, and the penalty has to outweigh it.
_DEFAULT_TOTAL = 0.1


@ops.custom_gradient
def _sum_of_cosines(u: Any) -> Any:
    """With a gradient of one product, where automatic differentiation makes two."""
    gram = ops.matmul(ops.transpose(u), u)
    eye = ops.eye(u.shape[1], dtype=gram.dtype)
    inverse = ops.rsqrt(ops.sum(gram * eye, 0) + 1e-20)
    slopes = ops.sign(gram) * (1 - eye) * ops.outer(inverse, inverse)
    sums = ops.sum(slopes * gram, 0)

    def gradient(*args: Any, upstream: Any = None) -> Any:
        upstream = args[0] if upstream is None else upstream
        return ops.matmul(u, upstream * (slopes - eye * (sums * inverse * inverse)))

    return ops.sum(sums) / 2, gradient


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class OrthogonalPenalty(keras.Regularizer):
    """`weight` times the sum of |cos| over all pairs of a kernel's M output vectors.

    Args:
        weight: The factor β, against a loss that is a mean over the batch. Defaults to 0.1 / M.

    Example:

    ```python
    keras.layers.Dense(200, kernel_regularizer=ko.OrthogonalPenalty())
    ```
    """

    def __init__(self, weight: float | None = None) -> None:
        if weight is not None and not 0 <= weight < math.inf:
            raise ValueError(f"Argument `weight` must be finite and zero or more. Received: weight={weight!r}")
        self.weight = weight

    def __call__(self, kernel: Any) -> Any:
        count = kernel.shape[-1]
        weight = _DEFAULT_TOTAL / count if self.weight is None else self.weight
        return weight * _sum_of_cosines(ops.reshape(ops.convert_to_tensor(kernel), (-1, count)))

    def get_config(self) -> dict[str, Any]:
        return {"weight": self.weight}
