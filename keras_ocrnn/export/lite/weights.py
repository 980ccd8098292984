"""Stores the learned matrices of a float file in fewer bits. Every other constant stays exact."""

import numpy as np

from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator

# Each product, with the version whose kernel takes float input and 8-bit weights with a scale per channel.
_PRODUCTS = {"FULLY_CONNECTED": 12, "CONV_2D": 5, "DEPTHWISE_CONV_2D": 6}
# With fewer weights, 8 bits save little, and rounding the input for them costs more than the product.
_FEWEST_FOR_EIGHT_BITS = 1024
_LARGEST_HALF = np.finfo(np.float16).max


def in_eight_bits(graph: Graph, index: int, product: str) -> int:
    """A new tensor for a product's constant weights, with a scale for each output channel."""
    weights, axis = graph.value(index), 3 if product == "DEPTHWISE_CONV_2D" else 0
    assert weights is not None
    step = np.abs(weights).max(axis=tuple(set(range(weights.ndim)) - {axis}), keepdims=True) / 127
    step = np.maximum(step, max(step.max() * 1e-4, 1e-12))
    return graph.add_tensor(np.int8, value=np.round(weights / step), scale=step.ravel(), axis=axis)


def _constant(graph: Graph, op: Operator, place: int) -> np.ndarray | None:
    return graph.value(op.inputs[place]) if graph.is_float(op.inputs[place]) else None


def _in_halves(graph: Graph, op: Operator, place: int) -> None:
    weights = _constant(graph, op, place)
    if weights is not None and 1e-3 < np.abs(weights).max() < _LARGEST_HALF:  # Else 16 bits lack the range.
        halves, restored = graph.add_tensor(np.float16, value=weights), graph.add_tensor(np.float32, op.inputs[place])
        op.inputs[place] = graph.add_op("DEQUANTIZE", [halves], [restored], version=3)


def _make_hybrid(graph: Graph, op: Operator, name: str) -> None:
    weights = _constant(graph, op, 1)
    if weights is not None and weights.size >= _FEWEST_FOR_EIGHT_BITS:
        op.inputs[1], op.opcodeIndex = (
            in_eight_bits(graph, op.inputs[1], name),
            graph.file.opcode(name, _PRODUCTS[name]),
        )
        if name == "FULLY_CONNECTED":
            op.builtinOptions.asymmetricQuantizeInputs = True


def _look_up_in_eight_bits(graph: Graph, op: Operator) -> None:
    """`op` becomes the conversion of the rows that a new GATHER has found."""
    table = _constant(graph, op, 0)
    if table is not None and table.size >= _FEWEST_FOR_EIGHT_BITS:
        step = max(np.abs(table).max(), 1e-12) / 127
        inputs = [graph.add_tensor(np.int8, value=np.round(table / step), scale=step), op.inputs[1]]
        rows = graph.add_tensor(np.int8, like=op.outputs[0], scale=step)
        op.inputs = [graph.add_op("GATHER", inputs, [rows], op.builtinOptions, version=2)]
        op.opcodeIndex, op.builtinOptions, op.builtinOptionsType = graph.file.opcode("DEQUANTIZE", 2), None, 0


def quantize(file: File, learned: set[Operator], mode: str) -> None:
    """For `"float16"` or `"dynamic"`. A table of embeddings counts as a matrix."""
    for graph in file.graphs:
        read_by_learned = {index for op in graph.subgraph.operators if op in learned for index in op.inputs}
        for op in graph.rewriting():
            name = file.name(op)
            if name in _PRODUCTS and op in learned:
                _in_halves(graph, op, 1) if mode == "float16" else _make_hybrid(graph, op, name)
            elif name == "GATHER" and op.outputs[0] in read_by_learned:
                _in_halves(graph, op, 0) if mode == "float16" else _look_up_in_eight_bits(graph, op)
