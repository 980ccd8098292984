"""The cells' arguments: their checks, and what `"auto"` stands for."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Literal

import keras

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.initializers import BlockDiagonal
from keras_ocrnn.rnn import activations
from keras_ocrnn.rnn.activations import Activation, LeakyReLU6, NonPositive, modrelu
from keras_ocrnn.rnn.forgetting import Forgetting
from keras_ocrnn.rnn.roles import RoleInitializer

MAX_UNITS = 8192
DEFAULT_MEMORY = 2000
# Beyond this, what a step forgets nears the rounding of W in float32, and the state could grow.
MAX_MEMORY = 100_000

type Memory = float | Literal["lossless"]
# What `keras.initializers.get` and its like take: a name, a config, or the object itself.
type Identifier = str | dict[str, object] | Callable[..., object] | None


@dataclasses.dataclass
class DependentArguments:
    """The arguments whose `"auto"` depends on `memory`, as they were given. A lossless cell has no `forgetting`."""

    activation: Identifier
    recurrent_initializer: Identifier
    bias_constraint: Identifier

    def activation_for(self, forgetting: Forgetting | None) -> Activation:
        if self.activation != "auto":
            return activations.get(self.activation)
        return LeakyReLU6(forgetting.leaks) if forgetting else modrelu

    def initializer_for(self, forgetting: Forgetting | None, retraction: str, update: str) -> keras.Initializer:
        if self.recurrent_initializer == "auto" and forgetting:
            return RoleInitializer(retraction)
        if self.recurrent_initializer in ("auto", "block_diagonal"):
            # The coordinate rule needs ‖Ω‖ ≤ 1, which eq. 2.26 gives.
            return BlockDiagonal(retraction if update == "exact" else "cayley")
        return keras.initializers.get(self.recurrent_initializer)

    def bias_constraint_for(self, activation: Activation) -> keras.constraints.Constraint | None:
        if self.bias_constraint != "auto":
            return keras.constraints.get(self.bias_constraint)
        return NonPositive() if activation is modrelu else None


def recurrence_dtype(layer: keras.Layer) -> str:
    return "float64" if layer.variable_dtype == "float64" else "float32"


def _is_between(value: object, kind: type, low: float, high: float) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high  # type: ignore[operator]


def checked_integer(name: str, value: int, low: int, high: int) -> int:
    if not _is_between(value, numbers.Integral, low, high):
        raise ValueError(f"Argument `{name}` must be an integer from {low} to {high}. Received: {name}={value!r}")
    return int(value)


def checked_fraction(name: str, value: float) -> float:
    if not _is_between(value, numbers.Real, 0, 1):
        raise ValueError(f"Argument `{name}` must be a number from 0 to 1. Received: {name}={value!r}")
    return float(value)


def checked_even_units(units: int) -> int:
    if checked_integer("units", units, 1, MAX_UNITS) % 2:
        raise ValueError(f"Argument `units` must be even, because a plane has two. Received: units={units!r}")
    return int(units)


def checked_finite_memory(memory: float) -> float:
    if not _is_between(memory, numbers.Real, 1, MAX_MEMORY):
        raise ValueError(
            f"Argument `memory` must be a number of steps from 1 to {MAX_MEMORY:,}. Received: memory={memory!r}"
        )
    return int(memory) if memory == int(memory) else float(memory)


def checked_memory(memory: Memory | None, update: str) -> Memory:
    """`memory`, with the default in place of `None`."""
    if memory == "lossless" or (memory is None and update == "coordinate"):
        return "lossless"
    if memory is None:
        return DEFAULT_MEMORY
    if not _is_between(memory, numbers.Real, 1, MAX_MEMORY):
        raise ValueError(
            f'Argument `memory` must be a number of steps from 1 to {MAX_MEMORY:,}, or "lossless". '
            f"Received: memory={memory!r}"
        )
    if update == "coordinate":
        raise ValueError(
            'Argument `memory` must be "lossless" with `update="coordinate"`, under which W drifts and no time '
            f"constant holds. Received: memory={memory!r}"
        )
    return checked_finite_memory(memory)


def as_initializer(initial: Callable[[], Tensor]) -> Callable[..., Tensor]:
    """For `add_weight`, from a function that gives a weight's first value."""
    return lambda shape, dtype=None: keras.ops.cast(initial(), dtype)
