"""Export to plain C, for microcontrollers."""

import functools
import math
import re
from dataclasses import dataclass
from pathlib import Path

import keras

from keras_ocrnn.export.c import operators, trial
from keras_ocrnn.export.c.files import Code
from keras_ocrnn.export.c.lifting import Lifter
from keras_ocrnn.export.calibration import calibrate, check_quantization
from keras_ocrnn.export.check import Mismatch, Tolerances, check
from keras_ocrnn.export.converted import Converted
from keras_ocrnn.export.frozen.target import Target
from keras_ocrnn.export.lite import fences, measuring, regions, runtime
from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator
from keras_ocrnn.export.report import ExportError, StreamFacts, table
from keras_ocrnn.export.source import opened
from keras_ocrnn.export.streaming import Stream, check_options
from keras_ocrnn.files import PathLike, new_output

MAX_WEIGHTS = 2**22
_INCLUDED_HEADERS = ("math", "stdint", "string")


@dataclass(frozen=True)
class CReport(StreamFacts):
    """The facts of a C export. It also has those of a `Report` that describe a stream.

    Attributes:
        path: The `.c` file. The header is beside it.
        flash: Bytes of constants, and of code if that was measured.
        code: Bytes of code for a Cortex-M4, without libm's. It is `None` unless `arm-none-eabi-gcc` is on PATH.
        ram: Bytes of the state, which includes all working memory.
        error: The largest difference of the compiled C from Keras, as a fraction of Keras's largest output.
            It is `None` if no compiler was on PATH.
        scales: With `integer_io`, what 1 stands for in each input and output.
        in_float: With `integer_io`, the layers that still compute in float.
    """

    path: Path
    flash: int
    code: int | None
    ram: int
    error: float | None
    scales: dict[str, float]
    in_float: tuple[str, ...]

    def __str__(self) -> str:
        code = f"of which {self.code:,} are Cortex-M4 code" if self.code else "and the code, which was not measured"
        tried = f"the compiled C is within {self.error or 0:.1e} of Keras's largest output, on {self.tried_on}"
        untried = "not run: no C compiler is on PATH. Only the float graph behind it was held to Keras"
        rows = {
            "flash": f"{self.flash:,} bytes, {code}",
            "RAM": f"{self.ram:,} bytes",
            "check": untried if self.error is None else tried,
            "scales": ", ".join(f"{name} {scale:.6g}" for name, scale in self.scales.items()),
            "in float": ", ".join(self.in_float),
        }
        return table(self.path, rows | self.stream_rows())


def _name_for(path: Path) -> str:
    if path.suffix.lower() != ".c" or not re.fullmatch(r"[A-Za-z][\w -]*", path.stem, re.ASCII):
        raise ExportError(
            "The file's name must end in `.c`. It is the prefix of the C functions, so it must start with a letter, "
            f"and have only letters, digits, spaces, `_` and `-`. Received: {path.name!r}"
        )
    if path.stem.lower() in _INCLUDED_HEADERS:
        raise ExportError(f"The header would hide C's own <{path.stem.lower()}.h>. Choose another name.")
    return re.sub(r"[ -]", "_", path.stem)


def _has_integer_form(graph: Graph, op: Operator) -> bool:
    return graph.file.name(op) in (*operators.INTEGER_RULES, "DYNAMIC_UPDATE_SLICE")


def _code(stream: Stream, converted: bytes, name: str, target: Target) -> Code:
    file, integer_io = File(converted), target.integer_io
    learned = fences.remove(file)
    integers, found = set(), measuring.Measurements([{} for _ in file.graphs], {})
    if target.quantize:
        integers = regions.in_integers(file, learned, _has_integer_form, integer_io)
        found = measuring.measure(file, integers, functools.partial(calibrate, stream), with_ports=integer_io)
    return Code(Lifter(stream, file, integers, found).program(integer_io), name)


def to_c(
    model: keras.Model,
    path: PathLike,
    quantize: str | None = None,
    representative_data: object = None,
    *,
    integer_io: bool = False,
    window: int | None = None,
    tolerance: float | None = None,
    overwrite: bool = False,
) -> CReport:
    """Writes a stream of `model` as `name.c` and `name.h`, in C99 that needs only libm.

    They define `name_state`, `name_reset(state)` and `name_step(state, input, output)`, which takes one hop of time
    steps. Where a C compiler is on PATH, the code is first run and held to Keras.

    Args:
        model: A built Keras model that can stream.
        path: The `.c` file to write. Its name is the prefix of the identifiers.
        quantize: `None`, or `"int8"` for 8-bit weights and integer arithmetic.
        representative_data: As for `to_tflite`. `"int8"` needs it.
        integer_io: Whether inputs and outputs are integers, for a chip without an FPU. It needs `"int8"`.
        window: As for `to_tflite`.
        tolerance: Likewise.
        overwrite: Whether to replace existing files.

    Returns:
        A `CReport` of flash, RAM and error, and of the timing of the stream.

    Raises:
        ExportError: If the model cannot stream, or the result is past `tolerance`.

    Example:

    ```python
    print(ko.export.to_c(model, "gesture.c", "int8", x))
    ```
    """
    path = Path(path)
    name, header, tolerances = _name_for(path), path.with_suffix(".h"), Tolerances.of(tolerance, quantize)
    check_quantization(quantize, ("int8",), representative_data, integer_io)
    check_options(True, window=window)
    if isinstance(model, keras.Model) and (count := sum(math.prod(w.shape) for w in model.weights)) > MAX_WEIGHTS:
        raise ExportError(f"The model has {count:,} weights, and a C file holds at most {MAX_WEIGHTS:,}.")

    with (
        new_output(path, overwrite) as draft,
        new_output(header, overwrite) as header_draft,
        opened(model, None, representative_data) as source,
    ):
        target = Target(is_tflite=True, quantize=quantize, streaming=True, integer_io=integer_io, is_c=True)
        converted = Converted(source, target, window)
        stream = converted.form
        assert isinstance(stream, Stream)
        code = _code(stream, converted.content, name, target)
        text = code.source(header.name)
        with trial.built(code, text, header.name, code.header(stream.layout)) as compiled:
            # The graph shows how the states grow, which the struct hides.
            runtimes = {"LiteRT": runtime.open_file(converted.content)}
            if compiled.runtime:
                runtimes["C"] = compiled.runtime
            try:
                error, reset_after = check(stream, runtimes, tolerances)
            except Mismatch as mismatch:
                raise converted.explained(mismatch.only_of("C")) from None
        draft.write_text(text)
        header_draft.write_text(code.header(stream.layout._replace(reset_after=reset_after)))

    arguments = code.program.inputs + code.program.outputs
    return CReport(
        path,
        flash=compiled.cortex_m4_bytes or code.constant_bytes,
        code=compiled.cortex_m4_bytes and compiled.cortex_m4_bytes - code.constant_bytes,
        ram=code.state_bytes,
        error=error if compiled.runtime else None,
        scales={argument.name: argument.scale for argument in arguments if argument.scale},
        in_float=code.labels_in_float() if integer_io else (),
        **stream.facts() | {"reset_after": reset_after},
    )
