"""Tells the learned part of a file from its front end, by the marks of `Target.fence`."""

from keras_ocrnn.export.frozen.target import FENCE
from keras_ocrnn.export.lite import reshapes
from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator


def _is_fence(graph: Graph, op: Operator) -> bool:
    if graph.file.name(op) != "MINIMUM" or not graph.is_float(op.inputs[1]):
        return False
    limit = graph.value(op.inputs[1])
    return limit is not None and bool((limit == FENCE).all())


def _behind_fences(graph: Graph, inputs_are_behind: bool) -> set[Operator]:
    behind, operators = set(graph.subgraph.inputs if inputs_are_behind else ()), set()
    for op in graph.subgraph.operators:
        is_behind = _is_fence(graph, op) or not behind.isdisjoint(op.inputs)
        if graph.file.name(op) == "WHILE":
            inside = _behind_fences(graph.file.graphs[op.builtinOptions.bodySubgraphIndex], is_behind)
            operators |= inside
            is_behind = is_behind or bool(inside)
        if is_behind:
            behind.update(op.outputs)
            operators.add(op)
    return operators


def learned(file: File) -> set[Operator]:
    """The operators that follow from a fence."""
    return _behind_fences(file.graphs[0], inputs_are_behind=False)


def remove(file: File) -> set[Operator]:
    """Takes the fences out, and returns the operators that followed from one."""
    operators = learned(file)
    for graph in file.graphs:
        fences = [op for op in graph.subgraph.operators if _is_fence(graph, op)]
        reshapes.simplify(graph, copies=fences)
    return operators
