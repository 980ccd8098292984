"""The text of the `.c` file and of its header."""

import textwrap
from typing import NamedTuple

import numpy as np

from keras_ocrnn.export import macros
from keras_ocrnn.export.c import helpers
from keras_ocrnn.export.c.loops import indented
from keras_ocrnn.export.c.memory import SCRATCH, Memory
from keras_ocrnn.export.c.program import C_TYPES, FLOAT, INT8, LAST_LABEL, Argument, Constant, Program
from keras_ocrnn.export.c.schedule import needed
from keras_ocrnn.export.c.statements import literal, statements
from ocrnn_runner import Layout

_ORIGIN = "/* Written by keras-ocrnn. To change it, change the model and export again. */"


class _Field(NamedTuple):
    dtype: np.dtype
    name: str
    size: int


def _table(node: Constant, name: str) -> str:
    numbers = [literal(value, node.dtype) for value in node.values]
    per_line = max(116 // (max(map(len, numbers)) + 2), 1)
    rows = (", ".join(numbers[i : i + per_line]) for i in range(0, len(numbers), per_line))
    return f"static const {C_TYPES[node.dtype]} {name}[{node.size}] = {{\n  " + ",\n  ".join(rows) + "\n};"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(f"{text} */", 116, initial_indent="/* ", subsequent_indent=" * ")


class Code:
    """A program as C.

    Args:
        program: The step.
        name: The prefix of the public identifiers.

    Attributes:
        state_bytes: The size of the state's struct.
        constant_bytes: That of all tables.
    """

    def __init__(self, program: Program, name: str) -> None:
        self.program, self.name = program, name
        self._ports = [argument.port for argument in (*program.inputs, *program.outputs)]
        self._memory = Memory(taken=[port.label for port in self._ports])
        self._statements = statements(program.nodes, self._memory)
        fields = [_Field(node.dtype, node.label, node.size) for node in self._memory.members]
        fields += [_Field(dtype, SCRATCH[dtype], size) for dtype, size in self._memory.place_leases().items()]
        # From the widest type down, the fields need no padding between them.
        self._fields = sorted(fields, key=lambda field: -field.dtype.itemsize) or [_Field(INT8, "nothing", 1)]
        size = sum(field.size * field.dtype.itemsize for field in self._fields)
        self.state_bytes = size + -size % self._fields[0].dtype.itemsize
        self.constant_bytes = sum(node.values.nbytes for node in self._memory.constants)

    def labels_in_float(self) -> tuple[str, ...]:
        nodes = needed(self.program.nodes, self.program.nodes[-1:])
        return tuple(dict.fromkeys(node.label for node in nodes if node.dtype == FLOAT and node.label != LAST_LABEL))

    def _step_signature(self) -> str:
        inputs = [f"const {C_TYPES[x.port.dtype]} *{x.port.label}" for x in self.program.inputs]
        outputs = [f"{C_TYPES[x.port.dtype]} *{x.port.label}" for x in self.program.outputs]
        return f"void {self.name}_step({', '.join([f'{self.name}_state *state', *inputs, *outputs])})"

    def source(self, header_file: str) -> str:
        memory, name = self._memory, self.name
        pointers = [
            f"{C_TYPES[node.dtype]} *const {lease.name} = state->{SCRATCH[node.dtype]} + {lease.offset};"
            for node, lease in memory.leases.items()
        ]
        unused = [port.label for port in self._ports if port not in memory.ports]
        unused += ["state"] * (not memory.members and not memory.leases)
        body = "\n".join(indented([*pointers, *(f"(void){label};" for label in unused), *self._statements]))
        parts = [
            f'{_ORIGIN}\n#include "{header_file}"\n\n#include <math.h>\n#include <string.h>',
            *helpers.used_by(body),
            *(_table(node, table) for node, table in memory.constants.items()),
            f"void {name}_reset({name}_state *state) {{ memset(state, 0, sizeof *state); }}",
            f"{self._step_signature()} {{\n{body}\n}}",
        ]
        return "\n\n".join(parts) + "\n"

    def _port_macros(self, argument: Argument) -> list[str]:
        stem = macros.identifier(self.name, argument.name)
        shape = f" // {' x '.join(map(str, argument.shape))}" if len(argument.shape) > 1 else ""
        lines = [f"#define {stem}_LENGTH {argument.port.size}{shape}"]
        if argument.fixed:
            scale = literal(2.0**argument.fixed.exponent, FLOAT)
            lines += [f"#define {stem}_SCALE {scale}", f"#define {stem}_FRACTION_BITS ({-argument.fixed.exponent})"]
        return lines

    def header(self, layout: Layout) -> str:
        name, arguments = self.name, [*self.program.inputs, *self.program.outputs]
        guard = f"OCRNN_{name}_H"
        lines = [_ORIGIN, f"#ifndef {guard}", f"#define {guard}", "", "#include <stdint.h>", ""]
        lines.append("// How many numbers each argument of a step has.")
        if any(argument.fixed for argument in arguments):
            lines.append("// An integer stands for itself times SCALE, which is 2 to the power of -FRACTION_BITS.")
        lines += [line for argument in arguments for line in self._port_macros(argument)]
        lines += ["", *macros.timing(name, layout), "#ifdef __cplusplus", 'extern "C" {', "#endif", ""]
        lines += _comment(
            f"The {self.state_bytes} bytes of one stream: what it remembers, and room for a step to work."
        )
        lines += ["typedef struct {"]
        lines += indented(f"{C_TYPES[field.dtype]} {field.name}[{field.size}];" for field in self._fields)
        lines += [f"}} {name}_state;", ""]
        lines += [*_comment("Starts a stream."), f"void {name}_reset({name}_state *state);", ""]
        lines += _comment("Takes the next STEPS_PER_CALL steps, the oldest first. The arguments must not overlap.")
        lines += [f"{self._step_signature()};", "", "#ifdef __cplusplus", "}", "#endif", "", "#endif", ""]
        return "\n".join(lines)
