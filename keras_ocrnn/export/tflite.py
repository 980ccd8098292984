"""Export to TFLite, for LiteRT and TFLite Micro."""

import functools
from pathlib import Path

import keras

from keras_ocrnn.export.calibration import calibrate, check_quantization
from keras_ocrnn.export.check import Mismatch, Tolerances, check
from keras_ocrnn.export.converted import Converted
from keras_ocrnn.export.frozen.target import Target
from keras_ocrnn.export.lite import fences, for_micro, integer, reshapes, runtime, weights
from keras_ocrnn.export.lite.flatbuffer import File
from keras_ocrnn.export.report import Report
from keras_ocrnn.export.source import opened
from keras_ocrnn.export.streaming import Stream, check_options
from keras_ocrnn.files import PathLike, new_output
from ocrnn_runner import WHOLE_SEQUENCES

QUANTIZATIONS = ("float16", "dynamic", "int8")


def _finished(converted: Converted, target: Target) -> bytes:
    form, suits_micro = converted.form, target.streaming and target.quantize in (None, "int8")
    file = File(for_micro.respelled(converted.content, form.example()) if suits_micro else converted.content)
    if target.quantize == "int8":
        integer.quantize(file, functools.partial(calibrate, form), target)
    elif target.quantize:
        weights.quantize(file, target.quantize)
    else:
        fences.remove(file)
    for graph in file.graphs:
        reshapes.protect_from_overwriting(graph)
    file.put_in_order("inputs", form.specs)
    file.put_in_order("outputs", form.outputs)
    return file.pack()


def to_tflite(
    model: keras.Model,
    path: PathLike,
    streaming: bool = False,
    quantize: str | None = None,
    representative_data: object = None,
    *,
    integer_io: bool = False,
    window: int | None = None,
    steps_per_call: int | None = None,
    tolerance: float | None = None,
    input_signature: object = None,
    overwrite: bool = False,
) -> Report:
    """Writes `model` as a TFLite file of builtin operators, once it has run and agreed with Keras.

    Args:
        model: A built Keras model. It is only read, so it may be in use on another thread.
        path: The file to write.
        streaming: Whether to export a call of one hop of time steps, which takes `input`, `state_0`, ... and
            returns `output`, `next_state_0`, .... States start at zero.
        quantize: `None`; `"float16"`; `"dynamic"` for 8-bit weights; or `"int8"` for 8-bit
            weights and 16-bit integer arithmetic.
        representative_data: Real input, as `model.predict` takes it: whole sequences, also for
            streaming. All of it checks the export, and calibrates `"int8"`, which needs it.
            Without any, the check uses random input.
        integer_io: Whether inputs, outputs and states are 16-bit integers, for an NPU or a chip without an FPU.
            It needs `"int8"`. Otherwise they are float32 in every mode.
        window: The number of steps that a mean, a maximum or `Flatten` covers in a stream. Defaults to
            the model's length, or else the data's.
        steps_per_call: The number of steps that a streaming call takes, a multiple of the hop. The hop,
            which is the default, is the product of the model's strides.
        tolerance: The largest accepted difference from Keras, as a fraction of its largest
            output. Defaults to 1e-4, and 1e-3 on long streams; with `quantize`, to 0.1.
        input_signature: A `tf.TensorSpec` for each input, to use instead of the model's shapes.
        overwrite: Whether to replace an existing file.

    Returns:
        A `Report` of size, operators, error and latency, and of the timing of a stream.

    Raises:
        ExportError: If the model cannot be converted, or the result is past `tolerance`.

    Example:

    ```python
    print(ko.export.to_tflite(model, "model.tflite"))
    ko.export.to_tflite(model, "step.tflite", streaming=True, quantize="int8", representative_data=x)
    ```
    """
    check_quantization(quantize, QUANTIZATIONS, representative_data, integer_io)
    tolerances = Tolerances.of(tolerance, quantize)
    check_options(streaming, window=window, steps_per_call=steps_per_call)

    with new_output(path, overwrite) as draft, opened(model, input_signature, representative_data) as source:
        target = Target(is_tflite=True, quantize=quantize, streaming=streaming, integer_io=integer_io)
        converted = Converted(source, target, window, steps_per_call)
        form, content = converted.form, _finished(converted, target)
        try:
            error, reset_after = check(form, runtime.both_ways(content), tolerances)
        except Mismatch as mismatch:
            raise converted.explained(mismatch) from None

        file = File(content)
        layout = form.layout._replace(reset_after=reset_after) if isinstance(form, Stream) else None
        file.model.description = layout.description() if layout else WHOLE_SEQUENCES
        content = file.pack()
        latency = runtime.latency(content, form.example())
        draft.write_bytes(content)
    return Report(
        Path(path),
        len(content),
        file.op_names(),
        error,
        latency,
        form.shapes,
        form.outputs,
        file.scales(),
        in_float=file.float_op_names() if quantize == "int8" else (),
        **form.facts() | {"reset_after": reset_after},
    )
