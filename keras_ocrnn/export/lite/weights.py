"""Stores the learned matrices of a float file in fewer bits. Every other constant stays exact."""

from collections.abc import Mapping

import numpy as np

from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator
from keras_ocrnn.export.lite.measuring import Moments

# Each product, with the version whose kernel takes float input and 8-bit weights with a scale per channel.
_PRODUCTS = {"FULLY_CONNECTED": 12, "CONV_2D": 5, "DEPTHWISE_CONV_2D": 6}
# With fewer weights, 8 bits save little, and rounding the input for them costs more than the product.
_FEWEST_FOR_EIGHT_BITS = 1024
_LEAST_SHRINKAGE = 0.003
_LARGEST_HALF = np.finfo(np.float16).max


def rounded_for(levels: np.ndarray, moments: Moments) -> np.ndarray:
    """Whole numbers near `levels`, `(outputs, inputs)`, that change the product with such inputs least.

    The weights of one input after another are rounded, from the loudest, and those still to come take up the error
    as far as their inputs are correlated (Frantar et al., GPTQ, 2022). With nearest rounding, one input that is
    large or has an offset, such as a first cepstral coefficient, can drown the others.
    """
    found = moments.products()
    power = np.diag(found)
    order, width = np.argsort(-power, kind="stable"), len(power)
    # Few rows show chance correlations, which are shrunk towards none.
    trust = 1 - np.clip(width / max(moments.rows, 1), _LEAST_SHRINKAGE, 1)
    products = trust * found + np.diag((1 - trust) * power + 1e-10 * power.max() + 1e-30)
    shares = np.linalg.cholesky(np.linalg.inv(products[np.ix_(order, order)]), upper=True)
    rest = levels[:, order].T.astype(float, order="C")
    for i in range(width):
        nearest = np.clip(np.round(rest[i]), -127, 127)
        rest[i + 1 :] -= np.outer(shares[i, i + 1 :] / shares[i, i], rest[i] - nearest)
        rest[i] = nearest
    return rest[np.argsort(order)].T


def in_eight_bits(graph: Graph, index: int, product: str, moments: Mapping[bytes, Moments]) -> int:
    """A new tensor for a product's constant weights, with a scale for each output channel."""
    weights, axis = graph.value(index), 3 if product == "DEPTHWISE_CONV_2D" else 0
    assert weights is not None
    step = np.abs(weights).max(axis=tuple(set(range(weights.ndim)) - {axis}), keepdims=True) / 127
    step = np.maximum(step, max(step.max() * 1e-4, 1e-12))
    known = moments.get(weights.tobytes()) if product == "FULLY_CONNECTED" else None
    levels = rounded_for(weights / step, known) if known else np.round(weights / step)
    return graph.add_tensor(np.int8, value=levels, scale=step.ravel(), axis=axis)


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
            in_eight_bits(graph, op.inputs[1], name, {}),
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
        graph.add_op("GATHER", inputs, [rows], op.builtinOptions, version=2)
        graph.replace(op, "DEQUANTIZE", [rows], version=2)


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
