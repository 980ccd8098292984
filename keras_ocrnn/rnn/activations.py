"""modReLU, the constraint that keeps it continuous, and a ReLU that forgets."""

from typing import Any

import keras
from keras import ops

FADE = 0.9


def modrelu(z: Any, bias: Any) -> Any:
    """`sign(z) * relu(abs(z) + bias)`, eq. 2.25 of Zhu's thesis.

    At z = 0 the value is 0, and the slope is 0 for a negative bias and 1 otherwise.
    """
    z = ops.convert_to_tensor(z)
    bias = ops.cast(bias, z.dtype)
    return ops.where(ops.abs(z) < -bias, ops.zeros((), z.dtype), z + ops.stop_gradient(ops.sign(z)) * bias)


@keras.saving.register_keras_serializable(package="keras_ocrnn")
def fading_relu(z: Any) -> Any:
    """`0.9 * relu(z)`, for streams much longer than the sequences of training.

    With an orthogonal W, the trace of any past input shrinks by a tenth or more at each step. So
    the state is bounded, and after some tens of steps it no longer depends on the length.
    """
    return FADE * ops.relu(z)


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class NonPositive(keras.constraints.Constraint):
    """Keeps weights at or below zero."""

    def __call__(self, w: Any) -> Any:
        return ops.minimum(w, 0)
