"""What a `RotationStack` computes from its weights, and its portable path."""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import chunks, normalization
from keras_ocrnn.rnn.rotation.normalization import Moments, zero_where_masked
from keras_ocrnn.rnn.rotation.planes import Planes, planes_from

# The rows of each block's shifts. The first holds the planes' two rows side by side.
PLANES, GAIN, OFFSET = range(3)
# The rows of the statistics.
MEAN, VARIANCE, BATCHES_SEEN = range(3)
# Saved weights depend on these two numbers.
NORM_SPEED = 5.0  # How far a shift of 1 moves a normalisation's gain or offset.
OUTPUT_GAIN = 1.5


class Weights(NamedTuple):
    """The stack's weights, as tensors or arrays. All blocks share two trained ones, which saves the optimiser time."""

    kernel: Tensor  # (features + (depth - 1) * units, units): each block's kernel under the one before
    shifts: Tensor  # (depth, 3, units)
    origin: Tensor  # (depth, 2, units / 2)
    statistics: Tensor  # (3, features + depth * units): those of the input, and then of each block's states


class Batch(NamedTuple):
    x: Tensor  # (batch, length, features)
    mask: Tensor | None = None  # (batch, length)
    dropout_masks: Tensor | None = None  # (depth - 1, batch, units), for what each block hands to the next


class Stage(NamedTuple):
    """How the input, or a block's states, are read: normalised, and then through `max(z, slope * z)`."""

    rule: normalization.Rule
    running: Moments
    batches_seen: Tensor
    gain: Tensor | float
    offset: Tensor | float
    slopes: np.ndarray | float


class Network:
    """The parts of the blocks, from the stack's weights.

    Attributes:
        planes: Those of all blocks, with the block as the first axis.
        gains: `(depth, units)`, the factors on the kernels' columns.
        stages: One for the input, and one for each block's states.
    """

    def __init__(self, weights: Weights, memory: float) -> None:
        self.weights = weights
        self.depth, _, self.units = weights.shifts.shape
        self.features = weights.kernel.shape[0] - (self.depth - 1) * self.units
        plane_shifts = ops.reshape(weights.shifts[:, PLANES], weights.origin.shape)
        self.planes = planes_from(weights.origin, plane_shifts, memory)
        self.gains = self.planes.gains()

        gains, offsets = 1 + weights.shifts[:, GAIN] * NORM_SPEED, weights.shifts[:, OFFSET] * NORM_SPEED
        self.stages = [self._stage(0, normalization.INPUT, 1.0, 0.0, 1.0)]
        for block in range(self.depth):
            size = self.output_gain(block)
            slopes = self._first_slopes() if block == 0 else 0.0
            stage = self._stage(block + 1, normalization.STATES, gains[block] * size, offsets[block] * size, slopes)
            self.stages.append(stage)

    def output_gain(self, block: int) -> float:
        return OUTPUT_GAIN if block == self.depth - 1 else 1.0

    def _first_slopes(self) -> np.ndarray:
        """Every second plane of the first block takes the absolute value, which measures a band's amplitude."""
        return -(np.arange(self.units, dtype="float32") // 2 % 2)

    def channels(self, stage: int) -> slice:
        """A stage's columns of the statistics, which are also the rows of the kernel that reads it."""
        stop = self.features + stage * self.units
        return slice(stop - self.units if stage else 0, stop)

    def _stage(
        self,
        number: int,
        rule: normalization.Rule,
        gain: Tensor | float,
        offset: Tensor | float,
        slopes: np.ndarray | float,
    ) -> Stage:
        statistics = self.weights.statistics[:, self.channels(number)]
        running = Moments(statistics[MEAN], statistics[VARIANCE])
        return Stage(rule, running, statistics[BATCHES_SEEN], gain, offset, slopes)

    def kernel(self, block: int) -> Tensor:
        return self.weights.kernel[self.channels(block)] * self.gains[block]

    def block_planes(self, block: int) -> Planes:
        return Planes(self.planes.decay_rates[block], self.planes.angles[block])


def mean_over_time(values: Tensor, mask: Tensor | None) -> Tensor:
    """Of values that are zero at masked steps. A sequence with no live step gives zero."""
    if mask is None:
        return ops.mean(values, 1)
    return ops.sum(values, 1) / ops.maximum(ops.sum(ops.cast(mask, values.dtype), 1, keepdims=True), 1)


class Result(NamedTuple):
    output: Tensor
    statistics: Tensor | None  # The new ones, after a batch that updates them.


def portable(network: Network, batch: Batch, return_sequences: bool, updating: bool) -> Result:
    """Runs the stack in `keras.ops`. While `updating`, the batch takes part in the statistics."""
    values, mask, statistics = zero_where_masked(batch.x, batch.mask), batch.mask, []
    sequences = ops.shape(values)[0] if mask is None else ops.sum(ops.cast(ops.any(mask, 1), "int32"))
    sequences = ops.cast(sequences, values.dtype)
    for number, stage in enumerate(network.stages):
        moments = stage.running
        if updating:
            found = Moments.of(values, mask)
            moments = stage.running.blend(found, stage.rule.batch_share(sequences, stage.batches_seen))
            running = stage.running.blend(found, stage.rule.running_share(sequences, stage.batches_seen))
            statistics.append(ops.stack([*running, stage.batches_seen + ops.minimum(sequences, 1)]))
        z = (values - moments.mean) * (moments.inverse_deviation() * stage.gain) + stage.offset
        values = ops.where(z > 0, z, z * ops.cast(stage.slopes, z.dtype)) if number else z
        if number < network.depth:
            if number and batch.dropout_masks is not None:
                values = values * batch.dropout_masks[number - 1][:, None]
            inputs = ops.matmul(values, network.kernel(number))
            values = chunks.all_states(network.block_planes(number), inputs, mask=mask)
    values = zero_where_masked(values, mask)
    output = values if return_sequences else mean_over_time(values, mask)
    return Result(output, ops.concatenate(statistics, 1) if updating else None)
