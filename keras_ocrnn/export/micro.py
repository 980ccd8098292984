"""A streaming TFLite file as a C header for TFLite Micro."""

import importlib.util
import json
import math
import re
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from keras_ocrnn.export import macros
from keras_ocrnn.export.lite.flatbuffer import File
from keras_ocrnn.export.report import ExportError, relative_error
from keras_ocrnn.files import PathLike, new_output
from ocrnn_runner import Layout, read_layout

# The two runtimes round 16-bit arithmetic differently.
_TOLERANCE = 0.02
_IRREGULAR_NAMES = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2"}


@dataclass(frozen=True)
class MicroReport:
    """The facts of a header, measured in the TFLite Micro interpreter.

    Attributes:
        path: The header.
        size: Bytes of flash for the model.
        arena_size: Bytes of RAM with which the interpreter ran on this machine.
        ops: The operators to register.
        error: The largest difference from LiteRT in one call, as a fraction of the largest output.
        reset_after: For a state that keeps growing, the number of steps after which to set it to zero.
    """

    path: Path
    size: int
    arena_size: int
    ops: tuple[str, ...]
    error: float
    reset_after: int | None = None

    def __str__(self) -> str:
        reset = f"  reset    the state may grow: set it to zero after {self.reset_after} steps\n"
        return (
            f"{self.path}\n  flash    {self.size:,} bytes\n  arena    {self.arena_size:,} bytes\n"
            f"  error    {self.error:.1e} of LiteRT's largest output\n"
            f"{reset if self.reset_after else ''}  ops      {' '.join(self.ops)}"
        )


def _trial(tflite_path: Path, warm_up_calls: int) -> tuple[int, float]:
    if importlib.util.find_spec("tflite_micro") is None:
        raise ExportError('Measuring the arena needs TFLite Micro. In a clone, run: pip install ".[micro]"')
    script = Path(__file__).with_name("micro_trial.py")
    done = subprocess.run(
        [sys.executable, "-P", script, tflite_path, str(warm_up_calls)], capture_output=True, text=True
    )
    if not done.stdout:
        reason = done.stderr.partition("Traceback")[0].strip() or done.stderr.strip()
        raise ExportError(
            f'TFLite Micro, which takes float and "int8" files, cannot run {tflite_path}: {reason[-500:]}'
        )
    outputs, *_, arena = done.stdout.splitlines()
    error = max(relative_error(np.array(micro), np.array(lite)) for micro, lite in json.loads(outputs))
    if error > _TOLERANCE:
        raise ExportError(f"TFLite Micro differs from LiteRT by {error:.2g} of the largest output on {tflite_path}.")
    return int(arena), error


def _header(file: File, content: bytes, layout: Layout, name: str, arena: int) -> str:
    macro, main, ops = name.upper(), file.graphs[0], file.op_names()
    lines = ["// Written by keras-ocrnn.", "#pragma once", "", f"#define {macro}_ARENA_SIZE {arena}", ""]
    lines += macros.timing(name, layout)
    lines.append("// Arguments for interpreter.input() and interpreter.output(), and the length of each tensor.")
    for side in "inputs", "outputs":
        for port, tensor in file.ports(side).items():
            stem = macros.identifier(name, port)
            lines.append(f"#define {stem}_INDEX {getattr(main.subgraph, side).index(tensor)}")
            lines.append(f"#define {stem}_LENGTH {math.prod(main[tensor].shape)}")
    if scales := file.scales():
        lines += ["", "// What 1 stands for in each tensor of 16-bit integers."]
        lines += [f"#define {macros.identifier(name, port)}_SCALE {scale:.8e}f" for port, scale in scales.items()]
    calls = "; ".join(f"(resolver).Add{_IRREGULAR_NAMES.get(op, op.title().replace('_', ''))}()" for op in ops)
    lines += ["", f"// For a tflite::MicroMutableOpResolver<{macro}_OP_COUNT>: {' '.join(ops)}"]
    lines += [f"#define {macro}_OP_COUNT {len(ops)}", f"#define {macro}_ADD_OPS(resolver) do {{ {calls}; }} while (0)"]
    lines += ["", "#ifndef __cplusplus", "#include <stdalign.h>", "#endif"]
    lines += [f"#define {macro}_SIZE {len(content)}", f"alignas(16) static const unsigned char {name}_data[] = {{"]
    lines += ["  " + " ".join(f"0x{byte:02x}," for byte in content[i : i + 16]) for i in range(0, len(content), 16)]
    return "\n".join([*lines, "};", ""])


def to_c_header(tflite_path: PathLike, path: PathLike, name: str = "model", *, overwrite: bool = False) -> MicroReport:
    """Writes a streaming file as a C array with its operators and arena size, once TFLite Micro has run it.

    Args:
        tflite_path: A file from `to_tflite(..., streaming=True)`, float or `"int8"`.
        path: The header to write.
        name: The prefix of the header's identifiers.
        overwrite: Whether to replace an existing header.

    Example:

    ```python
    ko.export.to_tflite(model, "step.tflite", streaming=True)
    print(ko.export.to_c_header("step.tflite", "model.h"))
    ```
    """
    if not re.fullmatch(r"[A-Za-z_]\w*", name, flags=re.ASCII):
        raise ExportError(f"Argument `name` must be a C identifier. Received: name={name!r}")
    content = Path(tflite_path).read_bytes()
    if content[4:8] != b"TFL3":
        raise ExportError(f"{tflite_path} is not a TFLite file.")
    with new_output(path, overwrite) as draft:
        try:
            file = File(content)
        except (struct.error, IndexError, TypeError, ValueError) as problem:
            raise ExportError(f"{tflite_path} is cut short or damaged.") from problem
        sides = [list(file.ports(side)) if file.model.signatureDefs else [] for side in ("inputs", "outputs")]
        if (layout := read_layout(content, *sides)) is None:
            raise ExportError(f"{tflite_path} holds no streaming step. Export it with `streaming=True`.")
        if "RFFT2D" in file.op_names():
            raise ExportError(
                f"{tflite_path} computes the spectra of whole clips, which TFLite Micro cannot. "
                "Train the model with `ko.MFCC(..., causal=True)`."
            )
        arena, error = _trial(Path(tflite_path), layout.warm_up_calls())
        draft.write_text(_header(file, content, layout, name, arena))
    return MicroReport(Path(path), len(content), arena, file.op_names(), error, layout.reset_after)
