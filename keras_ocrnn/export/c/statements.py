"""Writes a program's nodes as the body of a C function."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_ocrnn.export.c.builder import table_of
from keras_ocrnn.export.c.loops import Nest, indented, wrapped
from keras_ocrnn.export.c.memory import Memory
from keras_ocrnn.export.c.program import C_TYPES, FLOAT, INT32, Call, Constant, Map, Node, Reduce, Store, View, While
from keras_ocrnn.export.c.schedule import Schedule

_LONGEST_INLINED = 48  # A longer expression gets a variable and a line of its own.


def literal(value: float, dtype: np.dtype) -> str:
    if dtype != FLOAT:
        return "INT32_MIN" if value == -(2**31) else str(int(value))
    text = str(np.float32(value))
    return text.replace("inf", "INFINITY").replace("nan", "NAN") if not np.isfinite(value) else f"{text}f"


class _Expression(NamedTuple):
    text: str
    is_compound: bool = False  # Whether it needs parentheses beside an operator.


def _filled(template: str, arguments: Sequence[_Expression]) -> _Expression:
    if template == "{0}":
        return arguments[0]

    def argument(slot: re.Match[str]) -> str:
        text, is_compound = arguments[int(slot[1])]
        stands_alone = template[: slot.start()].endswith(("(", ", ")) and template[slot.end() :].startswith((")", ","))
        return f"({text})" if is_compound and not stands_alone else text

    is_simple = re.fullmatch(r"\w+\([^()]*\)|\(\w+\)\{0\}|\{\d\}\[.*\]", template)
    return _Expression(re.sub(r"\{(\d)\}", argument, template), not is_simple)


def _is_count(x: View) -> bool:
    """Whether each number equals its place, so that no table is needed."""
    return x.node.dtype == INT32 and x.constant is not None and np.array_equal(x.constant, x.places)


class _Loop:
    """The statements of nodes that share a loop."""

    def __init__(self, group: list[Node], readers: dict[Node, list[Node]], memory: Memory) -> None:
        self._memory, self._label = memory, group[0].label
        self._values: dict[Node, _Expression] = {}
        self._body: list[str] = []
        self._in_order = np.arange(group[0].operands[0].places.size)
        reduction = next((node for node in group if isinstance(node, Reduce)), None)
        run = len(self._in_order) // reduction.size if reduction else 1
        self._interleave_tables(group)
        read = [x for node in group for x in node.operands if x.node not in group and self._uniform(x) is None]
        patterns = [*(x.places for x in read), *(node.places for node in group if isinstance(node, Store))]
        self._nest = Nest([self._in_order, *patterns], self._table, inner=run)

        for node in group:
            arguments = [self._values.get(x.node) or self._read(x) for x in node.operands]
            if isinstance(node, Map):
                arguments += [_Expression(memory.name(array)) for array in node.arrays]
                self._compute(node, _filled(node.template, arguments), readers[node], group)
            elif isinstance(node, Store):
                self._write(node.target, node.places, arguments[0])
            elif isinstance(node, Reduce):
                self._body.append(f"total = {_filled(node.template, [_Expression('total'), *arguments]).text};")
        lines = wrapped(self._nest.inner, self._body)
        if reduction:
            start = f"{C_TYPES[reduction.dtype]} total = {literal(reduction.initial, reduction.dtype)};"
            lines = [start, *lines, f"{self._entry(reduction, self._in_order // run)} = total;"]
        declares = any(re.match(r"\w+ \w", line) for line in lines)
        self.lines = (
            ["{", *indented(lines), "}"] if declares and not self._nest.outer else wrapped(self._nest.outer, lines)
        )

    @staticmethod
    def _uniform(x: View) -> str | None:
        values = x.constant
        return None if values is None or (values != values[0]).any() else literal(values[0], values.dtype)

    def _interleave_tables(self, group: list[Node]) -> None:
        """Puts the integer constants of each round side by side. A pointer to each would take too many registers."""
        slots = [
            (node, place)
            for node in group
            for place, x in enumerate(node.operands)
            if x.node.dtype == INT32
            and x.constant is not None
            and x.is_whole_node
            and not _is_count(x)
            and not self._uniform(x)
        ]
        if len(slots) > 1:
            values = np.stack([np.asarray(node.operands[place].constant) for node, place in slots], 1).ravel()
            table = Constant(dtype=INT32, size=values.size, label=self._label, values=values)
            for column, (node, place) in enumerate(slots):
                node.operands[place] = View(table, self._in_order * len(slots) + column)

    def _table(self, places: np.ndarray) -> str:
        values = table_of(places)
        return self._memory.name(Constant(dtype=values.dtype, size=values.size, label=self._label, values=values))

    def _entry(self, node: Node, places: np.ndarray) -> str:
        return f"{self._memory.name(node)}[{self._nest.place(places)}]"

    def _read(self, x: View) -> _Expression:
        if text := self._uniform(x):
            return _Expression(text, is_compound=text.startswith("-"))
        if _is_count(x):
            place = self._nest.place(x.places)
            return _Expression(place, is_compound=" " in place)
        return _Expression(self._entry(x.node, x.places))

    def _write(self, target: Node, places: np.ndarray, value: _Expression) -> None:
        self._body.append(f"{self._entry(target, places)} = {value.text};")

    def _compute(self, node: Map, value: _Expression, readers: list[Node], group: list[Node]) -> None:
        inside = sum(reader in group for reader in readers)
        is_kept = inside < len(readers)
        if inside + is_kept > 1 or (inside and len(value.text) > _LONGEST_INLINED):
            name = f"v{sum(line.startswith('const ') for line in self._body) + 1}"
            self._body.append(f"const {C_TYPES[node.dtype]} {name} = {value.text};")
            value = _Expression(name)
        self._values[node] = value
        if is_kept:
            self._write(node, self._in_order, value)


def _call(node: Call, memory: Memory) -> list[str]:
    """An array that the lines do not mention is only waited for."""

    @functools.cache
    def name(slot: str) -> str:
        return memory.name(node if slot == "out" else node.arrays[int(slot)])

    return [re.sub(r"\{(\d+|out)\}", lambda slot: name(slot[1]), line) for line in node.lines]


def statements(nodes: Sequence[Node], memory: Memory) -> list[str]:
    """Of one block, with a comment wherever another layer begins."""
    schedule, lines, label = Schedule(nodes), [], ""
    for group in schedule.groups:
        memory.statement += 1
        node, start = group[0], memory.statement
        if isinstance(node, While):
            written = ["for (;;) {", *indented(statements(node.body, memory)[1:]), "}"]
            memory.repeat_from(start)
        elif isinstance(node, Call):
            written = _call(node, memory)
        else:
            written = _Loop(group, schedule.readers, memory).lines if node.operands else []
        if written and node.label != label:
            label = node.label
            lines += ["", f"/* {label} */"]
        lines += written
    return lines
