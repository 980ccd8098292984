"""Private copies of layers, which an export may change and call while the user's model is in use elsewhere.

Keras can clone only what it can serialise, which rules out most subclassed models. So these copies are made
attribute by attribute. They share the variables, which an export reads once and never writes.
"""

import contextlib
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from keras_ocrnn.export.report import ExportError
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.base_cell import BaseCell
from keras_ocrnn.rnn.traversal import all_layers


def _refuse_to_build(name: str, *_: object, **__: object) -> None:
    raise ExportError(f"Layer '{name}' has no weights yet. Train the model, or call it once, before the export.")


class _Copier:
    def __init__(self) -> None:
        self._twins: dict[int, keras.Layer] = {}

    def layer(self, layer: keras.Layer) -> keras.Layer:
        if id(layer) in self._twins:
            return self._twins[id(layer)]
        twin = self._twins[id(layer)] = object.__new__(type(layer))
        own = vars(twin)
        own.update({name: self._value(value) for name, value in dict(vars(layer)).items()})
        own["build"] = functools.partial(_refuse_to_build, layer.name)  # The layer's own would build the original.
        # Keras does not publish a functional model's graph. tests/export/test_untouched.py guards its use here.
        for nodes in own.get("_nodes_by_depth", {}).values():
            nodes[:] = map(copy.copy, nodes)
            for node in nodes:
                node.operation = self._value(node.operation)
        return twin

    def _value(self, value: object) -> object:
        if isinstance(value, keras.Layer):
            return self.layer(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._value(value.__self__))
        if isinstance(value, dict):
            return {key: self._value(item) for key, item in list(value.items())}
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if isinstance(value, tuple) and any(isinstance(item, keras.Layer) for item in keras.tree.flatten(value)):
            return keras.tree.map_structure(self._value, value)
        return set(value) if isinstance(value, set) else value


def copy_of(layer: keras.Layer, **changes: object) -> keras.Layer:
    """A copy of `layer` and of every layer in it. `changes` are attributes of the outermost."""
    twin = _Copier().layer(layer)
    vars(twin).update(changes)
    return twin


def is_stateful(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.RNN | BaseCell) and bool(layer.stateful)


def _compiled_loop(layer: keras.layers.RNN) -> Callable[..., object]:
    """Keras's own loop, traced once for any batch and length. Run eagerly, it takes milliseconds per step."""
    function = tf.function(functools.partial(type(layer).inner_loop, layer), autograph=False)

    def free(tensor: Tensor | None, axes: int) -> tf.TensorSpec | None:
        return None if tensor is None else tf.TensorSpec((*[None] * axes, *tensor.shape[axes:]), tensor.dtype)

    def inner_loop(
        sequences: Tensor, initial_state: list[Tensor], mask: Tensor | None, training: bool = False
    ) -> object:
        if not tf.executing_eagerly():
            return function.python_function(sequences, initial_state, mask, training)
        state_specs = keras.tree.map_structure(lambda state: free(state, 1), initial_state)
        mask_specs = keras.tree.map_structure(lambda part: free(part, 2), mask)
        traced = function.get_concrete_function(free(sequences, 2), state_specs, mask_specs, training)
        return traced(sequences, initial_state, mask, training)

    return inner_loop


def resting_copy(model: keras.Model) -> keras.Model:
    """A copy that computes in float32 if the model is mixed, and starts each call from zero states."""
    twin = copy_of(model)
    for layer in all_layers(twin):
        if layer.dtype_policy.name.startswith("mixed_"):
            layer.dtype_policy = "float32"
        if hasattr(layer, "use_cudnn"):
            vars(layer)["use_cudnn"] = False  # That kernel would move to a GPU, which may round to TF32.
        if isinstance(layer, keras.layers.RNN):
            vars(layer).update(unroll=False, inner_loop=_compiled_loop(layer))
        if is_stateful(layer):
            vars(layer).pop("_untracked", None)  # It holds our layers' states, and is still the original's.
            vars(layer).update(stateful=False, _expected_batch_size=None)
    return twin


@dataclasses.dataclass
class Carried:
    """Stands for a stateful layer's variable, with any number of rows."""

    tensor: Tensor

    def assign(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> Tensor:
        return tf.convert_to_tensor(self.tensor, dtype)


@contextlib.contextmanager
def carrying(twin: keras.Layer, states: Sequence[object]) -> Iterator[None]:
    """Makes a layer of a resting copy stateful again, with `Carried` objects in the structure of its states."""
    object.__setattr__(twin, "states", states)
    vars(twin)["stateful"] = True
    try:
        yield
    finally:
        vars(twin)["stateful"] = False
