"""A recurrent layer's step and sequence rules, in operators that every runtime has."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export import rounding
from keras_ocrnn.export.loops import Loop
from keras_ocrnn.rnn.activations import modrelu
from keras_ocrnn.rnn.cell import OrthogonalCell, find_cells
from keras_ocrnn.rnn.recurrence import Options, single_state


class FrozenCell:
    """An orthogonal cell's step with W as a constant, in operators that every runtime has."""

    def __init__(self, cell: OrthogonalCell, quantize: str | None) -> None:
        self.cell = cell
        self.kernel = cell.read("kernel")
        self.bias = np.array(cell.read("bias")) if cell.use_bias else None
        self.matrix = self.dense = np.array(cell.recurrent_matrix())
        self.blocks = None
        if quantize:
            *self.blocks, self.dense = rounding.split(self.matrix)
        if quantize in ("dynamic", "int8"):
            self.dense = rounding.to_int8_grid(self.dense, self.matrix)
        self.dense = tf.constant(self.dense)

    def drive(self, x: Any) -> Any:
        return tf.matmul(x, self.kernel)

    def step(self, driven: Any, h: Any) -> Any:
        z = driven + tf.matmul(h, self.dense)
        if self.blocks:
            n, (own, partner) = self.cell.units, self.blocks
            even = tf.pad(h, [(0, 0), (0, 1)]) if n % 2 else h
            swapped = tf.reshape(tf.reverse(tf.reshape(even, (-1, (n + 1) // 2, 2)), [2]), (-1, n + n % 2))
            z += h * own + (swapped[:, :n] if n % 2 else swapped) * partner
        if self.cell.activation is not modrelu or self.bias is None:
            return self.cell.activate(z, self.bias)
        # TFLite Micro has no SIGN. A negative bias takes the clipped z away; a positive one adds a jump.
        threshold, jump = np.maximum(-self.bias, 0), np.maximum(self.bias, 0)
        h = z - tf.minimum(tf.maximum(z, -threshold), threshold)
        return h + (tf.cast(z > 0, z.dtype) - tf.cast(z < 0, z.dtype)) * jump if jump.any() else h

    def call(self, original: Callable[..., Any], sequences: Any, states: Any = None, **kwargs: Any) -> Any:
        if len(sequences.shape) != 2:
            return original(sequences, states, **kwargs)
        h = self.step(self.drive(sequences), single_state(states))
        return h, [h] if isinstance(states, list | tuple) else h


def freeze_cells(model: keras.Model, quantize: str | None = None) -> dict[int, FrozenCell]:
    """Each orthogonal cell of the model, by `id`. Call this outside any graph."""
    return {id(c): FrozenCell(c, quantize) for c in find_cells(model)}


def advice(cells: dict[int, FrozenCell]) -> str:
    """A likely reason, if there is one, why an export of these cells disagrees with Keras."""
    if any(c.cell.activation is modrelu and c.bias is not None and c.bias.max() > 0 for c in cells.values()):
        return "A positive modReLU bias makes a jump that magnifies rounding: train with the default `bias_constraint`."
    return ""


def run_loop(
    loop: Loop, cell: Any, frozen: FrozenCell | None, options: Options, x: Any, initial: Any, mask: Any
) -> tuple[Any, Any]:
    """Keras's rules for direction and masks around `loop`, for an orthogonal cell or any other."""
    batch, from_zero = x.shape[0] or tf.shape(x)[0], initial is None
    if from_zero:
        initial = tf.zeros((batch, cell.units), x.dtype)
    sequences = [x] if mask is None else [x, tf.cast(tf.squeeze(mask, 2) if mask.shape.rank == 3 else mask, tf.bool)]
    if options.go_backwards:
        sequences = [tf.reverse(s, [1]) for s in sequences]
    state = keras.tree.flatten(initial)
    count = len(state)

    def advance(x_t: Any, old: list[Any]) -> tuple[Any, list[Any]]:
        if frozen:
            h = frozen.step(x_t, old[0])
            return h, [h]
        output, new = cell(x_t, keras.tree.pack_sequence_as(initial, old[:count]), training=False)
        return output, keras.tree.flatten(new)

    if frozen:
        sequences[0] = frozen.drive(sequences[0])
    # The output is usually one of the states. Where it is not, or a mask parts them, it is one more.
    output, new = advance(sequences[0][:, 0], state)
    place = next((i for i, s in enumerate(new) if s is output), count)
    if place == count or (mask is not None and (options.zero_output_for_mask or not from_zero)):
        place, state = count, [*state, tf.zeros((batch, *output.shape[1:]), output.dtype)]

    def step(inputs: list[Any], old: list[Any]) -> tuple[Any, list[Any]]:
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
    return outputs if options.return_sequences else state[place], keras.tree.pack_sequence_as(initial, state[:count])
