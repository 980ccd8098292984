"""Export to a SavedModel, for TF Serving."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.freeze import advice, freeze_cells, frozen, trace
from keras_ocrnn.export.interface import Interface
from keras_ocrnn.export.loops import tensorflow_loop
from keras_ocrnn.export.report import Arrays, ExportError, Report, check, latency_ms, tolerance_for
from keras_ocrnn.export.streaming import Stream
from keras_ocrnn.files import PathLike, new_output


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


def _op_names(functions: list[Any]) -> tuple[str, ...]:
    graphs = [function.graph.as_graph_def() for function in functions]
    nodes = [
        node for graph in graphs for node in (*graph.node, *(n for f in graph.library.function for n in f.node_def))
    ]
    return tuple(sorted({node.op for node in nodes}))


def to_saved_model(
    model: keras.Model,
    path: PathLike,
    streaming: bool = False,
    representative_data: Any = None,
    *,
    version: int | None = None,
    tolerance: float | None = None,
    input_signature: Any = None,
) -> Report:
    """Adds `model` as a new version to a TF Serving model folder, once it has agreed with Keras.

    Args:
        model: A built Keras model. It is left as it was.
        path: The folder that the server gets as `--model_base_path`.
        streaming: Whether to add, beside `serving_default`, a signature `streaming` that runs one
            time step as `to_tflite(..., streaming=True)` does.
        representative_data: Real input to check the export on. Without any, the check uses random
            input. None of it is stored: the warm-up requests hold zeros.
        version: The number of the new version. Defaults to one more than the highest there.
        tolerance: The largest accepted difference from Keras, as a fraction of its largest output.
            Defaults to 1e-4.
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
    base, tolerance = Path(path), tolerance_for(tolerance)
    if base.is_file() or (base / "saved_model.pb").exists():
        raise FileExistsError(f"{base} is a file or a SavedModel. Expected a folder to hold numbered versions.")
    if version is None:
        version = 1 + max((int(entry.name) for entry in base.glob("*") if entry.name.isdecimal()), default=0)
    if not isinstance(version, int) or version < 0:
        raise ExportError(f"Argument `version` must be a whole number, zero or more. Received: version={version!r}")

    with new_output(base / str(version)) as draft:
        interface = Interface(model, input_signature, representative_data)
        cells = freeze_cells(model)

        def whole(inputs: dict[str, Any]) -> dict[str, Any]:
            with frozen(model, cells, lambda _: tensorflow_loop):
                return interface(inputs)

        signatures = {"serving_default": trace(whole, interface.specs)}
        one = interface.one_sequence()
        requests = {"serving_default": {name: tf.zeros_like(array).numpy() for name, array in one.items()}}
        if streaming:
            stream = Stream(interface, cells, tensorflow_loop)
            signatures["streaming"], requests["streaming"] = stream.trace(), stream.zeros()
        root = tf.Module()
        # The tables of lookup layers are the only state that is not a constant.
        root.tables = [
            t
            for t in tf.train.TrackableView(model).descendants()
            if isinstance(t, tf.saved_model.experimental.TrackableResource)
        ]
        tf.saved_model.save(root, draft, signatures)
        (draft / "assets.extra").mkdir()
        with tf.io.TFRecordWriter(str(draft / "assets.extra" / "tf_serving_warmup_requests")) as writer:
            for name, inputs in requests.items():
                writer.write(_warmup_record(name, inputs))

        loaded = tf.saved_model.load(draft)
        serve = loaded.signatures["serving_default"]
        runs = [[{name: np.asarray(t) for name, t in serve(**batch).items()} for batch in interface.samples]]
        if streaming:
            runs.append([stream.play(loaded.signatures["streaming"], batch) for batch in interface.samples])
        error = max(check(found, interface.expected, tolerance, advice(cells)) for found in runs)
        latency = latency_ms(lambda: serve(**one))
        size = sum(file.stat().st_size for file in draft.rglob("*") if file.is_file())
    shapes = {name: tuple(spec.shape) for name, spec in interface.specs.items()}
    return Report(
        base / str(version),
        size,
        _op_names(list(signatures.values())),
        error,
        latency,
        shapes,
        tuple(interface.expected[0]),
    )
