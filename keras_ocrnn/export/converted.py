"""A model as the float graph of TensorFlow's converter, from which TFLite files and C are both made."""

from keras_ocrnn.export.advice import explained
from keras_ocrnn.export.check import Mismatch
from keras_ocrnn.export.frozen.layers import Freezer
from keras_ocrnn.export.frozen.target import Target
from keras_ocrnn.export.lite import runtime
from keras_ocrnn.export.report import Arrays, ExportError
from keras_ocrnn.export.source import Source
from keras_ocrnn.export.streaming import Stream
from keras_ocrnn.export.whole import Whole


class Converted:
    """The arguments are those of `to_tflite`.

    Attributes:
        form: What the graph computes.
        content: The graph as a TFLite file, with its fences.
    """

    def __init__(self, source: Source, target: Target, window: int | None, steps_per_call: int | None = None) -> None:
        for other in (w for w in source.model.weights if w.dtype in ("float16", "bfloat16", "float64")):
            raise ExportError(
                f"TFLite and C need float32 or mixed-precision layers, and weight '{other.path}' is {other.dtype}."
            )
        self._target, self._sizes, freezer = target, (window, steps_per_call), Freezer(target)
        self.form = Stream(source, freezer, *self._sizes) if target.streaming else Whole(source, freezer)
        self.content = runtime.convert(self.form.trace())

    def _in_float(self, batch: Arrays) -> Arrays:
        """The graph for a quantised target will not do, because its recurrent matrices are rounded already."""
        exact = Converted(self.form.source, self._target._replace(quantize=None), *self._sizes)
        return exact.form.play(runtime.open_file(exact.content), batch)

    def explained(self, mismatch: Mismatch) -> ExportError:
        return explained(mismatch, self.form, self._target, self._in_float)
