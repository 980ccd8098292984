"""Private copies of layers, which an export may change and call while the user's model is in use elsewhere.

Keras can clone only what it can serialise, which rules out most subclassed models. So these copies are made
attribute by attribute. They share the variables, which an export reads once and never writes.
"""

import contextlib
import copy
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import keras
import tensorflow as tf

from keras_ocrnn.export.report import ExportError
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.base_cell import BaseCell
from keras_ocrnn.rnn.traversal import all_layers


def _refuse_to_build(name: str, *_: object, **__: object) -> None:
    raise ExportError(f"Layer '{name}' has no weights yet. Train the model, or call it once, before the export.")


def _holds_a_layer(parts: Iterable[object]) -> bool:
    return any(isinstance(leaf, keras.Layer) for leaf in keras.tree.flatten(list(parts)))


def _is_the_user_s(value: object) -> bool:
    """Whether it is a plain object of a class from outside the libraries, whose own helpers must stay shared."""
    package = type(value).__module__.partition(".")[0]
    return hasattr(value, "__dict__") and package not in ("builtins", "keras", "keras_ocrnn", "tensorflow")


class _Copier:
    """Copies layers, and whatever else leads from one layer to another: containers, functions and helper objects."""

    def __init__(self) -> None:
        self._twins: dict[int, object] = {}

    def _filled(self, twin: object, original: object) -> object:
        self._twins[id(original)] = twin
        vars(twin).update({name: self.copy(value) for name, value in dict(vars(original)).items()})
        return twin

    def _layer(self, layer: keras.Layer) -> keras.Layer:
        twin = self._filled(object.__new__(type(layer)), layer)  # `copy.copy` would save and load it.
        vars(twin)["build"] = functools.partial(_refuse_to_build, layer.name)  # Keras's would build the original.
        # Keras does not publish a functional model's graph. tests/export/test_untouched.py guards its use here.
        for nodes in vars(twin).get("_nodes_by_depth", {}).values():
            nodes[:] = map(copy.copy, nodes)
            for node in nodes:
                node.operation = self.copy(node.operation)
        return twin

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        def cell(old: types.CellType) -> types.CellType:
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                if _holds_a_layer([old.cell_contents]):
                    return types.CellType(self.copy(old.cell_contents))
            return old

        cells = tuple(map(cell, function.__closure__ or ()))
        if all(map(operator.is_, cells, function.__closure__ or (), strict=True)):
            return function
        twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    def copy(self, value: object) -> object:
        if id(value) in self._twins:
            return self._twins[id(value)]
        if isinstance(value, keras.Layer):
            return self._layer(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, functools.partial):
            keywords = {name: self.copy(item) for name, item in value.keywords.items()}
            return functools.partial(
                cast(Callable[..., object], self.copy(value.func)), *map(self.copy, value.args), **keywords
            )
        if isinstance(value, dict):
            return {key: self.copy(item) for key, item in list(value.items())}
        if isinstance(value, list):
            return [self.copy(item) for item in value]
        if isinstance(value, set):
            return set(value)
        if isinstance(value, tuple) and _holds_a_layer(value):
            return keras.tree.map_structure(self.copy, value)
        if _is_the_user_s(value) and _holds_a_layer(vars(value).values()):
            return self._filled(copy.copy(value), value)
        return value


def copy_of(layer: keras.Layer, **changes: object) -> keras.Layer:
    """A copy of `layer` and of every layer in it. `changes` are attributes of the outermost."""
    twin = _Copier().copy(layer)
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
