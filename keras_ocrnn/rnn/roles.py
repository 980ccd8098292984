"""How a cell with a finite `memory` shares its units among five roles, and how each role starts and learns.

Units pair up as planes, which W turns. In the order of the state:

- keepers are linear and slow, with angles all around the circle. They hold a sequence itself for long.
- resonators are linear and quick: a bank of band-pass filters.
- rectifiers are quick too, and pass through a leaky ReLU6 inside the loop.
- averagers rectify a mix of the input and the units above, and smooth the result over time. They
  measure how much of something there has been.
- smoothers do the same without rectifying. They follow a signal's level.

Averagers and smoothers feed nothing back. The numbers were chosen on the validation data of `models/series.py`
and on the copying task. A cell stores its weights relative to them, so saved models depend on every one.
"""

import enum
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.initializers import BlockDiagonal
from keras_ocrnn.orthogonal.retractions import RETRACTIONS


class Role(enum.IntEnum):
    KEEPER = 0
    RESONATOR = 1
    RECTIFIER = 2
    AVERAGER = 3
    SMOOTHER = 4


class Range(NamedTuple):
    low: float
    high: float


class Settings(NamedTuple):
    """The numbers of one role. An optimiser moves each weight by about its learning rate, so speeds set the pace.

    Attributes:
        time_constants: The first ones, in steps; the keepers' are multiples of `memory`. The cell shortens all of
            them to below `memory`.
        time_speed: E-folds of a time constant per stored unit.
        first_gain: For a unit that feeds back, it multiplies the gain at which white noise leaves the unit as
            large as its input.
        gain_speed: E-folds of a gain per stored unit.
        leak: The activation's slope outside 0 to 6. At 1 the unit is linear.
        state_gain: A fixed factor on what W brings from the other units.
    """

    time_constants: Range
    time_speed: float
    first_gain: float
    gain_speed: float
    leak: float
    state_gain: float = 1


# Keepers and averagers start quiet, and grow fast where they help. Averagers that start loud, or that
# lengthen as fast as the others, learn the training set by heart.
_SETTINGS = {
    Role.KEEPER: Settings(Range(1, 9), time_speed=3, first_gain=0.3, gain_speed=25, leak=1),
    Role.RESONATOR: Settings(Range(5, 50), time_speed=6, first_gain=0.75, gain_speed=3, leak=1),
    Role.RECTIFIER: Settings(Range(2, 30), time_speed=6, first_gain=0.4, gain_speed=3, leak=0.75),
    Role.AVERAGER: Settings(Range(20, 80), time_speed=1.5, first_gain=0.2, gain_speed=8, leak=0, state_gain=15),
    Role.SMOOTHER: Settings(Range(10, 30), time_speed=1, first_gain=1.5, gain_speed=1, leak=1),
}
# In radians per step. Slower resonators would magnify a signal's level, which is often what differs in new data.
_ANGLES = {Role.RESONATOR: Range(0.125, 3.1), Role.RECTIFIER: Range(0.125, 1.5)}
# The angles of the planes that feed nothing back only shape how W joins the other units to them.
_OTHER_ANGLES = Range(0.01, 1.5)
# The typical angle, times √units, by which W at first turns a quick unit towards one that feeds nothing back.
_COUPLING = 0.2
# Radians per stored unit of Ω. An error in a plane's angle adds up for as long as the plane remembers,
# and whatever joins a keeper to a quick unit drains it.
_QUICK_SPEED = 2.0
_KEEPER_SPEED = 0.04
_DRAIN_SPEED = 0.003


def assign_roles(units: int) -> np.ndarray:
    """The `Role` of each unit. A unit without a partner averages, unless it is the only one."""
    planes = units // 2
    keepers, resonators, averagers, smoothers = planes // 4, (planes + 1) // 4, (planes + 2) // 4, planes // 8
    rectifiers = planes - keepers - resonators - averagers - smoothers
    counts = 2 * np.array([keepers, resonators, rectifiers, averagers, smoothers])
    counts[Role.AVERAGER if planes else Role.RECTIFIER] += units % 2
    return np.repeat(list(Role), counts)


