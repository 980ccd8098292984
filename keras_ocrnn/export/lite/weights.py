"""Stores the learned matrices of a float file in fewer bits. Every other constant stays exact."""

from collections.abc import Collection, Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_ocrnn.export.lite import fences
from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator
from keras_ocrnn.export.lite.measuring import Moments

# Each product, with the version whose kernel takes float input and 8-bit weights as they are stored here.
_PRODUCTS = {"FULLY_CONNECTED": 9, "CONV_2D": 5, "DEPTHWISE_CONV_2D": 6}
# With fewer weights, 8 bits save little, and rounding the input for them costs more than the product.
_FEWEST_FOR_EIGHT_BITS = 1024
_LEAST_SHRINKAGE = 0.003
# Rows whose largest weights differ by less can share a scale in an integer file, where levelling them is slow.
_MOST_UNEVEN_ROWS = 2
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


def rounded(levels: np.ndarray, moments: Moments | None) -> np.ndarray:
    return rounded_for(levels, moments) if moments else np.round(levels)


def steps_of(weights: np.ndarray, axis: int | None) -> np.ndarray:
    """What 1 stands for in 8 bits, in each channel along `axis` or in all. It broadcasts against the weights."""
    steps = np.abs(weights).max(axis=tuple(set(range(weights.ndim)) - {axis}), keepdims=True) / 127
    return np.maximum(steps, max(steps.max() * 1e-4, 1e-12))


def in_eight_bits(graph: Graph, index: int, product: str, moments: Mapping[bytes, Moments]) -> int:
    """A new tensor for a product's constant weights.

    A convolution's have a scale for each output channel. A dense matrix has one in all, because CMSIS-NN takes no
    more with 16-bit input, and tflite-runtime 2.14 with float input. `level_rows` makes up for that.
    """
    weights, axis = graph.content(index), {"FULLY_CONNECTED": None, "CONV_2D": 0, "DEPTHWISE_CONV_2D": 3}[product]
    steps = steps_of(weights, axis)
    levels = rounded(weights / steps, moments.get(weights.tobytes()) if axis is None else None)
    return graph.add_tensor(np.int8, value=levels, scale=steps.ravel(), axis=axis or 0)


def _level(graph: Graph, op: Operator, matrix: np.ndarray, unevenness: float) -> None:
    """`op` becomes the last of the product, its gains and its bias."""
    steps, options, bias = steps_of(matrix, axis=0), op.builtinOptions, [*op.inputs, -1][2]
    is_on_their_grids = np.allclose(matrix / steps, np.round(matrix / steps), atol=0.01)  # As a recurrent matrix is.
    if steps.max() <= steps.min() * (1 if is_on_their_grids else unevenness):
        return
    gains = np.ceil(steps / steps.max() * 32767) / 32767  # These are exact in 16 bits.
    activation, options.fusedActivationFunction = options.fusedActivationFunction, schema.ActivationFunctionType.NONE
    inputs = [op.inputs[0], graph.add_tensor(np.float32, value=matrix / gains), -1]
    product = graph.add_op("FULLY_CONNECTED", inputs, [graph.add_tensor(np.float32, like=op.outputs[0])], options)
    factors = [product, graph.add_tensor(np.float32, value=gains.ravel())]
    if bias < 0 or (graph.is_constant(bias) and not graph.content(bias).any()):
        graph.replace(op, "MUL", factors, schema.MulOptionsT(activation))
    else:
        scaled = graph.add_op("MUL", factors, [graph.add_tensor(np.float32, like=product)], schema.MulOptionsT())
        graph.replace(op, "ADD", [scaled, bias], schema.AddOptionsT(activation))


def level_rows(file: File, learned: Collection[Operator], mode: str) -> None:
    """Brings the rows of each dense matrix to one size, and multiplies the product by what that took away."""
    fewest_weights, unevenness = (0, _MOST_UNEVEN_ROWS) if mode == "int8" else (_FEWEST_FOR_EIGHT_BITS, 1)
    for graph in file.graphs:
        for op in graph.rewriting():
            matrix = _constant(graph, op, 1) if op in learned and file.name(op) == "FULLY_CONNECTED" else None
            if matrix is not None and matrix.size >= fewest_weights:
                _level(graph, op, matrix, unevenness)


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


def look_up_in_eight_bits(graph: Graph, op: Operator) -> int:
    """Adds a GATHER like `op`, from an 8-bit copy of its constant table. Returns the rows."""
    table = graph.content(op.inputs[0])
    step = steps_of(table, axis=None).item()
    inputs = [graph.add_tensor(np.int8, value=np.round(table / step), scale=step), op.inputs[1]]
    rows = graph.add_tensor(np.int8, like=op.outputs[0], scale=step)
    return graph.add_op("GATHER", inputs, [rows], op.builtinOptions, version=2)


def _shrink_table(graph: Graph, op: Operator) -> None:
    table = _constant(graph, op, 0)
    if table is not None and table.size >= _FEWEST_FOR_EIGHT_BITS:
        graph.replace(op, "DEQUANTIZE", [look_up_in_eight_bits(graph, op)], version=2)


def quantize(file: File, mode: str) -> None:
    """For `"float16"` or `"dynamic"`, of a file that still has its fences. A table of embeddings counts as a matrix."""
    if mode == "dynamic":
        level_rows(file, fences.learned(file), mode)
    learned = fences.remove(file)
    for graph in file.graphs:
        read_by_learned = {index for op in graph.subgraph.operators if op in learned for index in op.inputs}
        for op in graph.rewriting():
            name = file.name(op)
            if name in _PRODUCTS and op in learned:
                _in_halves(graph, op, 1) if mode == "float16" else _make_hybrid(graph, op, name)
            elif name == "GATHER" and op.outputs[0] in read_by_learned:
                _in_halves(graph, op, 0) if mode == "float16" else _shrink_table(graph, op)
