"""The time constants and gains of a cell with a finite `memory`."""

import math
from typing import NamedTuple

import keras
import numpy as np
import scipy.special
from keras import ops

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.parametrization import AddWeight, read
from keras_ocrnn.rnn import roles
from keras_ocrnn.rnn.roles import Role
from keras_ocrnn.rnn.step import StepWeights

# Saved weights depend on these numbers. An optimiser moves every weight by about its learning rate, so
# the speeds say how many e-folds a stored unit is. Keepers and averagers start quiet, and grow fast
# where they help. Averagers that lengthen as fast as the others learn the training set by heart.
_TIME_SPEEDS = {Role.KEEPER: 3.0, Role.RESONATOR: 5.0, Role.RECTIFIER: 5.0, Role.AVERAGER: 2.5}
_GAIN_SPEEDS = {Role.KEEPER: 15.0, Role.RESONATOR: 3.0, Role.RECTIFIER: 3.0, Role.AVERAGER: 10.0}
# For a unit that feeds back, these multiply the gain at which white noise leaves it as large as its input.
_FIRST_GAINS = {Role.KEEPER: 0.3, Role.RESONATOR: 0.5, Role.RECTIFIER: 0.5, Role.AVERAGER: 0.05}
# How many times its first value a gain can reach.
_GAIN_REACH = 1000.0
# An averager's fixed factors before the activation. W joins it only weakly to the other units.
_AVERAGER_STATE_GAIN = 30.0
_AVERAGER_INPUT_GAIN = 2.0


class Shifts(NamedTuple):
    """Values of `Forgetting.time_shift` and `gain_shift`, or gradients for them."""

    time: Tensor
    gain: Tensor


def _sigmoid(logits: Tensor) -> Tensor:
    return scipy.special.expit(logits) if isinstance(logits, np.ndarray) else ops.sigmoid(logits)


