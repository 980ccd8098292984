"""From a layer's weights to the angle and the retention of each plane.

Units 2k and 2k + 1 are the real and the imaginary part of plane k, which a step multiplies by
`retention * exp(i * angle)`. The tensors here may have any leading axes.
"""

import dataclasses
import math
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.retention import Retention

type _Ends = float | list[float]

# The rows of an origin and of its shifts.
TIME, ANGLE = range(2)
# How far a shift of 1 moves a logit and an angle. Saved weights depend on these numbers.
TIME_SPEED = 5.0
ANGLE_SPEED = 3.0
# A plane with a longer first time constant has a narrower resonance, so its angle moves more slowly.
FULL_SPEED_TIME_CONSTANT = 30.0


def _for_both_units(by_plane: Tensor, first_sign: float = 1.0) -> Tensor:
    pairs = ops.stack([by_plane * first_sign, by_plane], -1)
    return ops.reshape(pairs, (*ops.shape(by_plane)[:-1], 2 * by_plane.shape[-1]))


def swap_pairs(state: Tensor) -> Tensor:
    """Each unit's partner in its plane."""
    shape = ops.shape(state)
    return ops.reshape(ops.flip(ops.reshape(state, (-1, state.shape[-1] // 2, 2)), 2), shape)


@dataclasses.dataclass(frozen=True)
class BlockMatrix:
    """A matrix of 2 x 2 blocks on its diagonal, for which `state @ matrix` costs n and not n²."""

    own: Tensor  # The factor on each unit's own value.
    partner: Tensor  # The factor on the other unit of its plane.

    @property
    def shape(self) -> tuple[int, int]:
        return self.own.shape[-1], self.own.shape[-1]

    def __rmatmul__(self, state: Tensor) -> Tensor:
        return state * self.own + swap_pairs(state) * self.partner


class Planes(NamedTuple):
    """What one step does to each plane."""

    decay_rates: Tensor  # 1 / time constant
    angles: Tensor

    def matrix(self) -> BlockMatrix:
        retention = ops.exp(-self.decay_rates)
        return BlockMatrix(
            _for_both_units(retention * ops.cos(self.angles)),
            _for_both_units(retention * ops.sin(self.angles), -1.0),
        )

    def gains(self) -> Tensor:
        """`sqrt(1 - retention²)` for each unit: the factor on its input that passes white noise at its own size."""
        return _for_both_units(ops.sqrt(-ops.expm1(-2 * self.decay_rates)))

    def time_constants(self) -> Tensor:
        """One for each unit."""
        return _for_both_units(1 / self.decay_rates)


def _angle_speeds(origin: Tensor) -> Tensor:
    first_rates = ops.exp(-origin[..., TIME, :])
    return ops.minimum(first_rates * (ANGLE_SPEED * FULL_SPEED_TIME_CONSTANT), ANGLE_SPEED)


def planes_from(origin: Tensor, shifts: Tensor, memory: float) -> Planes:
    """The planes, from where they started and the learned changes. Both are `(..., 2, planes)`."""
    logits = origin[..., TIME, :] + shifts[..., TIME, :] * TIME_SPEED
    angles = origin[..., ANGLE, :] + shifts[..., ANGLE, :] * _angle_speeds(origin)
    return Planes(Retention(memory).decay_rates(logits), angles)


def draw_origin(time_constants: keras.Initializer, angles: keras.Initializer, shape: tuple[int, ...]) -> Tensor:
    """The origin of planes that start as these initializers say. `shape` ends with the number of planes."""
    # A draw at or below zero is a plane that keeps nothing, which a twentieth of a step is too.
    return ops.stack([Retention.logits(ops.maximum(time_constants(shape), 0.05)), angles(shape)], -2)


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class LogSpaced(keras.initializers.Initializer):
    """Values from `low` to `high` along the last axis, evenly spaced in their logarithm.

    Args:
        low: The lower end, above zero. For a `RotationStack` it may be a list, with one for each block.
        high: The upper end, likewise.
        scattered: Whether to put them in a fixed order that has nothing to do with their size.

    Example:

    ```python
    ko.RotationStack(64, time_constant_initializer=ko.LogSpaced(10, 1000, scattered=True))
    ```
    """

    def __init__(self, low: _Ends, high: _Ends, scattered: bool = False) -> None:
        if not np.all(np.greater(low, 0) & np.less_equal(low, high) & np.isfinite(high)):
            raise ValueError(f"Expected 0 < `low` <= `high`. Received: low={low}, high={high}")
        self.low, self.high, self.scattered = np.array(low, float), np.array(high, float), scattered

    def __call__(self, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        count = shape[-1]
        places = np.arange(count)
        if self.scattered:
            places = np.argsort(np.argsort((places * (math.sqrt(5) - 1) / 2 + 0.3) % 1))
        if any(ends.shape not in ((), tuple(shape[:-1])) for ends in (self.low, self.high)):
            raise ValueError(
                f"A list of ends needs one for each block. Received: {self.get_config()} for shape {shape}"
            )
        values = self.low[..., None] * (self.high / self.low)[..., None] ** ((places + 0.5) / count)
        return ops.convert_to_tensor(np.broadcast_to(values, shape), dtype or keras.config.floatx())

    def get_config(self) -> dict[str, _Ends | bool]:
        return {"low": self.low.tolist(), "high": self.high.tolist(), "scattered": self.scattered}


def time_constant_initializer_for(identifier: object) -> keras.Initializer:
    return LogSpaced(1, 24, scattered=True) if identifier == "auto" else keras.initializers.get(identifier)


def angle_initializer_for(identifier: object) -> keras.Initializer:
    return LogSpaced(0.04, math.pi) if identifier == "auto" else keras.initializers.get(identifier)
