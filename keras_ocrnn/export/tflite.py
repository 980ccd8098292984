"""Export to TFLite, for LiteRT and TFLite Micro."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_ocrnn.export import integer
from keras_ocrnn.export.flatbuffer import File
from keras_ocrnn.export.freeze import advice, freeze_cells, frozen, trace
from keras_ocrnn.export.interface import Interface
from keras_ocrnn.export.loops import Loop, tflite_loop
from keras_ocrnn.export.report import Arrays, ExportError, Report, check, latency_ms, tolerance_for
from keras_ocrnn.export.streaming import Stream
from keras_ocrnn.files import PathLike, new_output
from keras_ocrnn.rnn.rotation.cell import RotationRNNCell
from keras_ocrnn.rnn.rotation.stack import RotationStack

QUANTIZATIONS = ("float16", "dynamic", "int8")


def _unrolled_loop(cell: keras.Layer) -> Loop:
    """LiteRT keeps a copy of the weights per unrolled step, and they should fit the cache together."""
    if isinstance(cell, RotationRNNCell | RotationStack):
        return tflite_loop  # Their loop is over chunks of steps, and unrolling it would double the file.
    return functools.partial(tflite_loop, unroll=int(np.clip(2**17 // max(cell.count_params(), 1), 1, 16)))


def _convert(function: Any, quantize: str | None) -> bytes:
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    if quantize in ("float16", "dynamic"):
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if quantize == "float16":
        converter.target_spec.supported_types = [tf.float16]
    try:
        return converter.convert()
    except Exception as error:  # The converter's own error class is not public, and derives from this.
        missing = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
        cause = (
            f"it has no builtin operator for {', '.join(missing)} as the model uses it" if missing else str(error)[:500]
        )
        raise ExportError(f"TFLite cannot hold this model: {cause}. `to_saved_model` has no such limit.") from error


def _run(
    interface: Interface, stream: Stream | None, content: bytes, watch: Callable[[Arrays], None] | None = None
) -> list[Arrays]:
    """The file's outputs for each batch of samples."""
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if watch else OpResolverType.AUTO
    signature = Interpreter(model_content=content, experimental_op_resolver_type=resolver).get_signature_runner()

    def call(**inputs: np.ndarray) -> Arrays:
        outputs = signature(**inputs)
        if watch:
            watch(outputs)
        return outputs

    try:
        return [stream.play(call, batch) if stream else call(**batch) for batch in interface.samples]
    except RuntimeError as error:
        raise ExportError(f"LiteRT cannot run the converted model, so nothing was written: {error}") from error


def _latency(content: bytes, inputs: Arrays) -> float:
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.get_signature_runner()(**inputs)  # Sizes and fills the inputs.
    return latency_ms(interpreter.invoke)


def to_tflite(
    model: keras.Model,
    path: PathLike,
    streaming: bool = False,
    quantize: str | None = None,
    representative_data: Any = None,
    *,
    tolerance: float | None = None,
    input_signature: Any = None,
    overwrite: bool = False,
) -> Report:
    """Writes `model` as a TFLite file of builtin operators, once it has run and agreed with Keras.

    Args:
        model: A built Keras model. It is left as it was.
        path: The file to write.
        streaming: Whether to export one time step, which takes `input`, `state_0`, ... and
            returns `output`, `next_state_0`, .... States start at zero.
        quantize: `None`; `"float16"`; `"dynamic"` for 8-bit weights; or `"int8"` for 8-bit
            weights and 16-bit integer arithmetic. Inputs, outputs and states stay float32.
        representative_data: Real input, as `model.predict` takes it: whole sequences, also for
            streaming. The first 256 calibrate `"int8"`, which needs them, and check the export.
            Without any, the check uses random input.
        tolerance: The largest accepted difference from Keras, as a fraction of its largest
            output. Defaults to 1e-4, or 0.1 with `quantize`.
        input_signature: A `tf.TensorSpec` for each input, to use instead of the model's shapes.
        overwrite: Whether to replace an existing file.

    Returns:
        A `Report` of size, operators, error and latency.

    Raises:
        ExportError: If the model cannot be converted, or the result is past `tolerance`.

    Example:

    ```python
    print(ko.export.to_tflite(model, "model.tflite"))
    ko.export.to_tflite(model, "step.tflite", streaming=True, quantize="int8", representative_data=x)
    ```
    """
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise ExportError(
            f"Argument `quantize` must be None or one of {QUANTIZATIONS}. Received: quantize={quantize!r}"
        )
    if quantize == "int8" and representative_data is None:
        raise ExportError('`quantize="int8"` needs `representative_data`, real input on which to measure ranges.')
    tolerance = tolerance_for(tolerance, quantize)

    with new_output(path, overwrite) as draft:
        interface = Interface(model, input_signature, representative_data)
        for other in (w for w in model.weights if w.dtype in ("float16", "bfloat16", "float64")):
            raise ExportError(
                f"TFLite needs float32 or mixed-precision layers, and weight '{other.path}' is {other.dtype}."
            )
        cells = freeze_cells(model, quantize)
        stream = Stream(interface, cells, tflite_loop) if streaming else None

        def whole(inputs: dict[str, Any]) -> dict[str, Any]:
            with frozen(model, cells, (lambda _: tflite_loop) if quantize else _unrolled_loop):
                return interface(inputs)

        function, specs = (stream.trace(), stream.specs) if stream else (trace(whole, interface.specs), interface.specs)
        outputs = (*interface.expected[0], *(f"next_{name}" for name in (stream.states if stream else ())))
        file = File(_convert(function, quantize))
        file.put_in_order("inputs", specs)
        file.put_in_order("outputs", outputs)
        content = file.pack()
        run = functools.partial(_run, interface, stream)
        if quantize == "int8":
            content = integer.quantize(content, run)
        remedy = "Pass real `representative_data`, quantise less, or raise `tolerance`." if quantize else ""
        error = check(run(content), interface.expected, tolerance, advice(cells) or remedy)

        shapes = {name: tuple(spec.shape) for name, spec in specs.items()}
        latency = _latency(content, stream.zeros() if stream else interface.one_sequence())
        draft.write_bytes(content)
    return Report(Path(path), len(content), File(content).op_names(), error, latency, shapes, outputs)
