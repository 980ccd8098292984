"""The message of a failed check. It finds out the cause, and says what helps against that one."""

import math
from collections.abc import Callable

import numpy as np

from keras_ocrnn.export.check import Mismatch
from keras_ocrnn.export.form import Form
from keras_ocrnn.export.frozen.target import Target
from keras_ocrnn.export.report import Arrays, ExportError, relative_error

_FINER_MODES = {"int8": '`quantize="dynamic"`', "dynamic": '`quantize="float16"`', "float16": "`quantize=None`"}


def _sensitivity(form: Form, mismatch: Mismatch) -> float:
    """How far Keras's own output moves when its input changes by a few roundings."""
    rng = np.random.default_rng(0)
    nudged = {
        name: (array * rng.normal(1, 3e-7, array.shape)).astype(array.dtype) if array.dtype.kind == "f" else array
        for name, array in mismatch.batch.items()
    }
    return relative_error(*(form.expected(batch)[mismatch.output] for batch in (nudged, mismatch.batch)))


def _for_quantized(form: Form, mismatch: Mismatch, target: Target) -> str:
    quantize = target.quantize
    if form.source.data.is_random:
        return "The check ran on random input. Pass real `representative_data` to measure the error that matters."
    finer = "`quantize=None`" if target.is_c else _FINER_MODES[str(quantize)]
    remedy = f"Use {finer}, or raise `tolerance` if the model's accuracy allows."
    if target.integer_io:
        remedy += " With `integer_io` all channels of an input share one scale, so give them like sizes and no offset."
    if mismatch.stream_steps:
        return f"It agrees on the data, and the rounding of {quantize} then adds up. {remedy}"
    return f"The float export agrees, so the cause is the rounding of {quantize}. {remedy}"


def _for_float(form: Form, mismatch: Mismatch, error: float) -> str:
    if form.caveats:
        return " ".join(form.caveats)
    if math.isfinite(error) and (sensitivity := _sensitivity(form, mismatch)) > error / 30:
        return (
            f"The model magnifies rounding: Keras's own output moves by {sensitivity:.1g} when the input's last digit "
            "does. Raise `tolerance` if that is acceptable."
        )
    return "Rounding does not explain it. Look for a layer of your own that computes something else when it is traced."


def explained(
    mismatch: Mismatch, form: Form, target: Target, in_float: Callable[[Arrays], Arrays] | None = None
) -> ExportError:
    """`in_float` gives the outputs of an export without quantisation."""
    error, tolerance = max(mismatch.errors.values()), mismatch.tolerance
    distance = f"by {error:.2g} of its largest value" if math.isfinite(error) else "by NaN, infinity or its shape"
    where = f" on a stream of {mismatch.stream_steps:,} steps" if mismatch.stream_steps else ""
    message = (
        f"The export's `{mismatch.output}` differs from Keras {distance}{where}, past the tolerance of {tolerance:g}. "
        "Nothing was written."
    )
    if min(mismatch.errors.values()) <= min(tolerance, error / 10):
        wrong = max(mismatch.errors, key=mismatch.errors.__getitem__)
        return ExportError(f"{message} It is wrong only in {wrong}, so the fault is the runtime's. Try another mode.")
    if target.quantize and in_float:
        found = in_float(mismatch.batch)[mismatch.output]
        float_error = relative_error(found, form.expected(mismatch.batch)[mismatch.output])
        if float_error < min(error / 3, tolerance + 1e-4):
            return ExportError(f"{message} {_for_quantized(form, mismatch, target)}")
    return ExportError(f"{message} {_for_float(form, mismatch, error)}")
