"""Chooses the operators of a float file that are to compute in integers."""

import collections
from collections.abc import Callable, Collection

from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator

PRODUCTS = frozenset({"FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D"})
# These only move values, and lose nothing in either type.
_MOVING = frozenset(
    """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE CONCATENATION PACK UNPACK PAD PADV2 MIRROR_PAD SPLIT SPLIT_V STRIDED_SLICE
    SLICE REVERSE_V2 TILE BROADCAST_TO SELECT SELECT_V2 GATHER DYNAMIC_UPDATE_SLICE""".split()  # noqa: SIM905
)
# What follows from these spans too many orders of magnitude, and stays in float up to the next weights.
_WIDE = frozenset({"SQUARE", "SQUARED_DIFFERENCE", "SQRT", "RSQRT", "EXP", "LOG", "POW", "DIV", "RFFT2D"})


def _on_signals(graph: Graph, states: Collection[int]) -> set[Operator]:
    """Those that read numbers which come from the input. The others count calls or masked steps, or read a state."""
    signals, operators = set(graph.subgraph.inputs) - set(states), set()
    for op in graph.subgraph.operators:
        if not signals.isdisjoint(op.inputs):
            operators.add(op)
            signals.update(index for index in op.outputs if not graph.is_flag(index))
    return operators


def _narrow(graph: Graph, learned: Collection[Operator], on_signals: Collection[Operator]) -> list[Operator]:
    """Those whose values a 16-bit integer can hold."""
    wide, operators = set[int](), []
    for op in graph.subgraph.operators:
        name = graph.file.name(op)
        if name in PRODUCTS:
            is_wide = op not in learned
        else:
            is_wide = (name in _WIDE and (name != "DIV" or op in on_signals)) or not wide.isdisjoint(op.inputs)
        if is_wide:
            wide.update(index for index in op.outputs if not graph.is_flag(index))
        else:
            operators.append(op)
    return operators


def _of_graph(graph: Graph, able: set[Operator], learned: Collection[Operator], integer_io: bool) -> set[Operator]:
    is_main, name = graph is graph.file.graphs[0], graph.file.name
    states = graph.file.states() if is_main else {}
    on_signals = _on_signals(graph, states)
    # `None` stands for whatever reads a float output.
    readers: dict[int, list[Operator | None]] = collections.defaultdict(list)
    for op in graph.subgraph.operators:
        for index in op.inputs:
            readers[index].append(op)
    for index in set(graph.subgraph.outputs) - set(states.values()):
        readers[index] += [] if integer_io and is_main else [None]
    for state, following in states.items():
        readers[following] += readers[state]
    writers = {index: op for op in graph.subgraph.operators for index in op.outputs}
    chosen = able.intersection(_narrow(graph, learned, on_signals))

    def stays(op: Operator) -> bool:
        moves, gives_flags = name(op) in _MOVING, graph.is_flag(op.outputs[0])
        if op in learned and not gives_flags and (not moves or any(writers.get(i) in chosen for i in op.inputs)):
            return True
        if integer_io and name(op) == "CAST" and graph.is_flag(op.inputs[0]):
            return True  # Whoever needs a float gets it from the integer, and the booleans can go.
        may_follow = integer_io or moves or op in learned or op not in on_signals
        return may_follow and all(reader in chosen for index in op.outputs for reader in readers[index])

    while leaving := {op for op in chosen if not stays(op)}:
        chosen -= leaving
    return chosen


def in_integers(
    file: File, learned: Collection[Operator], has_kernel: Callable[[Graph, Operator], bool], integer_io: bool
) -> set[Operator]:
    """The learned operators, and what only serves them.

    A front end, which computes on the input ahead of the first weights, stays in float unless the input is an integer
    anyway.
    """
    chosen = set()
    for graph in file.graphs:
        able = {op for op in graph.subgraph.operators if has_kernel(graph, op)}
        chosen |= _of_graph(graph, able, learned, integer_io)
    return chosen
