"""Spells a streaming file so that TFLite Micro can run it too."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_ocrnn.export.lite import runtime
from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator
from keras_ocrnn.export.report import Arrays

_MOST_CONCATENATED = 10
_POOLING = {"REDUCE_MAX": "MAX_POOL_2D", "MEAN": "AVERAGE_POOL_2D", "SUM": "AVERAGE_POOL_2D"}


def _write_true_shapes(graph: Graph, shapes: dict[int, list[int]]) -> None:
    """It takes shapes as written, and the converter writes 1 for any size that grows with the batch."""
    for index, tensor in enumerate(graph.subgraph.tensors):
        if -1 in (tensor.shapeSignature or ()) and len(shapes.get(index, ())) == len(tensor.shape):
            tensor.shape = shapes[index]


def _any_as_maximum(graph: Graph, op: Operator) -> None:
    """Keras's masks use REDUCE_ANY, which it lacks. `op` becomes the last of three others."""
    (flags, axes), result = op.inputs, op.outputs[0]
    numbers = graph.add_op("CAST", [flags], [graph.add_tensor(np.float32, like=flags)])
    largest = graph.add_op("REDUCE_MAX", [numbers, axes], [graph.add_tensor(np.float32, result)], op.builtinOptions)
    graph.replace(op, "GREATER", [largest, graph.add_tensor(np.float32, value=0)])


def _concatenate_in_groups(graph: Graph, op: Operator) -> None:
    axis = op.builtinOptions.axis
    while len(op.inputs) > _MOST_CONCATENATED:
        group, joined = op.inputs[:_MOST_CONCATENATED], graph.add_tensor(np.float32, like=op.outputs[0])
        tensor, size = graph[joined], sum(graph[index].shape[axis] for index in group)
        tensor.type, tensor.shape = graph[group[0]].type, list(tensor.shape)
        tensor.shapeSignature = list(tensor.shapeSignature or tensor.shape)
        tensor.shape[axis] = tensor.shapeSignature[axis] = size
        options = schema.ConcatenationOptionsT(axis)
        op.inputs = [graph.add_op("CONCATENATION", group, [joined], options), *op.inputs[_MOST_CONCATENATED:]]


def _reversal_as_split(graph: Graph, op: Operator) -> None:
    """It has had REVERSE_V2 only since 2025. The pairs of a rotation are swapped by one."""
    (x, axes), tensor = op.inputs, graph[op.inputs[0]]
    axis = graph.content(axes).item(0) % len(tensor.shape)
    count = tensor.shape[axis]
    if graph.is_float(x) and graph.content(axes).size == 1 and axis > 0 and 1 < count <= _MOST_CONCATENATED:
        parts = [
            graph.add_shaped(np.float32, [*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :]]) for _ in range(count)
        ]
        graph.add_op("SPLIT", [graph.add_tensor(np.int32, value=axis), x], parts, schema.SplitOptionsT(count))
        graph.replace(op, "CONCATENATION", parts[::-1], schema.ConcatenationOptionsT(axis))


def _reduction_as_pooling(graph: Graph, op: Operator, name: str) -> None:
    """Its reductions are ten times slower, and not all take integers. The width is where NPUs take long filters."""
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
        pooled = graph.add_op(
            "MUL",
            [pooled, graph.add_tensor(np.float32, value=run)],
            [graph.add_tensor(np.float32, pooled)],
            schema.MulOptionsT(),
        )
    graph.replace(op, "RESHAPE", [pooled, graph.add_tensor(np.int32, value=[-1, *graph[op.outputs[0]].shape[1:]])])


def respelled(content: bytes, inputs: Arrays) -> bytes:
    """Of the converter's float file. `inputs` are those of the smallest call."""
    file = File(content)
    main = file.graphs[0]
    _write_true_shapes(main, runtime.shapes_after(content, inputs))
    for op in main.rewriting():
        if file.name(op) == "REDUCE_ANY":
            _any_as_maximum(main, op)
        elif file.name(op) == "CONCATENATION":
            _concatenate_in_groups(main, op)
        elif file.name(op) == "REVERSE_V2":
            _reversal_as_split(main, op)
    for op in main.rewriting():
        if (name := file.name(op)) in _POOLING and main.is_float(op.outputs[0]) and main.is_constant(op.inputs[1]):
            _reduction_as_pooling(main, op, name)
    return file.pack()
