"""A model seen from outside: named inputs and outputs, and data to try it on."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.freeze import at_rest
from keras_ocrnn.export.report import Arrays, ExportError
from keras_ocrnn.rnn.traversal import all_layers

MAX_SAMPLES = 256
MAX_WEIGHT_BYTES = 2**30  # Both formats are single buffers of at most 2 GB.
_BATCH = 32
_TRIAL_LENGTH = 131


def _names(structure: Any, stem: str, layers: Iterable[Any]) -> list[str]:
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


def _producers(model: keras.Model, side: str) -> list[Any]:
    """The layer that makes each of a functional model's `inputs` or `outputs`."""
    made_by = {id(t): layer for layer in model.layers for t in keras.tree.flatten(getattr(layer, "output", None))}
    return [made_by.get(id(tensor)) for tensor in getattr(model, side, None) or ()]


def _signature_of(model: keras.Model, example: Any) -> Any:
    """The model's inputs as `tf.TensorSpec`s. The batch is free unless a stateful layer fixes it."""
    fixed = any(getattr(layer, "stateful", False) for layer in all_layers(model))

    def spec(shape: Any, dtype: Any = "float32") -> tf.TensorSpec:
        return tf.TensorSpec((shape[0] if fixed else None, *shape[1:]), dtype)

    if getattr(model, "inputs", None):
        return keras.tree.map_structure(
            lambda t: spec(t.shape, t.dtype), model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        )
    if example is not None:
        signature = keras.tree.map_structure(
            lambda a: spec(a.shape, "float32" if a.dtype.kind == "f" else a.dtype), example
        )
    elif shapes := (model.get_build_config() or {}).get("input_shape"):
        signature = keras.tree.map_shape_structure(spec, shapes)
    else:
        raise ExportError(
            "The shape of this model's input is unknown. Pass `input_signature` or `representative_data`."
        )
    # A subclassed model declares no length, so it is free unless the model fails without it.
    free = keras.tree.map_structure(
        lambda s: s if s.shape.rank < 3 else spec((s.shape[0], None, *s.shape[2:]), s.dtype), signature
    )
    try:
        with at_rest(model):
            tf.function(lambda x: model(x), autograph=False).get_concrete_function(free)
    except (ValueError, TypeError):
        return signature
    return free


def _batches(data: Any, specs: dict[str, tf.TensorSpec]) -> Iterator[Arrays]:
    """Checked arrays by input name, from arrays or from an iterable of batches or of single sequences."""
    if callable(data):
        data = data()
    listed = isinstance(data, list | tuple) and len(data) == len(specs)
    whole = listed or isinstance(data, dict | str) or hasattr(data, "__array__") or not isinstance(data, Iterable)
    wanted = [spec.shape for spec in specs.values()]
    for batch in [data] if whole else data:
        if isinstance(batch, tuple) and len(keras.tree.flatten(batch)) > len(specs):
            batch = batch[0]  # Drops the targets.
        if isinstance(batch, dict) and batch.keys() == specs.keys():
            batch = [batch[name] for name in specs]
        arrays = [np.asarray(array) for array in keras.tree.flatten(batch)]
        if not whole and [array.ndim + 1 for array in arrays] == [shape.rank for shape in wanted]:
            arrays = [array[None] for array in arrays]
        shapes = [array.shape for array in arrays]
        if len(shapes) != len(wanted) or not all(
            s and w[1:].is_compatible_with(s[1:]) and s[0] == shapes[0][0] for s, w in zip(shapes, wanted, strict=True)
        ):
            raise ExportError(
                f"Expected `representative_data` with shapes {list(map(tuple, wanted))}. Received shapes: {shapes}"
            )
        for array, spec in zip(arrays, specs.values(), strict=True):
            if spec.dtype != tf.string and not (array.dtype.kind in "biuf" and np.isfinite(array).all()):
                raise ExportError("`representative_data` must hold finite numbers, and it holds NaN, infinity or text.")
        yield dict(zip(specs, arrays, strict=True))


class Interface:
    """A model as a function between flat dicts of tensors, with batches of input to run it on."""

    def __init__(self, model: keras.Model, input_signature: Any, data: Any) -> None:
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

        self.model = model
        if input_signature is None:
            declared = getattr(model, "inputs", None)
            known = declared or not isinstance(data, np.ndarray | dict | list | tuple)
            input_signature = _signature_of(model, None if known else keras.tree.map_structure(np.asarray, data))
        self._structure = keras.tree.map_structure(
            lambda s: tf.TensorSpec(s.shape, s.dtype or "float32"), input_signature
        )
        names = _names(self._structure, "input", _producers(model, "inputs"))
        self.specs = dict(zip(names, keras.tree.flatten(self._structure), strict=True))
        self.samples = [self._random_batch()] if data is None else self._read(data)
        with at_rest(model):
            self.expected = [{name: np.asarray(t) for name, t in self(batch).items()} for batch in self.samples]

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        flat = [tf.convert_to_tensor(inputs[name]) for name in self.specs]
        outputs = self.model(keras.tree.pack_sequence_as(self._structure, flat), training=False)
        return dict(
            zip(_names(outputs, "output", _producers(self.model, "outputs")), keras.tree.flatten(outputs), strict=True)
        )

    def one_sequence(self) -> Arrays:
        """The smallest batch that the model takes."""
        return {name: array[: self.specs[name].shape[0] or 1] for name, array in self.samples[0].items()}

    def _random_batch(self) -> Arrays:
        """Values below 2, which are valid token ids too, with some all-zero steps for masks to act on."""
        rng, batch = np.random.default_rng(0), {}
        tokens = any(isinstance(layer, keras.layers.Embedding) for layer in all_layers(self.model))
        for name, spec in self.specs.items():
            if spec.dtype == tf.string:
                raise ExportError(f"Input `{name}` is text. Pass `representative_data` to check the export on.")
            shape = [size or (_TRIAL_LENGTH if axis else 3) for axis, size in enumerate(spec.shape)]
            values = rng.uniform(0, 2 if tokens or not spec.dtype.is_floating else 1, shape)
            if len(shape) > 2:
                values[1::2, 1::5] = 0
            batch[name] = values.astype(spec.dtype.as_numpy_dtype)
        return batch

    def _read(self, data: Any) -> list[Arrays]:
        """The first `MAX_SAMPLES` sequences, in batches that the model takes."""
        samples, room = [], MAX_SAMPLES
        fixed = next(iter(self.specs.values())).shape[0]
        dtypes = {name: spec.dtype.as_numpy_dtype for name, spec in self.specs.items()}
        for batch in _batches(data, self.specs):
            count = min(len(next(iter(batch.values()))), max(room, fixed or 0))
            count -= count % (fixed or 1)
            for start in range(0, count, fixed or _BATCH):
                rows = slice(start, min(start + (fixed or _BATCH), count))
                samples.append({name: np.ascontiguousarray(a[rows], dtypes[name]) for name, a in batch.items()})
            room -= count or 1
            if room <= 0:
                break
        if not samples:
            raise ExportError(f"`representative_data` must hold a batch of at least {fixed or 1} sequences.")
        return samples
