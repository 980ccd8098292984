"""The time constants and gains of a cell with a finite `memory`."""

import math
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.parametrization import AddWeight, read
from keras_ocrnn.rnn import roles
from keras_ocrnn.rnn.retention import Retention

# How many times its first value a gain can reach. Saved weights depend on this number.
_GAIN_REACH = 10_000.0
TIME, GAIN = range(2)  # The rows of `Forgetting.shifts`.
# The rows of `Forgetting.constants`. The first two each begin a pair, for the time constant and for the gain.
SPEED, FIRST_LOGIT, LARGEST_GAIN, STATE_GAIN = 0, 2, 4, 5


class Prepared(NamedTuple):
    """The tensors of `StepWeights`."""

    kernel: Tensor
    matrix: Tensor
    carry: Tensor
    inflow: Tensor
    bias: Tensor | None = None


class Forgetting:
    """Turns the thesis's step into one that forgets.

    Each unit keeps `retention = exp(-1 / time constant)` of the past at each step. A unit that feeds
    back is multiplied by it before W, and any other smooths with it. No weights give a retention
    above `exp(-1 / memory)`, and W and the activation enlarge nothing, so the state is bounded.

    Args:
        units: The size of the state.
        memory: The longest time constant, in steps.
        dtype: The type of the recurrence.

    Attributes:
        sources: How many units, from the first, feed back.
        leaks: `(units,)`, the slopes of the default activation outside 0 to 6.
        constants: `(6, units)`, the fixed numbers of each unit.
        shifts: `(2, units)`, the learned change of each time constant's logarithm and of each gain's, over
            their speeds. They share a weight because each weight costs a small model a tenth of its training step.
    """

    def __init__(self, units: int, memory: float, dtype: str) -> None:
        self.dtype = dtype
        self.roles = roles.assign_roles(units)
        feeds_back = roles.feeds_back(self.roles)
        self.sources = int(np.count_nonzero(feeds_back))
        self.leaks = roles.per_unit(self.roles, lambda role: role.leak)
        self.memory = memory
        self._feeds_back = feeds_back.astype(dtype)
        self._rule = Retention(memory)
        first_logits = self._rule.logits(roles.initial_time_constants(self.roles, memory))
        noise_gains = np.where(feeds_back, np.sqrt(1 - self._rule(first_logits) ** 2), 1)
        self.constants = np.empty((6, units), dtype)
        self.constants[SPEED + TIME] = roles.per_unit(self.roles, lambda role: role.time_speed)
        self.constants[SPEED + GAIN] = roles.per_unit(self.roles, lambda role: role.gain_speed)
        self.constants[FIRST_LOGIT + TIME] = first_logits
        self.constants[FIRST_LOGIT + GAIN] = -math.log(_GAIN_REACH - 1)
        self.constants[LARGEST_GAIN] = (
            roles.per_unit(self.roles, lambda role: role.first_gain) * noise_gains * _GAIN_REACH
        )
        self.constants[STATE_GAIN] = roles.per_unit(self.roles, lambda role: role.state_gain)

    def add_weights(self, add_weight: AddWeight) -> None:
        """The shifts start at zero, so weight decay pulls towards the first time constants and gains."""
        shape = (2, len(self.roles))
        self.shifts = add_weight("shifts", shape, lambda: ops.zeros(shape))

    def read_shifts(self) -> Tensor:
        """The weight's value, in the type of the recurrence."""
        return read(self.shifts, self.dtype)

    def _constant(self, row: int) -> Tensor:
        return ops.convert_to_tensor(self.constants[row])

    def _logits(self, shifts: Tensor, row: int) -> Tensor:
        return shifts[row] * self._constant(SPEED + row) + self._constant(FIRST_LOGIT + row)

    def _gains(self, shifts: Tensor) -> Tensor:
        """They grow exponentially, until they near their reach."""
        return ops.sigmoid(self._logits(shifts, GAIN)) * self._constant(LARGEST_GAIN)

    def time_constants(self) -> Tensor:
        return 1 / self._rule.decay_rates(self._logits(self.read_shifts(), TIME))

    def gains(self) -> Tensor:
        """`(units,)`: the factor on the input and bias of a unit that feeds back, and on any other's output."""
        return self._gains(self.read_shifts())

    def apply(self, kernel: Tensor, matrix: Tensor, bias: Tensor | None, shifts: Tensor) -> Prepared:
        """The weights of the forgetting step, from those of the thesis's."""
        retention, gains = self._rule(self._logits(shifts, TIME)), self._gains(shifts)
        feeds_back = ops.convert_to_tensor(self._feeds_back)
        smooths = 1 - feeds_back
        input_gains = gains * feeds_back + smooths
        return Prepared(
            kernel=kernel * input_gains,
            matrix=retention[: self.sources, None] * matrix[: self.sources] * self._constant(STATE_GAIN),
            carry=retention * smooths,
            inflow=(1 - retention) * gains * smooths + feeds_back,
            bias=None if bias is None else bias * input_gains,
        )

    def state_dropout_mask(self, scaled: Tensor) -> Tensor:
        """Zeros and ones, from a mask scaled by `1 / (1 - rate)`, under which kept units would grow at every step."""
        return ops.cast(ops.logical_or(scaled > 0, self._feeds_back == 0), self.dtype)
