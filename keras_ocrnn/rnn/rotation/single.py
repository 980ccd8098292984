"""What a lone layer of rotations computes from its weights, and its portable path."""

from typing import NamedTuple

from keras import ops

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import chunks
from keras_ocrnn.rnn.rotation.normalization import zero_where_masked
from keras_ocrnn.rnn.rotation.planes import Planes, planes_from
from keras_ocrnn.rnn.sequences import Outputs, Sequences
from keras_ocrnn.rnn.step import StepWeights


def add_bias(z: Tensor, bias: Tensor | None) -> Tensor:
    """The activation of a linear cell."""
    return z if bias is None else z + bias


class Weights(NamedTuple):
    """A `RotationRNNCell`'s weights, as tensors or arrays."""

    kernel: Tensor
    bias: Tensor | None
    shifts: Tensor
    origin: Tensor

    def planes(self, memory: float) -> Planes:
        return planes_from(self.origin, self.shifts, memory)

    def prepared(self, planes: Planes) -> StepWeights:
        gains = planes.gains()
        return StepWeights(
            self.kernel * gains, planes.matrix(), None if self.bias is None else self.bias * gains, add_bias
        )


def portable(batch: Sequences, weights: Weights, memory: float) -> Outputs:
    """Every state and the last one. A masked step keeps the state as it is."""
    planes = weights.planes(memory)
    step = weights.prepared(planes)
    x = zero_where_masked(batch.x, batch.mask)
    inputs = add_bias(ops.matmul(x, step.kernel), step.bias)
    states = chunks.all_states(planes, inputs, batch.initial_state, batch.mask, batch.state_dropout_mask)
    return Outputs(states, states[:, -1])
