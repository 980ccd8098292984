"""A recurrent layer's step and sequence rules, in operators that every runtime has."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.frozen import rounding
from keras_ocrnn.export.frozen.loops import Loop
from keras_ocrnn.export.frozen.target import Target
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.activations import LeakyReLU6, modrelu
from keras_ocrnn.rnn.base_cell import BaseCell
from keras_ocrnn.rnn.cell import OrthogonalCell
from keras_ocrnn.rnn.forgetting import Forgetting
from keras_ocrnn.rnn.roles import Role
from keras_ocrnn.rnn.sequences import Options, Outputs, Sequences, as_step_mask
from keras_ocrnn.rnn.step import StepWeights, is_method

_AVERAGER_SCALE = 1 / 16  # A power of two, so that a float file computes the same numbers.


def by_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Calls a function of the last axis in 2D, where only the batch is free.

    In 3D a product works out shapes as it runs, with operators that TFLite Micro lacks.
    """
    if x.shape.rank < 3 or not x.shape[1:].is_fully_defined():
        return function(x)
    rows = function(tf.reshape(x, (-1, x.shape[-1])))
    return tf.reshape(rows, (-1, *x.shape[1:-1], rows.shape[-1]))


class _SplitMatrix:
    """Stands for a matrix in `state @ matrix`, with its 2 x 2 blocks kept out of the part that is quantised."""

    def __init__(self, matrix: np.ndarray, to_int8: bool) -> None:
        self.shape = matrix.shape
        sources = len(matrix)
        self._own, self._partner, square = rounding.split(matrix[:, :sources])
        if to_int8:
            square = rounding.to_int8_grid(square, matrix[:, :sources])
        self._rest = tf.constant(np.hstack([square, matrix[:, sources:]]))

    def __rmatmul__(self, state: Tensor) -> Tensor:
        sources, units = self.shape
        odd = sources % 2
        even = tf.pad(state, [(0, 0), (0, 1)]) if odd else state
        swapped = tf.reshape(tf.reverse(tf.reshape(even, (-1, (sources + 1) // 2, 2)), [2]), (-1, sources + odd))
        blocks = state * self._own + (swapped[:, :sources] if odd else swapped) * self._partner
        return tf.matmul(state, self._rest) + (
            tf.pad(blocks, [(0, 0), (0, units - sources)]) if units > sources else blocks
        )


def _modrelu_without_sign(z: Tensor, bias: Tensor) -> Tensor:
    """TFLite Micro has no SIGN. A negative bias takes the clipped z away; a positive one adds a jump."""
    threshold, jump = np.maximum(-bias, 0), np.maximum(bias, 0)
    h = z - tf.minimum(tf.maximum(z, -threshold), threshold)
    return h + (tf.cast(z > 0, z.dtype) - tf.cast(z < 0, z.dtype)) * jump if jump.any() else h


def _leaky_relu(leaks: np.ndarray, bends: np.ndarray, z: Tensor, bias: Tensor) -> Tensor:
    """`LeakyReLU6`, with a bend of its own for each unit."""
    z = z if bias is None else z + bias
    return z * leaks + tf.minimum(tf.nn.relu(z), bends) * (1 - leaks)


def _with_scaled_averagers(weights: StepWeights, activation: LeakyReLU6, forgetting: Forgetting) -> StepWeights:
    """The same step, with the averagers' sums scaled down before the activation and up after it.

    In an integer file one scale serves all units, and those sums would leave the keepers only a few levels.
    """
    scales = np.where(forgetting.roles == Role.AVERAGER, _AVERAGER_SCALE, 1).astype("float32")
    return weights._replace(
        kernel=weights.kernel * scales,
        matrix=weights.matrix * scales,
        bias=None if weights.bias is None else weights.bias * scales,
        inflow=weights.inflow / scales,
        activate=functools.partial(_leaky_relu, activation.leaks.astype("float32"), activation.BEND * scales),
    )


class FrozenCell:
    """A cell's prepared weights as constants, for the cell's own `step`.

    Attributes:
        weights: What `cell.prepare` gave, with the parts that we know spelt in operators that every runtime has.
        fence: The target's.
        jumps: Whether the activation is a modReLU with a positive bias.
        state_units: In an integer file, what `run_loop` divides the state by, and else `None`. One scale
            serves all units there, and an averager with a large gain would leave the others few levels.
    """

    def __init__(self, weights: StepWeights, target: Target) -> None:
        self.weights, self.fence = weights, target.fence
        self.jumps = False
        self.state_units: np.ndarray | None = None

    def scan(self, loop: Loop, cell: BaseCell, batch: Sequences, options: Options) -> Outputs:
        """As `cell.scan` outside training."""
        return run_loop(loop, cell, self, options, batch)


class FrozenOrthogonalCell(FrozenCell):
    """That of an orRNN, pdRNN or scoRNN. Its `matrix` is what `cell.recurrent_matrix` gave."""

    def __init__(self, cell: OrthogonalCell, target: Target) -> None:
        self.matrix = np.array(cell.recurrent_matrix())
        weights, quantize = cell.prepare(), target.quantize
        super().__init__(weights, target)
        # A subclass's step may use the record in any way, so it gets it as it is.
        if is_method(cell.step, cell, OrthogonalCell.step):
            if quantize == "int8" and cell.forgetting and is_method(cell.prepare, cell, OrthogonalCell.prepare):
                self.state_units = np.maximum(cell.forgetting.gains(), 1)
                self.state_units[: cell.forgetting.sources] = 1
            if is_method(weights.activate, cell, OrthogonalCell.activate):
                if cell.activation is modrelu and weights.bias is not None:
                    bias = np.array(weights.bias)
                    weights = weights._replace(bias=bias, activate=_modrelu_without_sign)
                    self.jumps = bool(bias.max() > 0)
                elif type(cell.activation) is LeakyReLU6 and cell.forgetting and weights.inflow is not None:
                    weights = _with_scaled_averagers(weights, cell.activation, cell.forgetting)
            if quantize:
                weights = weights._replace(matrix=_SplitMatrix(np.array(weights.matrix), quantize != "float16"))
        self.weights = weights


def run_loop(loop: Loop, cell: keras.Layer, frozen: FrozenCell | None, options: Options, batch: Sequences) -> Outputs:
    """Keras's rules for direction and masks around `loop`, for a cell of ours or any other."""
    x, initial, mask = batch.x, batch.initial_state, as_step_mask(batch.mask)
    rows, from_zero = x.shape[0] or tf.shape(x)[0], initial is None
    if from_zero:
        initial = tf.zeros((rows, cell.units), x.dtype)
    weights, units = (frozen.weights, frozen.state_units) if frozen else (None, None)
    if weights and units is not None:
        weights = weights._replace(inflow=np.asarray(weights.inflow) / units)
        initial = initial if from_zero else keras.tree.map_structure(lambda state: state * (1 / units), initial)
    sequences = [x] if mask is None else [x, mask]
    if options.go_backwards:
        sequences = [tf.reverse(s, [1]) for s in sequences]
    state = keras.tree.flatten(initial)
    count = len(state)

    def advance(x_t: Tensor, old: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if frozen:
            h = cell.step(weights, x_t, frozen.fence(old[0]))
            return h, [h]
        output, new = cell(x_t, keras.tree.pack_sequence_as(initial, old[:count]), training=False)
        return output, keras.tree.flatten(new)

    if frozen:
        sequences[0] = by_rows(lambda steps: tf.matmul(frozen.fence(steps), frozen.weights.kernel), sequences[0])
    # The output is usually one of the states. If it is not, or can differ from them at a masked step, the loop
    # carries it separately.
    output, new = advance(sequences[0][:, 0], state)
    place = next((i for i, s in enumerate(new) if s is output), count)
    if place == count or (mask is not None and (options.zero_output_for_mask or not from_zero)):
        place, state = count, [*state, tf.zeros((rows, *output.shape[1:]), output.dtype)]

    def step(inputs: list[Tensor], old: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        output, new = advance(inputs[0], old)
        new = [*new, output][: len(old)]
        if mask is not None:
            kept = [*old[:count], 0.0] if options.zero_output_for_mask else old
            new = [
                tf.where(tf.reshape(inputs[1], [-1] + [1] * (a.shape.rank - 1)), a, b)
                for a, b in zip(new, kept, strict=True)
            ]
        return new[place], new

    outputs, state = loop(step, sequences, state, options.return_sequences)
    final_state = keras.tree.pack_sequence_as(initial, state[:count])
    result = Outputs(outputs if options.return_sequences else state[place], final_state)
    return result if units is None else keras.tree.map_structure(lambda tensor: tensor * units, result)
