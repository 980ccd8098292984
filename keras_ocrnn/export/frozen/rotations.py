"""Layers and stacks of plane rotations, in operators that every runtime has.

A step is only a few products of single numbers, so a runtime would spend its time starting operators. A whole
sequence is therefore cut into chunks, and each operator takes the same step of all chunks at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ocrnn.export.frozen.cells import FrozenCell, run_loop
from keras_ocrnn.export.frozen.loops import Loop
from keras_ocrnn.export.frozen.target import Target
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.base_cell import BaseCell
from keras_ocrnn.rnn.rotation import network
from keras_ocrnn.rnn.rotation.cell import RotationRNNCell
from keras_ocrnn.rnn.rotation.normalization import zero_where_masked
from keras_ocrnn.rnn.rotation.planes import BlockMatrix, Planes
from keras_ocrnn.rnn.rotation.single import add_bias
from keras_ocrnn.rnn.rotation.stack import RotationStack
from keras_ocrnn.rnn.sequences import Options, Outputs, Sequences
from keras_ocrnn.rnn.step import StepWeights

_CHUNK = 8
_EVERY_STEP = Options(return_sequences=True, go_backwards=False, zero_output_for_mask=False, unroll=False)


class _Complex(NamedTuple):
    real: Tensor
    imaginary: Tensor

    @classmethod
    def of_units(cls, values: Tensor) -> _Complex:
        return cls(values[..., ::2], values[..., 1::2])

    def to_units(self) -> Tensor:
        """Of `(rows, planes)`."""
        halves = tf.reshape(tf.concat(list(self), 1), (-1, 2, self.real.shape[-1]))
        return tf.reshape(tf.transpose(halves, (0, 2, 1)), (-1, 2 * self.real.shape[-1]))

    def turned(self, factor: _Complex, plus: _Complex) -> _Complex:
        real = self.real * factor.real - self.imaginary * factor.imaginary
        imaginary = self.real * factor.imaginary + self.imaginary * factor.real
        return _Complex(real + plus.real, imaginary + plus.imaginary)


class FrozenRotations(FrozenCell):
    """One linear layer's weights as constants."""

    step = BaseCell.step

    def __init__(self, planes: Planes, kernel: Tensor, bias: Tensor | None, target: Target) -> None:
        self._exponents = -np.array(planes.decay_rates, float) + 1j * np.array(planes.angles, float)
        self.units, self._is_for_c = kernel.shape[1], target.is_c
        matrix = planes.matrix()
        factors = BlockMatrix(np.array(matrix.own, "float32"), np.array(matrix.partner, "float32"))
        weights = StepWeights(np.array(kernel), factors, None if bias is None else np.array(bias), add_bias)
        super().__init__(weights, target)

    @classmethod
    def of(cls, cell: RotationRNNCell, target: Target) -> FrozenRotations:
        step = cell.prepare()
        return cls(cell.read_weights().planes(cell.memory), step.kernel, step.bias, target)

    def _after(self, steps: int) -> _Complex:
        factor = np.exp(self._exponents * steps)
        return _Complex(factor.real.astype("float32"), factor.imag.astype("float32"))

    def scan(self, loop: Loop, cell: BaseCell, batch: Sequences, options: Options) -> Outputs:
        return self.run(loop, batch, options)

    def run(self, loop: Loop, batch: Sequences, options: Options) -> Outputs:
        """Masks, given states and short sequences go one step at a time, and so does C."""
        is_short = (batch.x.shape[1] or math.inf) < 2 * _CHUNK
        if batch.mask is not None or batch.initial_state is not None or is_short or self._is_for_c:
            return run_loop(loop, self, self, options, batch)
        return self._by_chunks(loop, tf.reverse(batch.x, [1]) if options.go_backwards else batch.x, options)

    def _by_chunks(self, loop: Loop, x: Tensor, options: Options) -> Outputs:
        x = self.fence(x)
        kernel, bias, planes = self.weights.kernel, self.weights.bias, self.units // 2
        if bias is not None and bias.any():
            x, kernel = tf.pad(x, [(0, 0), (0, 0), (0, 1)], constant_values=1), np.vstack([kernel, bias])
        rows, length = (x.shape[axis] or tf.shape(x)[axis] for axis in (0, 1))
        count = (length + _CHUNK - 1) // _CHUNK
        # Zeros in front leave the state at zero, and the last chunk ends with the sequence.
        padding = count * _CHUNK - length
        by_step = tf.reshape(tf.pad(x, [(0, 0), (padding, 0), (0, 0)]), (-1, _CHUNK, len(kernel)))

        within: list[_Complex] = []  # The state after each step of a chunk that starts from zero.
        for x_t in tf.unstack(by_step, axis=1):
            inputs = _Complex(*(tf.matmul(x_t, part) for part in _Complex.of_units(kernel)))
            within.append(within[-1].turned(self._after(1), inputs) if within else inputs)

        def next_chunk(added: list[Tensor], state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            return tf.concat(state, 1), list(_Complex(*state).turned(self._after(_CHUNK), _Complex(*added)))

        ends = [tf.reshape(part, (rows, count, planes)) for part in within[-1]]
        starts, state = loop(next_chunk, ends, [tf.zeros((rows, planes))] * 2, options.return_sequences)
        final = _Complex(*state).to_units()
        if not options.return_sequences:
            return Outputs(final, final)
        start = _Complex(*tf.split(tf.reshape(starts, (-1, self.units)), 2, 1))
        states = [start.turned(self._after(step + 1), local) for step, local in enumerate(within)]
        joined = _Complex(*(tf.reshape(tf.concat(list(part), 1), (-1, planes)) for part in zip(*states, strict=True)))
        outputs = tf.reshape(joined.to_units(), (rows, count * _CHUNK, self.units))[:, padding:]
        return Outputs(tf.ensure_shape(outputs, (*x.shape[:2], self.units)), final)


class _Reading(NamedTuple):
    """A stage under its running statistics: `max(z, slopes * z)` of `z = values * scale + offset`."""

    scale: np.ndarray
    offset: np.ndarray
    slopes: np.ndarray

    def __call__(self, values: Tensor) -> Tensor:
        z = values * self.scale + self.offset
        return tf.maximum(z, z * self.slopes) if self.slopes.any() else tf.nn.relu(z)


class FrozenStack:
    """A `RotationStack` as constants."""

    def __init__(self, stack: RotationStack, target: Target) -> None:
        self._return_sequences = stack.return_sequences
        parts = network.Network(stack.read_weights(), stack.memory)
        statistics = parts.stages[0].running
        self._input_mean, self._input_scale = np.array(statistics.mean), np.array(statistics.inverse_deviation())
        self._blocks: list[tuple[FrozenRotations, _Reading]] = []
        for block, stage in enumerate(parts.stages[1:]):
            mean, variance = map(np.array, stage.running)
            # In an integer file one scale serves all units, so each plane's states are brought to the same size.
            sizes = np.sqrt(np.maximum((mean**2 + variance).reshape(-1, 2).max(1), 1e-12)).repeat(2)
            scale = np.array(stage.running.inverse_deviation() * stage.gain)
            reading = _Reading(scale * sizes, np.array(stage.offset) - mean * scale, np.array(stage.slopes, "float32"))
            rotations = FrozenRotations(parts.block_planes(block), parts.kernel(block) / sizes, None, target)
            self._blocks.append((rotations, reading))

    def _outputs(self, batch: network.Batch, scan: Callable[[FrozenRotations, Sequences], Outputs]) -> Tensor:
        values = (batch.x - self._input_mean) * self._input_scale
        for rotations, reading in self._blocks:
            values = reading(scan(rotations, Sequences(values, mask=batch.mask)).output)
        return zero_where_masked(values, batch.mask)

    def run(self, loop: Loop, batch: network.Batch, training: bool) -> network.Result:
        """As `RotationStack.run` outside training."""
        values = self._outputs(batch, lambda block, inputs: block.run(loop, inputs, _EVERY_STEP))
        return network.Result(values if self._return_sequences else network.mean_over_time(values, batch.mask), None)

    def step_by_step(self, loop: Loop, batch: network.Batch) -> Tensor:
        """The output at every step, for a loop that brings its own states."""
        return self._outputs(batch, lambda block, inputs: run_loop(loop, block, block, _EVERY_STEP, inputs))
