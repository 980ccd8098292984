"""modReLU and the constraint that keeps it continuous, and two variants of ReLU."""

import enum
from collections.abc import Callable
from typing import NamedTuple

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


class Kind(enum.IntEnum):
    """The activations that the kernels have."""

    MODRELU = 0
    TANH = 1
    TWO_SLOPES = 2  # One slope from zero to a bend and another outside: ReLU and its relatives, and the identity.


class Form(NamedTuple):
    """An activation as the kernels know it."""

    kind: Kind
    slope_outside: float | np.ndarray = 1.0  # One number, or one for each unit.
    slope_inside: float = 1.0  # It must be 1 if there is a bend.
    bend: float = np.inf

    def table(self, units: int) -> np.ndarray:
        """`(3, units)`: the two slopes and the bend."""
        table = np.empty((3, units), np.float32)
        table[0], table[1], table[2] = self.slope_outside, self.slope_inside, self.bend
        return table


_FORMS = (
    (modrelu, Form(Kind.MODRELU)),
    (keras.activations.tanh, Form(Kind.TANH)),
    (keras.activations.linear, Form(Kind.TWO_SLOPES)),
    (keras.activations.relu, Form(Kind.TWO_SLOPES, 0.0)),
    (fading_relu, Form(Kind.TWO_SLOPES, 0.0, FADE)),
)


def form_of(activation: Activation) -> Form | None:
    """`None` for one that the kernels do not have."""
    if type(activation) is LeakyReLU6:
        return Form(Kind.TWO_SLOPES, activation.leaks, bend=activation.BEND)
    return next((form for function, form in _FORMS if function is activation), None)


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
