"""Converts a function to a TFLite file, and runs such files."""

import re

import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_ocrnn.export.form import Runtime
from keras_ocrnn.export.report import Arrays, ExportError, latency_ms


def convert(function: tf.types.experimental.ConcreteFunction) -> bytes:
    try:
        return tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()
    except OSError:
        raise
    except Exception as error:  # The converter's own error class is not public, and derives from this.
        missing = sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error))))
        cause = (
            f"it has no builtin operator for {', '.join(missing)} as the model uses it" if missing else str(error)[:500]
        )
        raise ExportError(f"TFLite cannot hold this model: {cause}. `to_saved_model` has no such limit.") from error


def open_file(content: bytes, delegate: bool = False) -> Runtime:
    resolver = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES

    def failure(error: Exception) -> ExportError:
        return ExportError(f"LiteRT cannot run the converted model, so nothing was written: {error}")

    try:
        signature = Interpreter(model_content=content, experimental_op_resolver_type=resolver).get_signature_runner()
    except (RuntimeError, ValueError) as error:
        raise failure(error) from error

    def call(inputs: Arrays) -> Arrays:
        try:
            return signature(**inputs)
        except RuntimeError as error:
            raise failure(error) from error

    return call


def both_ways(content: bytes) -> dict[str, Runtime]:
    """Devices differ in whether they have XNNPACK, and LiteRT plans its memory differently without it."""
    return {
        "LiteRT with its default delegate": open_file(content, delegate=True),
        "LiteRT without its default delegate": open_file(content),
    }


def latency(content: bytes, inputs: Arrays) -> float:
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.get_signature_runner()(**inputs)  # Sizes and fills the inputs.
    return latency_ms(interpreter.invoke)
