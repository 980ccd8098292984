"""The input from which an integer file takes its ranges."""

import contextlib
import math
from collections.abc import Sequence

from keras_ocrnn.export.check import stream_steps
from keras_ocrnn.export.form import Form, Runtime
from keras_ocrnn.export.plan.recurrences import memory_of
from keras_ocrnn.export.report import ExportError

_TIME_CONSTANTS = 3  # After so many, a fading state has 95% of its final size.


def check_quantization(quantize: str | None, modes: Sequence[str], data: object, integer_io: bool) -> None:
    """Of an export's arguments."""
    if quantize is not None and quantize not in modes:
        raise ExportError(f"Argument `quantize` must be None or one of {modes}. Received: quantize={quantize!r}")
    if quantize == "int8" and data is None:
        raise ExportError('`quantize="int8"` needs `representative_data`, real input on which to measure ranges.')
    if integer_io and quantize != "int8":
        raise ExportError(f'`integer_io` needs `quantize="int8"`. Received: quantize={quantize!r}')


def _settle(form: Form, runtime: Runtime, memory: float) -> None:
    data, steps = form.source.data, stream_steps(form, at_least=_TIME_CONSTANTS * memory)
    if steps > data.length:
        form.play(runtime, form.fitted(data.streams(steps)))


def calibrate(form: Form, runtime: Runtime) -> None:
    """Runs all of the data, and streams on which the states reach the size that they have on an endless one.

    A lossless state has no such size. Its range is that of the data, and the report says when to reset it.
    """
    data = form.source.data
    for batch in data:
        form.play(runtime, form.fitted(batch))

    if form.states:
        memories = [state.memory or 0 for state in form.states.values()]
        if math.inf not in memories:
            _settle(form, runtime, max(memories))
    elif data.timed and form.source.specs[data.timed[0]].shape[1] is None:
        # This file takes sequences of any length, in one call.
        memory = memory_of(form.source.model)
        if memory is not None and memory < math.inf:
            with contextlib.suppress(ExportError):  # A layer, such as a table of positions, may have a longest length.
                _settle(form, runtime, memory)
