"""Converts a function to a TFLite file, and runs such files."""

import contextlib
import re
import tempfile
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_ocrnn.export.disk import plain_os_errors
from keras_ocrnn.export.form import Runtime
from keras_ocrnn.export.lite.flatbuffer import File
from keras_ocrnn.export.report import Arrays, ExportError, latency_ms
from ocrnn_runner import scales_of, to_levels


def convert(function: tf.types.experimental.ConcreteFunction) -> bytes:
    try:
        content = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()
    except OSError:
        raise
    except Exception as error:  # The converter's own error class is not public, and derives from this.
        missing = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
        cause = (
            f"it has no builtin operator for {', '.join(missing)} as the model uses it" if missing else str(error)[:500]
        )
        raise ExportError(f"TFLite cannot hold this model: {cause}. `to_saved_model` has no such limit.") from error
    if not File(content).model.signatureDefs:
        # The converter goes through a temporary SavedModel, and silently drops the names if it cannot write one.
        with tempfile.TemporaryDirectory() as folder, plain_os_errors(tempfile.gettempdir()):
            tf.saved_model.save(tf.Module(), folder, function)
        raise ExportError("TensorFlow's converter has dropped the names of the inputs and outputs. Try again.")
    return content


@contextlib.contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise ExportError(f"LiteRT cannot run the converted model, so nothing was written: {error}") from error


@_failures_explained()
def _interpreter(content: bytes, delegate: bool) -> Interpreter:
    resolver = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(model_content=content, experimental_op_resolver_type=resolver)


def _caller(interpreter: Interpreter) -> Runtime:
    """It takes and returns real numbers, also where the file has integers for them."""
    signature = interpreter.get_signature_runner()
    scales = scales_of(signature.get_input_details() | signature.get_output_details())

    def converting(inputs: Arrays) -> Arrays:
        outputs = signature(**{name: to_levels(array, scales.get(name)) for name, array in inputs.items()})
        return outputs | {name: outputs[name] * np.float32(scales[name]) for name in outputs if name in scales}

    return _failures_explained()(converting if scales else lambda inputs: signature(**inputs))


def shapes_after(content: bytes, inputs: Arrays) -> dict[int, list[int]]:
    """That of each tensor of the main graph, after a call."""
    interpreter = _interpreter(content, delegate=False)
    _caller(interpreter)(inputs)
    return {detail["index"]: detail["shape"].tolist() for detail in interpreter.get_tensor_details()}


def open_file(content: bytes, delegate: bool = False) -> Runtime:
    return _caller(_interpreter(content, delegate))


def both_ways(content: bytes) -> dict[str, Runtime]:
    """Devices differ in whether they have XNNPACK, and LiteRT plans its memory differently without it."""
    return {
        "LiteRT with its default delegate": open_file(content, delegate=True),
        "LiteRT without its default delegate": open_file(content),
    }


def latency(content: bytes, inputs: Arrays) -> float:
    interpreter = Interpreter(model_content=content, num_threads=1)
    _caller(interpreter)(inputs)  # Sizes and fills the inputs.
    return latency_ms(interpreter.invoke)
