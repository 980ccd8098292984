"""Comparisons and choices as arithmetic on gates: 16-bit tensors that are exactly 0 or 1.

TFLite Micro compares few types, and most of Arm's NPUs have no booleans at all.
"""

from keras_ocrnn.export.lite.flatbuffer import Graph, Operator
from keras_ocrnn.export.lite.sixteen import GATE_SCALE, Kind, Sixteen, kind_of

_COMPARISONS = ("GREATER", "LESS", "NOT_EQUAL")
_OPPOSITES = {"LESS_EQUAL": "GREATER", "GREATER_EQUAL": "LESS", "EQUAL": "NOT_EQUAL"}
_LOGIC = {"LOGICAL_AND": "MINIMUM", "LOGICAL_OR": "MAXIMUM"}
OPERATORS = frozenset({*_COMPARISONS, *_OPPOSITES, *_LOGIC, "LOGICAL_NOT", "CAST"})


def can_replace(graph: Graph, op: Operator) -> bool:
    """Whether an operator makes, combines or moves booleans, or turns them into floats."""
    name, first, output = graph.file.name(op), op.inputs[0], op.outputs[0]
    if name == "CAST":
        return graph.is_flag(first) and graph.is_float(output)
    if name in OPERATORS:
        return graph.is_float(first) or name.startswith("LOGICAL")
    return graph.is_flag(output) and kind_of(name) == Kind.SAME_SCALE and name != "SELECT_V2"


def from_flags(on: Sixteen, flags: int) -> int:
    if on.graph.is_constant(flags):
        return on.constant(on.graph.content(flags), GATE_SCALE)
    return on.widened(flags, 1, GATE_SCALE)


def _opposite(on: Sixteen, gate: int) -> int:
    return on.apply("SUB", [on.constant(1, GATE_SCALE), gate], GATE_SCALE)


def _compared(on: Sixteen, name: str, a: int, b: int) -> int:
    """The difference may saturate. It is then clipped to one level, which is scaled up to 1."""
    a, b = (b, a) if name == "LESS" else (a, b)
    difference = a if on.adds_nothing(b, to=a) else on.apply("SUB", [a, b], max(on.scale(a), on.scale(b)))
    scale = on.scale(difference)
    if name == "NOT_EQUAL":
        size = on.apply("ABS", [on.apply("MAXIMUM", [difference, on.constant(-scale, scale)], scale)], scale)
    else:
        size = on.apply("MAXIMUM", [difference, on.constant(0, scale)], scale)
    level = on.apply("MINIMUM", [size, on.constant(scale, scale)], scale)
    return on.apply("MUL", [level, on.constant(1 / scale, GATE_SCALE / scale)], GATE_SCALE)


def _chosen(on: Sixteen, gate: int, a: int, b: int) -> int:
    """`a` and `b` have one scale, so the result is exact."""
    scale = on.scale(a)
    first = on.apply("MUL", [a, gate], scale)
    if on.adds_nothing(b, to=first):
        return first
    return on.apply("ADD", [first, on.apply("MUL", [b, _opposite(on, gate)], scale)], scale)


def replacement(on: Sixteen, name: str, inputs: list[int]) -> int:
    """Adds what does the work of one of `OPERATORS`, or of `SELECT_V2`. It has gates for booleans."""
    if name in _OPPOSITES:
        return _opposite(on, replacement(on, _OPPOSITES[name], inputs))
    if name in _COMPARISONS:
        return _compared(on, name, *inputs)
    if name in _LOGIC:
        return on.apply(_LOGIC[name], inputs, GATE_SCALE)
    if name == "SELECT_V2":
        return _chosen(on, *inputs)
    return _opposite(on, inputs[0]) if name == "LOGICAL_NOT" else inputs[0]
