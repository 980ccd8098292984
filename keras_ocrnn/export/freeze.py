"""Traces a model as plain arithmetic on constants, and leaves it as it was.

Subclassed models cannot be rebuilt from parts, so for the length of a `with` block the layers'
own objects get other methods. No weight or state is written.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export import rounding
from keras_ocrnn.export.loops import Loop
from keras_ocrnn.rnn.activations import modrelu
from keras_ocrnn.rnn.cell import OrthogonalCell, all_layers, find_cells
from keras_ocrnn.rnn.recurrence import Options, single_state


@contextlib.contextmanager
def replaced(layer: keras.Layer, **attributes: Any) -> Iterator[None]:
    """Gives one layer other attributes for a while, out of sight of Keras's tracking."""
    own = vars(layer)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


@contextlib.contextmanager
def at_rest(model: keras.Model, constants: bool = False) -> Iterator[None]:
    """The model in float32 if it is mixed, with zero states, and with every assignment discarded."""
    layers = all_layers(model)
    states = [
        v
        for layer in layers
        if getattr(layer, "stateful", False)
        for v in keras.tree.flatten(layer.states)
        if v is not None
    ]
    with tf.init_scope():  # Eager values enter a graph only if it uses them, and are saved once.
        values = [(v, v.numpy()) for v in model.variables] if constants else []
        scope = keras.StatelessScope(values + [(v, np.zeros(v.shape, v.dtype)) for v in states])
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if layer.dtype_policy.name.startswith("mixed_"):
                stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = "float32"
        with scope:
            yield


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


def _recur(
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


def _mask(layer: Any, inputs: Any, mask: Any = None) -> Any:
    """`Masking`'s mask, without the REDUCE_ANY that TFLite Micro lacks."""
    return tf.reduce_max(tf.cast(inputs != layer.mask_value, tf.float32), -1) > 0


def _masked(layer: Any, inputs: Any) -> Any:
    return inputs * tf.expand_dims(tf.cast(_mask(layer, inputs), inputs.dtype), -1)


def _time_distributed(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """One call on all steps, where Keras writes out a call per step."""

    def fold(x: Any) -> Any:
        return tf.reshape(x, [-1, *keras.ops.shape(x)[2:]])

    takes_mask = mask is not None and "mask" in inspect.signature(layer.layer.call).parameters
    y = layer.layer(fold(inputs), **({"mask": fold(mask)} if takes_mask else {}))
    return tf.reshape(y, [-1, *keras.ops.shape(inputs)[1:2], *keras.ops.shape(y)[1:]])


@contextlib.contextmanager
def frozen(model: keras.Model, cells: dict[int, FrozenCell], loop_for: Callable[[keras.Layer], Loop]) -> Iterator[None]:
    """Inside, a call of `model` has constants for weights, and each RNN runs in `loop_for(its cell)`."""

    def changes(layer: Any) -> dict[str, Any]:
        if cell := cells.get(id(layer)):

            def recur(options: Options, x: Any, initial: Any, mask: Any, training: bool) -> Any:
                return _recur(loop_for(layer), layer, cell, options, x, initial, mask)

            matrix = functools.partial(tf.constant, cell.matrix)
            return {"recur": recur, "recurrent_matrix": matrix, "call": functools.partial(cell.call, layer.call)}
        if isinstance(layer, keras.layers.RNN):

            def inner_loop(sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> Any:
                options = Options(layer.return_sequences, layer.go_backwards, layer.zero_output_for_mask, False)
                own, mask = cells.get(id(layer.cell)), keras.tree.flatten(mask)[0]
                output, states = _recur(loop_for(layer.cell), layer.cell, own, options, sequences, initial_state, mask)
                return output, output, states

            return {"inner_loop": inner_loop}
        if type(layer) is keras.layers.Masking:
            return {"compute_mask": functools.partial(_mask, layer), "call": functools.partial(_masked, layer)}
        if isinstance(layer, keras.layers.TimeDistributed):
            return {"call": functools.partial(_time_distributed, layer)}
        return {}

    with contextlib.ExitStack() as stack:
        stack.enter_context(at_rest(model, constants=True))
        for layer in all_layers(model):
            stack.enter_context(replaced(layer, **changes(layer)))
        yield


def trace(function: Callable[[dict[str, Any]], dict[str, Any]], specs: dict[str, tf.TensorSpec]) -> Any:
    """A concrete function whose inputs and outputs have the names of the dicts' keys."""
    named = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()}
    return tf.function(lambda **inputs: function(inputs), autograph=False).get_concrete_function(**named)
