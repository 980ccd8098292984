"""Compiles the written C, where a compiler is on PATH: to run it here, and to weigh it for a Cortex-M4."""

import contextlib
import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_ocrnn.export.c.files import Code
from keras_ocrnn.export.c.program import C_TYPES, Argument
from keras_ocrnn.export.form import Runtime
from keras_ocrnn.export.report import Arrays, ExportError
from ocrnn_runner import to_levels

_CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]


def _compiled(command: list[str], source: Path, product: Path) -> bool:
    """False if the compiler cannot even build an empty library, as the stub of a Mac without Xcode cannot."""
    empty = product.with_name("empty.c")
    empty.write_text("#include <math.h>\n#include <string.h>\nint something;\n")

    def attempt(file: Path) -> subprocess.CompletedProcess[str]:
        arguments = [*command, "-std=c99", "-O2", str(file), "-o", str(product), "-lm"]
        return subprocess.run(arguments, capture_output=True, text=True, errors="replace")

    done = attempt(source)
    if done.returncode and attempt(empty).returncode == 0:
        raise ExportError(f"{command[0]} cannot compile the export, so nothing was written: {done.stderr[-1000:]}")
    return done.returncode == 0


def _cortex_m4_bytes(source: Path) -> int | None:
    compiler, measure = shutil.which("arm-none-eabi-gcc"), shutil.which("arm-none-eabi-size")
    product = source.with_suffix(".o")
    if not (compiler and measure and _compiled([compiler, *_CORTEX_M4, "-c"], source, product)):
        return None
    table = subprocess.run([measure, product], capture_output=True, text=True, check=True).stdout
    return int(table.splitlines()[1].split()[0])


def _harness(code: Code, arguments: list[Argument]) -> str:
    rows = [f"({C_TYPES[x.port.dtype]} *)ports[{i}] + row * {x.port.size}" for i, x in enumerate(arguments)]
    return f"""
typedef char size_is_as_reported[sizeof({code.name}_state) == {code.state_bytes} ? 1 : -1];
void ocrnn_run_rows(int rows, {code.name}_state *states, void **ports) {{
  for (int row = 0; row < rows; row++) {code.name}_step(states + row, {", ".join(rows)});
}}
"""


def _runtime(code: Code, library: ctypes.CDLL) -> Runtime:
    """The struct of each row travels in the place of every state. A state that is no struct starts a stream."""
    program, struct = code.program, np.dtype(f"V{code.state_bytes}")
    input_names = {x.name for x in program.inputs}

    def call(given: Arrays) -> Arrays:
        rows, states = len(given[program.inputs[0].name]), {k: v for k, v in given.items() if k not in input_names}
        structs = next((array for array in states.values() if array.dtype == struct), np.zeros(rows, struct))
        inputs = [np.ascontiguousarray(to_levels(given[x.name], x.scale), x.port.dtype) for x in program.inputs]
        outputs = [np.empty((rows, *x.shape), x.port.dtype) for x in program.outputs]
        ports = np.array([array.ctypes.data for array in inputs + outputs], np.uintp)
        library.ocrnn_run_rows(rows, structs.ctypes, ports.ctypes)
        found = {x.name: array * (x.scale or 1) for x, array in zip(program.outputs, outputs, strict=True)}
        return found | {f"next_{name}": structs for name in states}

    return call


class Built(NamedTuple):
    """Each is `None` without its compiler."""

    runtime: Runtime | None
    cortex_m4_bytes: int | None  # Of code and constants.


@contextlib.contextmanager
def built(code: Code, source: str, header_name: str, header: str) -> Iterator[Built]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a loaded library.
        plain, with_harness, library = (Path(folder, name) for name in ("plain.c", "with_harness.c", "library.so"))
        Path(folder, header_name).write_text(header)
        plain.write_text(source)
        with_harness.write_text(source + _harness(code, code.program.inputs + code.program.outputs))
        compilers = filter(None, map(shutil.which, ("cc", "gcc", "clang")))
        runs = any(_compiled([compiler, "-shared", "-fPIC"], with_harness, library) for compiler in compilers)
        yield Built(_runtime(code, ctypes.CDLL(str(library))) if runs else None, _cortex_m4_bytes(plain))
