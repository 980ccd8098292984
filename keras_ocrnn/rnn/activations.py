"""modReLU and the constraint that keeps it continuous, and two variants of ReLU."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_ocrnn.native.tensor import Tensor

FADE = 0.9

type Activation = Callable[..., Tensor]


def modrelu(z: Tensor, bias: Tensor) -> Tensor:
    """`sign(z) * relu(abs(z) + bias)`, eq. 2.25 of Zhu's thesis.

    At z = 0 the value is 0, and the slope is 0 for a negative bias and 1 otherwise.
    """
    z = ops.convert_to_tensor(z)
    bias = ops.cast(bias, z.dtype)
    return ops.where(ops.abs(z) < -bias, ops.zeros((), z.dtype), z + ops.stop_gradient(ops.sign(z)) * bias)


@keras.saving.register_keras_serializable(package="keras_ocrnn")
def fading_relu(z: Tensor) -> Tensor:
    """`0.9 * relu(z)`. In a lossless cell, it shrinks the trace of any past input by a tenth at each step."""
    return FADE * ops.relu(z)


class LeakyReLU6:
    """`leak * z + (1 - leak) * relu6(z)`, with a leak from 0 to 1 for each unit.

    The bend at 6 keeps a signal that is louder than any in training from outweighing all others.
    """

    BEND = 6.0

    def __init__(self, leaks: np.ndarray) -> None:
        self.leaks = leaks

    def __call__(self, z: Tensor) -> Tensor:
        leaks = ops.convert_to_tensor(self.leaks, keras.backend.standardize_dtype(z.dtype))
        return leaks * z + (1 - leaks) * ops.relu6(z)


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class NonPositive(keras.constraints.Constraint):
    """Keeps weights at or below zero."""

    def __call__(self, w: Tensor) -> Tensor:
        return ops.minimum(w, 0)


_BY_NAME: dict[str, Activation] = {"modrelu": modrelu, "fading_relu": fading_relu}


def get(identifier: object) -> Activation:
    """As `keras.activations.get`, which knows only Keras's own names."""
    if isinstance(identifier, str) and identifier in _BY_NAME:
        return _BY_NAME[identifier]
    return keras.activations.get(identifier)


def serialize(activation: Activation) -> object:
    """The form that a cell's config holds."""
    if isinstance(activation, LeakyReLU6):
        return "auto"
    return "modrelu" if activation is modrelu else keras.activations.serialize(activation)
