"""The time constants and gains of a cell with a finite `memory`."""

import math

import numpy as np
from keras import ops

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.parametrization import AddWeight, read
from keras_ocrnn.rnn import roles
from keras_ocrnn.rnn.retention import Retention, sigmoid
from keras_ocrnn.rnn.step import StepWeights

# How many times its first value a gain can reach. Saved weights depend on this number.
_GAIN_REACH = 10_000.0
_TIME, _GAIN = range(2)  # The rows of `Forgetting.shifts`.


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
        shifts: `(2, units)`, the learned change of each time constant's logarithm and of each gain's, over
            their speeds. They share a weight because each weight costs a small model a tenth of its training step.
    """

    def __init__(self, units: int, memory: float, dtype: str) -> None:
        self.dtype = dtype
        self.roles = roles.assign_roles(units)
        feeds_back = roles.feeds_back(self.roles)
        self.sources = int(np.count_nonzero(feeds_back))
        self.leaks = roles.per_unit(self.roles, lambda role: role.leak)
        self._state_gains = roles.per_unit(self.roles, lambda role: role.state_gain).astype(dtype)
        self._feeds_back = feeds_back.astype(dtype)
        self._smooths = 1 - self._feeds_back
        self._rule = Retention(memory)
        first_logits = self._rule.logits(roles.initial_time_constants(self.roles, memory))
        self._first_logits = first_logits.astype(dtype)
        noise_gains = np.where(feeds_back, np.sqrt(1 - self._rule(first_logits) ** 2), 1)
        first_gains = roles.per_unit(self.roles, lambda role: role.first_gain) * noise_gains
        self._largest_gains = (first_gains * _GAIN_REACH).astype(dtype)
        self._time_speeds = roles.per_unit(self.roles, lambda role: role.time_speed).astype(dtype)
        self._gain_speeds = roles.per_unit(self.roles, lambda role: role.gain_speed).astype(dtype)

    def add_weights(self, add_weight: AddWeight) -> None:
        """The shifts start at zero, so weight decay pulls towards the first time constants and gains."""
        shape = (2, len(self.roles))
        self.shifts = add_weight("shifts", shape, lambda: ops.zeros(shape))

    def read_shifts(self) -> Tensor:
        """The weight's value, in the type of the recurrence."""
        return read(self.shifts, self.dtype)

    def _time_logits(self, shifts: Tensor) -> Tensor:
        return shifts[_TIME] * self._time_speeds + self._first_logits

    def _retention(self, shifts: Tensor) -> Tensor:
        return self._rule(self._time_logits(shifts))

    def _gains(self, shifts: Tensor) -> Tensor:
        """They grow exponentially, until they near their reach."""
        return sigmoid(shifts[_GAIN] * self._gain_speeds - math.log(_GAIN_REACH - 1)) * self._largest_gains

    def time_constants(self) -> Tensor:
        return 1 / self._rule.decay_rates(self._time_logits(self.read_shifts()))

    def gains(self) -> Tensor:
        """`(units,)`: the factor on the input and bias of a unit that feeds back, and on any other's output."""
        return self._gains(self.read_shifts())

    def _input_gains(self, gains: Tensor) -> Tensor:
        return gains * self._feeds_back + self._smooths

    def apply(self, lossless: StepWeights, shifts: Tensor) -> StepWeights:
        """The record of the forgetting step from that of the thesis's, for tensors or NumPy arrays."""
        retention, gains = self._retention(shifts), self._gains(shifts)
        input_gains = self._input_gains(gains)
        return lossless._replace(
            kernel=lossless.kernel * input_gains,
            matrix=retention[: self.sources, None] * lossless.matrix[: self.sources] * self._state_gains,
            bias=None if lossless.bias is None else lossless.bias * input_gains,
            carry=retention * self._smooths,
            inflow=(1 - retention) * gains * self._smooths + self._feeds_back,
        )

    def gradients(self, lossless: StepWeights, shifts: Tensor, upstream: StepWeights) -> tuple[StepWeights, Tensor]:
        """The gradients for the arguments of `apply` from those for its result, in NumPy."""
        retention, gains, sources = self._retention(shifts), self._gains(shifts), self.sources
        input_gains = self._input_gains(gains)
        for_product = upstream.matrix * self._state_gains
        for_matrix = np.zeros_like(lossless.matrix)
        for_matrix[:sources] = retention[:sources, None] * for_product

        # The part of the units that smooth first, and then that of the units that feed back.
        for_retention = upstream.carry - upstream.inflow * gains
        for_gains = upstream.inflow * (1 - retention)
        for_retention[:sources] = np.einsum("ij,ij->i", for_product, lossless.matrix[:sources])
        for_gains[:sources] = np.einsum("ij,ij->j", upstream.kernel, lossless.kernel)[:sources]
        if lossless.bias is not None:
            for_gains[:sources] += (upstream.bias * lossless.bias)[:sources]
        for_time_shifts = for_retention * self._rule.slope(retention) * self._time_speeds
        for_gain_shifts = for_gains * gains * (1 - gains / self._largest_gains) * self._gain_speeds
        for_lossless = lossless._replace(
            kernel=upstream.kernel * input_gains, matrix=for_matrix, bias=upstream.bias * input_gains
        )
        return for_lossless, np.array([for_time_shifts, for_gain_shifts])

    def state_dropout_mask(self, scaled: Tensor) -> Tensor:
        """Zeros and ones, from a mask scaled by `1 / (1 - rate)`, under which kept units would grow at every step."""
        return ops.cast(ops.logical_or(scaled > 0, self._smooths > 0), self.dtype)
