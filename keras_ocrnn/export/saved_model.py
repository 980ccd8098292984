"""Export to a SavedModel, for TF Serving."""

from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.advice import explained
from keras_ocrnn.export.check import Mismatch, Tolerances, Verdict, check
from keras_ocrnn.export.disk import plain_os_errors
from keras_ocrnn.export.form import Form, Runtime
from keras_ocrnn.export.frozen.layers import Freezer
from keras_ocrnn.export.frozen.target import Target
from keras_ocrnn.export.report import Arrays, ExportError, Report, latency_ms
from keras_ocrnn.export.source import opened
from keras_ocrnn.export.streaming import Stream, check_options
from keras_ocrnn.export.whole import Whole
from keras_ocrnn.files import PathLike, new_output

type _Function = tf.types.experimental.ConcreteFunction
_TARGET = Target(is_tflite=False)


def _field(number: int, content: bytes) -> bytes:
    """One length-delimited protobuf field."""
    size, header = len(content), [number << 3 | 2]
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes([*header, size]) + content


def _warmup_record(signature: str, inputs: Arrays) -> bytes:
    """A `PredictionLog` of one request.

    The package with TF Serving's own classes pins TensorFlow's version, so only the tests use it.
    """
    entries = (
        _field(1, name.encode()) + _field(2, tf.make_tensor_proto(value).SerializeToString())
        for name, value in inputs.items()
    )
    request = _field(1, _field(3, signature.encode())) + b"".join(_field(2, entry) for entry in entries)
    return _field(6, _field(1, request))


def _op_names(functions: list[_Function]) -> tuple[str, ...]:
    graphs = [function.graph.as_graph_def() for function in functions]
    nodes = [
        node for graph in graphs for node in (*graph.node, *(n for f in graph.library.function for n in f.node_def))
    ]
    return tuple(sorted({node.op for node in nodes}))


def _write(model: keras.Model, forms: Mapping[str, Form], folder: Path) -> tuple[str, ...]:
    """Returns the names of the operators."""
    signatures, root = {name: form.trace() for name, form in forms.items()}, tf.Module()
    # The tables of lookup layers are the only state that is not a constant.
    parts = tf.train.TrackableView(model).descendants()
    root.tables = [part for part in parts if isinstance(part, tf.saved_model.experimental.TrackableResource)]
    tf.saved_model.save(root, folder, signatures)
    (folder / "assets.extra").mkdir()
    with tf.io.TFRecordWriter(str(folder / "assets.extra" / "tf_serving_warmup_requests")) as writer:
        for name, form in forms.items():
            zeros = {key: tf.zeros_like(array).numpy() for key, array in form.example().items()}
            writer.write(_warmup_record(name, zeros))
    return _op_names(list(signatures.values()))


def _as_runtime(signature: _Function) -> Runtime:
    return lambda inputs: {name: np.asarray(tensor) for name, tensor in signature(**inputs).items()}


def _checked(form: Form, signature: _Function, tolerances: Tolerances) -> Verdict:
    try:
        return check(form, {"TensorFlow": _as_runtime(signature)}, tolerances)
    except Mismatch as mismatch:
        raise explained(mismatch, form, _TARGET) from None


def to_saved_model(
    model: keras.Model,
    path: PathLike,
    streaming: bool = False,
    representative_data: object = None,
    *,
    version: int | None = None,
    window: int | None = None,
    steps_per_call: int | None = None,
    tolerance: float | None = None,
    input_signature: object = None,
) -> Report:
    """Adds `model` as a new version to a TF Serving model folder, once it has agreed with Keras.

    Args:
        model: A built Keras model. It is only read, so it may be in use on another thread.
        path: The folder that the server gets as `--model_base_path`.
        streaming: Whether to add, beside `serving_default`, a signature `streaming` that runs one
            hop of time steps as `to_tflite(..., streaming=True)` does.
        representative_data: Real input to check the export on. Without any, the check uses random
            input. None of it is stored: the warm-up requests hold zeros.
        version: The number of the new version. Defaults to one more than the highest there.
        window: As for `to_tflite`.
        steps_per_call: Likewise.
        tolerance: The largest accepted difference from Keras, as a fraction of its largest output.
            Defaults to 1e-4, and 1e-3 on long streams.
        input_signature: A `tf.TensorSpec` for each input, to use instead of the model's shapes.

    Returns:
        A `Report`, whose `path` is the version's folder.

    Raises:
        ExportError: If the result differs from Keras by more than `tolerance`.

    Example:

    ```python
    ko.export.to_saved_model(model, "serving/digits")  # Writes serving/digits/1.
    ```
    """
    base, tolerances = Path(path), Tolerances.of(tolerance)
    if base.is_file() or (base / "saved_model.pb").exists():
        raise FileExistsError(f"{base} is a file or a SavedModel. Expected a folder to hold numbered versions.")
    if version is None:
        version = 1 + max((int(entry.name) for entry in base.glob("*") if entry.name.isdecimal()), default=0)
    if not isinstance(version, int) or version < 0:
        raise ExportError(f"Argument `version` must be a whole number, zero or more. Received: version={version!r}")
    check_options(streaming, window=window, steps_per_call=steps_per_call)

    folder = base / str(version)
    with new_output(folder) as draft, opened(model, input_signature, representative_data) as source:
        freezer = Freezer(_TARGET)
        whole = Whole(source, freezer)
        forms: dict[str, Form] = {"serving_default": whole}
        if streaming:
            forms["streaming"] = Stream(source, freezer, window, steps_per_call)
        with plain_os_errors(folder):
            ops = _write(model, forms, draft)

        loaded = tf.saved_model.load(draft)
        verdicts = [_checked(form, loaded.signatures[name], tolerances) for name, form in forms.items()]
        example = whole.example()
        latency = latency_ms(lambda: loaded.signatures["serving_default"](**example))
        size = sum(file.stat().st_size for file in draft.rglob("*") if file.is_file())
    error = max(verdict.error for verdict in verdicts)
    facts = forms.get("streaming", whole).facts() | {"reset_after": verdicts[-1].reset_after}
    return Report(folder, size, ops, error, latency, whole.shapes, whole.outputs, scales={}, in_float=(), **facts)