def per_unit(roles: np.ndarray, number: Callable[[Settings], float]) -> np.ndarray:
    """One of the `Settings`, for each unit."""
    return np.array([number(_SETTINGS[role]) for role in Role], float)[roles]


def feeds_back(roles: np.ndarray) -> np.ndarray:
    """For each unit, whether W reads it. Those units come first."""
    return roles < Role.AVERAGER


def _for_each_plane(units: np.ndarray, values: Range) -> np.ndarray:
    """Values for the planes of the marked `units`, evenly spaced in their logarithm."""
    planes = math.ceil(np.count_nonzero(units) / 2)
    return np.sqrt([values.low * values.high]) if planes == 1 else np.geomspace(values.low, values.high, planes)


def initial_time_constants(roles: np.ndarray, memory: float) -> np.ndarray:
    """One for each unit, the same within a plane, in an order that has nothing to do with the angles'."""
    times = np.empty(len(roles))
    for role, settings in _SETTINGS.items():
        by_plane = _for_each_plane(roles == role, settings.time_constants) * (memory if role == Role.KEEPER else 1)
        golden_order = np.argsort(np.arange(len(by_plane)) * (math.sqrt(5) - 1) / 2 % 1)
        times[roles == role] = np.repeat(by_plane[golden_order], 2)[: np.count_nonzero(roles == role)]
    return times


def _initial_angles(roles: np.ndarray) -> np.ndarray:
    """One for each unit, from 0 to π."""
    keepers = np.count_nonzero(roles == Role.KEEPER) // 2
    by_plane = [(np.arange(keepers) + 0.5) * np.pi / max(keepers, 1)]
    by_plane += [_for_each_plane(roles == role, values) for role, values in _ANGLES.items()]
    by_plane += [_for_each_plane(~feeds_back(roles), _OTHER_ANGLES)]
    return np.repeat(np.concatenate(by_plane), 2)[: len(roles)]


def initial_signs(roles: np.ndarray) -> np.ndarray:
    """The diagonal of D, which gives the half turn of the planes that turn by more than 90°."""
    return np.where(_initial_angles(roles) > np.pi / 2, -1.0, 1.0)


def radians_per_unit(roles: np.ndarray) -> np.ndarray:
    """How fast each entry of Ω's upper triangle learns."""
    keeper = roles == Role.KEEPER
    # A step in every entry turns a wide W further than a narrow one.
    quick = _QUICK_SPEED * min(1, math.sqrt(64 / len(roles)))
    speeds = np.where(keeper[:, None], np.where(keeper, _KEEPER_SPEED, _DRAIN_SPEED), quick)
    return speeds[np.triu_indices(len(roles), 1)]


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class RoleInitializer(keras.initializers.Initializer):
    """The Ω that gives each plane its role's angle, and at random joins the quick units to those after them.

    Args:
        retraction: The cell's map from Ω to a rotation.
        seed: An integer that makes the draw repeatable.
    """

    def __init__(self, retraction: str, seed: int | None = None) -> None:
        self.retraction = retraction
        self.seed = seed

    def __call__(self, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        units, retraction = shape[0], RETRACTIONS[self.retraction]
        roles = assign_roles(units)
        generator = np.random.default_rng(random.getrandbits(64) if self.seed is None else self.seed)
        quick = np.isin(roles, (Role.RESONATOR, Role.RECTIFIER))
        spread = _COUPLING / math.sqrt(units) / abs(float(retraction.slope(np, 0.0)))
        upper = generator.normal(0, spread, shape) * np.outer(quick, ~feeds_back(roles))

        rows = np.arange(0, units - 1, 2)
        angles = _initial_angles(roles)[rows]
        largest = BlockDiagonal(self.retraction).max_angle
        upper[rows, rows + 1] = retraction.singular_value(np.minimum(np.minimum(angles, np.pi - angles), largest))
        return keras.ops.convert_to_tensor(upper - upper.T, dtype or keras.config.floatx())

    def get_config(self) -> dict[str, str | int | None]:
        return {"retraction": self.retraction, "seed": self.seed}
