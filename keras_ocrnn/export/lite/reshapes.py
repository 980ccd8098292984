"""Operators that give the same numbers another shape, and that LiteRT runs by sharing memory."""

from collections.abc import Collection

import numpy as np

from keras_ocrnn.export.lite.flatbuffer import Graph, Operator

_RESHAPING = frozenset({"RESHAPE", "EXPAND_DIMS", "SQUEEZE"})
# LiteRT lets these write their result over an input that it takes for unneeded.
_OVERWRITING = frozenset({"ADD", "SUB", "MUL", "DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE"})


def _shape(graph: Graph, index: int) -> list[int]:
    """With -1 for a size that is free."""
    tensor = graph[index]
    return list((tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature) or ())


def simplify(graph: Graph, copies: Collection[Operator]) -> None:
    """Removes `copies`, whose output equals their first input, and each reshape that undoes earlier ones.

    The others become RESHAPE where they can, which TFLite Micro has for every type.
    """
    same_as: dict[int, int] = {}
    reshaped_from: dict[int, list[int]] = {}  # The earlier shapes of a tensor's numbers, from the first.
    for op in graph.subgraph.operators:
        op.inputs = [same_as.get(index, index) for index in op.inputs]
        if op in copies:
            same_as[op.outputs[0]] = op.inputs[0]
        elif graph.file.name(op) in _RESHAPING:
            earlier, shape = [*reshaped_from.get(op.inputs[0], ()), op.inputs[0]], _shape(graph, op.outputs[0])
            reshaped_from[op.outputs[0]] = earlier
            if not shape or shape.count(-1) > 1:
                continue
            if alike := [index for index in earlier if _shape(graph, index) == shape]:
                same_as[op.outputs[0]] = alike[0]
            graph.replace(op, "RESHAPE", [earlier[0], graph.add_tensor(np.int32, value=shape)])

    # An output keeps a tensor of its own if it would else share one with an input or another output.
    outputs = graph.subgraph.outputs
    for place, index in enumerate(outputs):
        if index in same_as and same_as[index] not in (*graph.subgraph.inputs, *outputs):
            graph.rename_port("outputs", place, same_as[index])
    graph.drop_unread_operators()


def protect_from_overwriting(graph: Graph) -> None:
    """Gives an operator a copy of its input where LiteRT would let it overwrite numbers that are still needed.

    Before 2.5, and in TensorFlow, it counts the readers of an input and of the first tensor in that memory, but not
    those of tensors between them. A state that is reshaped, added to a skip connection and returned is such a one.
    """
    operators, name = graph.subgraph.operators, graph.file.name
    producers = {index: op for op in operators for index in op.outputs}
    last_read = {index: place for place, op in enumerate(operators) for index in op.inputs}
    last_read |= dict.fromkeys(graph.subgraph.outputs, len(operators))
    # What shares a tensor's memory through reshapes has one origin, and is needed as long as any of it is.
    origins: dict[int, int] = {}
    for op in operators:
        if name(op) in _RESHAPING:
            origin = origins[op.outputs[0]] = origins.get(op.inputs[0], op.inputs[0])
            last_read[origin] = max(last_read[origin], last_read.get(op.outputs[0], 0))

    def is_at_risk(index: int, place: int) -> bool:
        origin = origins.get(index)
        if origin not in producers or last_read[origin] <= place:
            return False
        return name(producers[origin]) in _OVERWRITING or producers[index].inputs[0] != origin

    for place, op in enumerate(graph.rewriting()):
        for side, index in enumerate(op.inputs[:2] if name(op) in _OVERWRITING else ()):
            if is_at_risk(index, place):
                op.inputs[side] = graph.copied(index)
