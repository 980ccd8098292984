"""Traces a model as plain arithmetic on constants, and leaves it as it was.

Subclassed models cannot be rebuilt from parts, so for the length of a `with` block the layers'
own objects get other methods. No weight or state is written.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.loops import Loop
from keras_ocrnn.export.recurrence import FrozenCell, FrozenOrthogonalCell, run_loop
from keras_ocrnn.export.rotations import FrozenRotations, FrozenStack
from keras_ocrnn.hope.layers import HOPELayer
from keras_ocrnn.rnn.base_cell import BaseCell
from keras_ocrnn.rnn.cell import OrthogonalCell
from keras_ocrnn.rnn.rotation.cell import RotationRNNCell
from keras_ocrnn.rnn.rotation.stack import RotationStack
from keras_ocrnn.rnn.sequences import Options, Outputs, Sequences
from keras_ocrnn.rnn.traversal import all_layers

FrozenLayers: TypeAlias = dict[int, FrozenCell | FrozenStack]


def freeze_cells(model: keras.Model, quantize: str | None = None) -> FrozenLayers:
    """Each of our cells and stacks in the model, by `id`. Call this outside any graph."""
    found: FrozenLayers = {}
    for layer in (layer for layer in all_layers(model) if layer.built):
        if isinstance(layer, OrthogonalCell):
            found[id(layer)] = FrozenOrthogonalCell(layer, quantize)
        elif isinstance(layer, RotationRNNCell):
            found[id(layer)] = FrozenRotations.of(layer, quantize) if layer.is_plain else FrozenCell(layer.prepare())
        elif isinstance(layer, RotationStack):
            found[id(layer)] = FrozenStack(layer, quantize)
    return found


def advice(cells: FrozenLayers) -> str:
    """A likely reason, if there is one, why an export of these cells disagrees with Keras."""
    if any(isinstance(cell, FrozenCell) and cell.jumps for cell in cells.values()):
        return "A positive modReLU bias makes a jump that magnifies rounding: train with the default `bias_constraint`."
    return ""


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


def _cheaper_form(layer: HOPELayer) -> dict[str, Any]:
    """One product with the merged kernel, unless the two factors take fewer multiplications."""
    size, (rank, width) = np.prod(layer.projection.shape[:-1]), layer.kernel.shape
    if rank * (size + width) < size * width:
        return {}
    kernel = layer.projection.numpy() @ layer.kernel.numpy()
    return {"call": lambda inputs: layer.activate(layer.project(inputs, tf.constant(kernel)))}


@contextlib.contextmanager
def frozen(model: keras.Model, cells: FrozenLayers, loop_for: Callable[[keras.Layer], Loop]) -> Iterator[None]:
    """Inside, a call of `model` has constants for weights, and each RNN runs in `loop_for(its cell)`."""

    def changes(layer: Any) -> dict[str, Any]:
        cell = cells.get(id(layer))
        if isinstance(cell, FrozenStack):
            return {"run": functools.partial(cell.run, loop_for(layer))}
        if cell:

            def scan(batch: Sequences, options: Options, training: bool) -> Outputs:
                return cell.scan(loop_for(layer), layer, batch, options)

            methods: dict[str, Any] = {"scan": scan, "prepare": lambda: cell.weights}
            if isinstance(cell, FrozenOrthogonalCell):
                methods["recurrent_matrix"] = functools.partial(tf.constant, cell.matrix)
            return methods
        if isinstance(layer, keras.layers.RNN):

            def inner_loop(sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> Any:
                options, mask = Options.of(layer), keras.tree.flatten(mask)[0]
                # Keras goes through the cell's `call`, so one that a subclass has changed must be called here too.
                own = cells.get(id(layer.cell)) if type(layer.cell).call is BaseCell.call else None
                assert not isinstance(own, FrozenStack)
                output, states = run_loop(
                    loop_for(layer.cell), layer.cell, own, options, sequences, initial_state, mask
                )
                return output, output, states

            return {"inner_loop": inner_loop}
        if type(layer) is keras.layers.Masking:
            return {"compute_mask": functools.partial(_mask, layer), "call": functools.partial(_masked, layer)}
        if isinstance(layer, keras.layers.TimeDistributed):
            return {"call": functools.partial(_time_distributed, layer)}
        if isinstance(layer, HOPELayer) and layer.built:
            return _cheaper_form(layer)
        return {}

    with contextlib.ExitStack() as stack:
        with tf.init_scope():
            for layer in all_layers(model):
                stack.enter_context(replaced(layer, **changes(layer)))
        stack.enter_context(at_rest(model, constants=True))
        yield


def trace(function: Callable[[dict[str, Any]], dict[str, Any]], specs: dict[str, tf.TensorSpec]) -> Any:
    """A concrete function whose inputs and outputs have the names of the dicts' keys."""
    named = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()}
    return tf.function(lambda **inputs: function(inputs), autograph=False).get_concrete_function(**named)
