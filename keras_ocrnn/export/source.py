"""The model that is exported: a private copy, with named inputs and outputs and data to try it on."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.copies import is_stateful, resting_copy
from keras_ocrnn.export.data import Data
from keras_ocrnn.export.report import Arrays, ExportError, Tensors, relative_error
from keras_ocrnn.native.tensor import Shape
from keras_ocrnn.rnn.traversal import all_layers

MAX_WEIGHT_BYTES = 2**30  # Both formats are single buffers of at most 2 GB.
_SAMPLE_ROWS = 3


def _names(structure: object, stem: str, layers: Iterable[keras.Layer | None]) -> list[str]:
    """`stem` for one tensor. For several: dict keys, names the user gave to layers, or `stem_0`, ..."""
    paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
    if len(paths) == 1:
        return [stem]
    names = []
    for i, (path, layer) in enumerate(itertools.zip_longest(paths, layers)):
        if any(isinstance(key, str) for key in path):
            names.append("_".join(map(str, path)))
        elif layer is not None and re.sub(r"_\d+$|_", "", layer.name) != type(layer).__name__.lower():
            names.append(layer.name)
        else:
            names.append(f"{stem}_{i}")
    names = [re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII) for name in names]
    return [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]


def _producers(model: keras.Model, side: str) -> list[keras.Layer | None]:
    """The layer that makes each of a functional model's `inputs` or `outputs`."""
    made_by = {id(t): layer for layer in model.layers for t in keras.tree.flatten(getattr(layer, "output", None))}
    return [made_by.get(id(tensor)) for tensor in getattr(model, side, None) or ()]


def _check_exportable(model: keras.Model) -> None:
    if keras.config.backend() != "tensorflow":
        raise ExportError(
            "Export needs Keras's TensorFlow backend. Save the model, and load it with KERAS_BACKEND=tensorflow."
        )
    if not isinstance(model, keras.Model) or not model.built:
        raise ExportError(f"Expected a `keras.Model` that has been built or trained. Received: model={model!r}")
    size = sum(int(np.prod(w.shape)) * 4 for w in model.weights)
    if size > MAX_WEIGHT_BYTES:
        raise ExportError(f"The weights take {size:,} bytes, and an export holds at most {MAX_WEIGHT_BYTES:,}.")
    for weight in model.weights:
        if keras.backend.is_float_dtype(weight.dtype) and not np.isfinite(weight.numpy()).all():
            raise ExportError(f"Weight '{weight.path}' holds NaN or infinity: training has diverged.")


def _any_batch(shape: Shape, dtype: object = "float32") -> tf.TensorSpec:
    return tf.TensorSpec((None, *shape[1:]), dtype)


class StatefulLayer(NamedTuple):
    place: int  # In `all_layers` of the model, or of any copy.
    states: list[object]  # A `tf.TensorSpec` in the place of each variable.


class Source:
    """The user's model as it was when the export began.

    Attributes:
        model: A copy that computes as Keras does. It is the reference of every check.
        specs: The inputs, by name.
        data: The user's data, or noise.
        sample: A small batch of it.
        sample_outputs: The model's outputs for that batch, by name.
        stateful: The layers that carry a state from call to call in the user's model.
    """

    def __init__(self, model: keras.Model, input_signature: object, data: object) -> None:
        _check_exportable(model)
        self._values = [(variable, tf.constant(variable.numpy())) for variable in model.variables]
        self.model = resting_copy(model)
        self.stateful = [
            StatefulLayer(place, keras.tree.map_structure(lambda state: _any_batch(state.shape), list(layer.states)))
            for place, layer in enumerate(all_layers(model))
            if is_stateful(layer) and layer.states
        ]
        given = self._signature(data) if input_signature is None else input_signature
        self._structure = keras.tree.map_structure(lambda s: tf.TensorSpec(s.shape, s.dtype or "float32"), given)
        names = _names(self._structure, "input", _producers(model, "inputs"))
        self.specs = dict(zip(names, keras.tree.flatten(self._structure), strict=True))
        self._output_layers = _producers(model, "outputs")

        tokens = any(isinstance(layer, keras.layers.Embedding) for layer in all_layers(model))
        self.data = Data.random(self.specs, tokens) if data is None else Data.read(data, self.specs)
        self.sample = self.data.first(_SAMPLE_ROWS)
        self.sample_outputs = self._repeatable_outputs()

    def constants(self) -> keras.StatelessScope:
        """A scope of this thread, in which variables read as the constants that they were, and stay unchanged."""
        with tf.init_scope():  # Eager values enter a graph only if it uses them, and are saved once.
            return keras.StatelessScope(self._values, initialize_variables=False)

    def structured(self, inputs: Tensors) -> object:
        """Named inputs in the structure that the model takes."""
        return keras.tree.pack_sequence_as(self._structure, [inputs[name] for name in self.specs])

    def call(self, twin: keras.Model, inputs: Tensors) -> Tensors:
        """Calls a copy of the model. Use it inside `constants`."""
        outputs = twin(
            self.structured({name: tf.convert_to_tensor(inputs[name]) for name in self.specs}), training=False
        )
        return dict(zip(_names(outputs, "output", self._output_layers), keras.tree.flatten(outputs), strict=True))

    def _repeatable_outputs(self) -> Arrays:
        with self.constants():
            first, second = (keras.tree.map_structure(np.asarray, self.call(self.model, self.sample)) for _ in range(2))
        for name in (name for name, output in first.items() if not np.isfinite(output).any()):
            raise ExportError(f"Keras itself gives NaN or infinity for `{name}`, on {self.data}.")
        if any(relative_error(second[name], output) > 1e-5 for name, output in first.items()):
            raise ExportError(
                "Two calls of the model on the same input differ, and an export always gives the same output. A layer "
                "draws random numbers outside training, or keeps a state of its own in a variable."
            )
        return first

    def _signature(self, data: object) -> object:
        """The model's inputs as `tf.TensorSpec`s, with a free batch."""
        model = self.model
        if getattr(model, "inputs", None):
            declared = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
            return keras.tree.map_structure(lambda tensor: _any_batch(tensor.shape, tensor.dtype), declared)
        if isinstance(data, np.ndarray | dict | list | tuple):
            signature = keras.tree.map_structure(
                lambda a: _any_batch(a.shape, "float32" if a.dtype.kind == "f" else a.dtype),
                keras.tree.map_structure(np.asarray, data),
            )
        elif shapes := (model.get_build_config() or {}).get("input_shape"):
            signature = keras.tree.map_shape_structure(_any_batch, shapes)
        else:
            raise ExportError(
                "The shape of this model's input is unknown. Pass `input_signature` or `representative_data`."
            )
        # A subclassed model declares no length, so it is free unless the model fails without it.
        free = keras.tree.map_structure(
            lambda s: s if s.shape.rank < 3 else _any_batch((None, None, *s.shape[2:]), s.dtype), signature
        )
        try:
            with self.constants():
                tf.function(lambda x: model(x), autograph=False).get_concrete_function(free)
        except ValueError, TypeError:
            return signature
        return free


@contextlib.contextmanager
def opened(model: keras.Model, input_signature: object, data: object) -> Iterator[Source]:
    """The model's `Source`, for a block that computes on the CPU: a GPU may round products to TF32."""
    with tf.device("/CPU:0"):
        try:
            source = Source(model, input_signature, data)
            with source.constants():
                yield source
        except tf.errors.InvalidArgumentError as error:  # A sequence may be too short, or a token id too large.
            tried_on = "random input" if data is None else "all of `representative_data`"
            raise ExportError(f"The model itself cannot run on {tried_on}: {error.message[:600]}") from error
