"""Spells a float stream in operators that have a 16-bit kernel in LiteRT, in TFLite Micro and on Arm's NPUs."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator

_CLIPPING = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def _constant(graph: Graph, value: float | np.ndarray) -> int:
    return graph.add_tensor(np.float32, value=value)


def _with(graph: Graph, name: str, x: int, other: int, options: object = None) -> int:
    return graph.add_op(name, [x, other], [graph.add_tensor(np.float32, like=x)], options)


def _prelu_in_parts(graph: Graph, op: Operator) -> None:
    (x, slopes), zero = op.inputs, _constant(graph, 0)
    below = _with(graph, "MUL", _with(graph, "MINIMUM", x, zero), slopes, schema.MulOptionsT())
    graph.replace(op, "ADD", [_with(graph, "MAXIMUM", x, zero), below], options=schema.AddOptionsT())


def respell(file: File) -> None:
    main = file.graphs[0]
    for op in main.rewriting():
        name = file.name(op)
        if not op.inputs or not main.is_float(op.inputs[0]):
            continue
        if name in _CLIPPING:
            low, high = (_constant(main, limit) for limit in _CLIPPING[name])
            main.replace(op, "MINIMUM", [_with(main, "MAXIMUM", op.inputs[0], low), high])
        elif name == "NEG":
            main.replace(op, "MUL", [op.inputs[0], _constant(main, -1)], options=schema.MulOptionsT())
        elif name == "PRELU":
            _prelu_in_parts(main, op)
