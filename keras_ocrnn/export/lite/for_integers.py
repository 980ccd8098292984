"""Spells a float stream in operators that have a 16-bit kernel in LiteRT, in TFLite Micro and on Arm's NPUs."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator

_POOLING = {"REDUCE_MAX": "MAX_POOL_2D", "MEAN": "AVERAGE_POOL_2D", "SUM": "AVERAGE_POOL_2D"}
_CLIPPING = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def _constant(graph: Graph, value: float | np.ndarray) -> int:
    return graph.add_tensor(np.float32, value=value)


def _with(graph: Graph, name: str, x: int, other: int, options: object = None) -> int:
    return graph.add_op(name, [x, other], [graph.add_tensor(np.float32, like=x)], options)


def _reduction_as_pooling(graph: Graph, op: Operator, name: str) -> None:
    """Along the width, where the NPUs take the longest filters."""
    shape = graph[op.inputs[0]].shape
    axes = np.unique(graph.content(op.inputs[1]) % max(len(shape), 1))
    if not len(axes) or axes[0] == 0 or axes[-1] - axes[0] >= len(axes):
        return
    before, run, after = (
        math.prod(part) for part in (shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :])
    )
    image = graph.reshaped(op.inputs[0], [1, before, run, after])
    options = schema.Pool2DOptionsT(schema.Padding.VALID, strideW=1, strideH=1, filterWidth=run, filterHeight=1)
    pooled = graph.add_op(_POOLING[name], [image], [graph.add_shaped(np.float32, [1, before, 1, after])], options)
    if name == "SUM":
        pooled = _with(graph, "MUL", pooled, _constant(graph, run), schema.MulOptionsT())
    graph.replace(op, "RESHAPE", [pooled, graph.add_tensor(np.int32, value=[-1, *graph[op.outputs[0]].shape[1:]])])


def _prelu_in_parts(graph: Graph, op: Operator) -> None:
    (x, slopes), zero = op.inputs, _constant(graph, 0)
    below = _with(graph, "MUL", _with(graph, "MINIMUM", x, zero), slopes, schema.MulOptionsT())
    graph.replace(op, "ADD", [_with(graph, "MAXIMUM", x, zero), below], options=schema.AddOptionsT())


def respell(file: File) -> None:
    """The file must have its true shapes."""
    main = file.graphs[0]
    for op in main.rewriting():
        name = file.name(op)
        if not op.inputs or not main.is_float(op.inputs[0]):
            continue
        if name in _POOLING:
            _reduction_as_pooling(main, op, name)
        elif name in _CLIPPING:
            low, high = (_constant(main, limit) for limit in _CLIPPING[name])
            main.replace(op, "MINIMUM", [_with(main, "MAXIMUM", op.inputs[0], low), high])
        elif name == "NEG":
            main.replace(op, "MUL", [op.inputs[0], _constant(main, -1)], options=schema.MulOptionsT())
        elif name == "PRELU":
            _prelu_in_parts(main, op)