class Forgetting:
    """Turns the thesis's step into one that forgets.

    Each unit keeps `retention = exp(-1 / time constant)` of the past at each step. A unit that feeds
    back is multiplied by it before W, and an averager smooths with it. No weights give a retention
    above `exp(-1 / memory)`, and W and the activation enlarge nothing, so the state is bounded.

    Args:
        units: The size of the state.
        memory: The longest time constant, in steps.
        dtype: The type of the recurrence.

    Attributes:
        sources: How many units, from the first, feed back.
        time_shift: `(units,)`, the learned change of each time constant's logarithm, over its speed.
        gain_shift: `(units,)`, the same for each gain.
    """

    def __init__(self, units: int, memory: float, dtype: str) -> None:
        self.dtype = dtype
        self.roles = roles.assign_roles(units)
        averages = self.roles == Role.AVERAGER
        self.sources = int(np.count_nonzero(~averages))
        self._averages = averages.astype(dtype)
        self._feeds_back = 1 - self._averages
        self._state_gains = np.where(averages, _AVERAGER_STATE_GAIN, 1).astype(dtype)
        self._ceiling = math.exp(-1 / memory)
        below_ceiling = np.exp(-1 / roles.initial_time_constants(self.roles, memory))
        self._first_logits = scipy.special.logit(below_ceiling).astype(dtype)
        noise_gains = np.where(averages, 1, np.sqrt(1 - (self._ceiling * below_ceiling) ** 2))
        self._largest_gains = (self._by_role(_FIRST_GAINS) * noise_gains * _GAIN_REACH).astype(dtype)
        self._time_speeds = self._by_role(_TIME_SPEEDS)
        self._gain_speeds = self._by_role(_GAIN_SPEEDS)

    def _by_role(self, values: dict[Role, float]) -> np.ndarray:
        return np.array([values[role] for role in Role], self.dtype)[self.roles]

    @property
    def linear_units(self) -> int:
        """How many units, from the first, the default activation leaves alone."""
        return int(np.count_nonzero(self.roles <= Role.RESONATOR))

    def add_weights(self, add_weight: AddWeight) -> None:
        """They start at zero, so weight decay pulls towards the first time constants and gains."""
        shape = self.roles.shape
        self.time_shift = add_weight("time_shift", shape, lambda: ops.zeros(shape))
        self.gain_shift = add_weight("gain_shift", shape, lambda: ops.zeros(shape))

    @property
    def weights(self) -> tuple[keras.Variable, ...]:
        return self.time_shift, self.gain_shift

    def shifts(self) -> Shifts:
        """The values of the two weights."""
        return Shifts(read(self.time_shift, self.dtype), read(self.gain_shift, self.dtype))

    def _time_logits(self, shifts: Shifts) -> Tensor:
        return shifts.time * self._time_speeds + self._first_logits

    def _retention(self, shifts: Shifts) -> Tensor:
        return _sigmoid(self._time_logits(shifts)) * self._ceiling

    def _gains(self, shifts: Shifts) -> Tensor:
        """They grow exponentially, until they near their reach."""
        return _sigmoid(shifts.gain * self._gain_speeds - math.log(_GAIN_REACH - 1)) * self._largest_gains

    def time_constants(self) -> Tensor:
        """`-1 / log(retention)`, without the rounding of a number so near to 1."""
        return 1 / (ops.softplus(-self._time_logits(self.shifts())) - math.log(self._ceiling))

    def gains(self) -> Tensor:
        """`(units,)`: the factor on an averager's output, and on any other unit's input and bias."""
        return self._gains(self.shifts())

    def _input_gains(self, gains: Tensor) -> Tensor:
        return gains * self._feeds_back + self._averages * _AVERAGER_INPUT_GAIN

    def apply(self, lossless: StepWeights, shifts: Shifts) -> StepWeights:
        """The record of the forgetting step from that of the thesis's, for tensors or NumPy arrays."""
        retention, gains = self._retention(shifts), self._gains(shifts)
        input_gains = self._input_gains(gains)
        return lossless._replace(
            kernel=lossless.kernel * input_gains,
            matrix=retention[: self.sources, None] * lossless.matrix[: self.sources] * self._state_gains,
            bias=None if lossless.bias is None else lossless.bias * input_gains,
            carry=retention * self._averages,
            inflow=(1 - retention) * gains * self._averages + self._feeds_back,
        )

    def gradients(self, lossless: StepWeights, shifts: Shifts, upstream: StepWeights) -> tuple[StepWeights, Shifts]:
        """The gradients for the arguments of `apply` from those for its result, in NumPy."""
        retention, gains, sources = self._retention(shifts), self._gains(shifts), self.sources
        input_gains = self._input_gains(gains)
        for_product = upstream.matrix * self._state_gains
        for_matrix = np.zeros_like(lossless.matrix)
        for_matrix[:sources] = retention[:sources, None] * for_product

        # The averagers' part first, and then that of the units before them.
        for_retention = upstream.carry - upstream.inflow * gains
        for_gains = upstream.inflow * (1 - retention)
        for_retention[:sources] = np.einsum("ij,ij->i", for_product, lossless.matrix[:sources])
        for_gains[:sources] = np.einsum("ij,ij->j", upstream.kernel, lossless.kernel)[:sources]
        if lossless.bias is not None:
            for_gains[:sources] += (upstream.bias * lossless.bias)[:sources]
        return (
            lossless._replace(
                kernel=upstream.kernel * input_gains, matrix=for_matrix, bias=upstream.bias * input_gains
            ),
            Shifts(
                time=for_retention * retention * (1 - retention / self._ceiling) * self._time_speeds,
                gain=for_gains * gains * (1 - gains / self._largest_gains) * self._gain_speeds,
            ),
        )

    def state_dropout_mask(self, scaled: Tensor) -> Tensor:
        """Zeros and ones, from a mask scaled by `1 / (1 - rate)`, under which kept units would grow at every step."""
        return ops.cast(ops.logical_or(scaled > 0, self._averages > 0), self.dtype)
