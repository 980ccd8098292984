"""Runs exported C as its users would: from a `main` that knows only the header."""

import re
import shutil
import subprocess

import board
import numpy as np
import pytest

needs_compiler = pytest.mark.skipif(not shutil.which("gcc"), reason="Needs GCC.")
needs_board = pytest.mark.skipif(not board.IS_INSTALLED, reason="Needs arm-none-eabi-gcc and qemu-system-arm.")
WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Wconversion", "-Wshadow", "-Wdouble-promotion", "-Wundef", "-Werror"]
STRICT = ["-std=c99", *WARNINGS]
SANITIZED = ["-O1", "-fsanitize=undefined,float-cast-overflow,bounds-strict", "-fno-sanitize-recover=all"]
_TYPES = {"float": "float32", "int16_t": "int16", "int32_t": "int32"}


class Step:
    """An export's `name_step`, as its header describes it. It has one input and one output."""

    def __init__(self, path):
        self.path, self.name, header = path, path.stem, path.with_suffix(".h").read_text()
        macros = re.findall(rf"#define {self.name.upper()}_(\w+) \(?([-\d.e]+)", header)
        self.macros = {name.lower(): float(value) if "SCALE" in name else int(value) for name, value in macros}
        self.types = re.search(r"const (\w+) \*input, (\w+) \*output\);", header).groups()

    def function(self):
        """C that takes one stream after another from `name.in`, and writes the outputs to `name.out`."""
        name, macro = self.name, self.name.upper()
        return f"""
#include "{name}.h"
static int run_{name}(void) {{
  static {name}_state state;
  static {self.types[0]} input[{macro}_INPUT_LENGTH];
  static {self.types[1]} output[{macro}_OUTPUT_LENGTH];
  FILE *from = fopen("{name}.in", "rb"), *to = fopen("{name}.out", "wb");
  int32_t calls;
  memset(&state, 0x5A, sizeof state);
  while (fread(&calls, sizeof calls, 1, from)) {{
    {name}_reset(&state);
    while (calls-- && fread(input, sizeof input, 1, from)) {{
      {name}_step(&state, input, output);
      fwrite(output, sizeof output, 1, to);
    }}
  }}
  return fclose(to);
}}"""

    def write_inputs(self, x):
        """Real numbers `(streams, steps, ...)`. Steps that fill no call are dropped."""
        size, self.streams = self.macros["steps_per_call"], len(x)
        x = np.concatenate([np.zeros((len(x), self.macros["lead"], *x.shape[2:])), x], 1)
        if scale := self.macros.get("input_scale"):
            x = np.clip(np.round(x / scale), -(2**15), 2**15 - 1)
        calls = np.int32(x.shape[1] // size)
        streams = (calls.tobytes() + row[: calls * size].astype(_TYPES[self.types[0]]).tobytes() for row in x)
        self.path.with_suffix(".in").write_bytes(b"".join(streams))

    def read_outputs(self):
        """`(streams, steps, numbers)`, without the warm-up."""
        found = np.fromfile(self.path.with_suffix(".out"), _TYPES[self.types[1]]) * self.macros.get("output_scale", 1)
        width = self.macros["output_length"] // self.macros["output_steps"]
        return found.reshape(self.streams, -1, width)[:, self.macros["output_warm_up"] :]


def write_main(steps, file_name="main.c"):
    main, calls = steps[0].path.with_name(file_name), " || ".join(f"run_{step.name}()" for step in steps)
    functions = "".join(step.function() for step in steps)
    main.write_text(f"#include <stdio.h>\n#include <string.h>\n{functions}\nint main(void) {{ return {calls}; }}\n")
    return main


def on_host(path, x, compiler="gcc", options=(*STRICT, *SANITIZED)):
    step, program = Step(path), path.with_name("program")
    step.write_inputs(x)
    subprocess.run([compiler, *options, write_main([step]), path, "-lm", "-o", program], check=True)
    subprocess.run([program], cwd=path.parent, check=True)
    return step.read_outputs()


def on_board(paths, inputs, options=board.CORTEX_M4):
    """All in one firmware."""
    steps = [Step(path) for path in paths]
    for step, x in zip(steps, inputs, strict=True):
        step.write_inputs(x)
    board.run(board.build(paths[0].parent, [write_main(steps), *paths], [*options, *STRICT]))
    return [step.read_outputs() for step in steps]
