"""Full-integer quantisation of a float TFLite file: 8-bit weights and 16-bit activations.

TensorFlow's own 16x8 quantiser crashes on WHILE and rejects any operator on int32, which rules
out loops, masks and embeddings. This one works on each subgraph alike. An operator that has no
16-bit kernel or comes before the first learned weights stays in float, as do the file's inputs and outputs.
"""

from collections.abc import Callable

import numpy as np

from keras_ocrnn.export.form import Runtime
from keras_ocrnn.export.lite import fences, measuring, weights
from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator

_HEADROOM = 2  # Values saturate at this multiple of the largest that calibration saw.

# Each operator with the version that introduced its 16-bit kernel.
_WEIGHTED = {"FULLY_CONNECTED": 12, "CONV_2D": 4, "DEPTHWISE_CONV_2D": 5}
_RESCALING = {"ADD": 3, "SUB": 5, "MUL": 4, "MEAN": 3, "RELU": 3, "LEAKY_RELU": 2}
_UNIT_RANGE = {"LOGISTIC": 3, "TANH": 3, "SOFTMAX": 3}
_SAME_SCALE = {"MAXIMUM": 4, "MINIMUM": 4, "MAX_POOL_2D": 3, "AVERAGE_POOL_2D": 3}
# These only move values, and run in the type that their inputs already have.
_MOVING = {
    "RESHAPE": 1, "SQUEEZE": 1, "EXPAND_DIMS": 1, "TRANSPOSE": 5, "CONCATENATION": 3, "PAD": 3, "SPLIT": 4,
    "STRIDED_SLICE": 4, "SLICE": 4, "REVERSE_V2": 1, "SELECT_V2": 1,
}  # fmt: skip
# What follows from these spans too many orders of magnitude, and stays in float up to the next weights.
_WIDE = {"SQUARE", "SQUARED_DIFFERENCE", "SQRT", "RSQRT", "EXP", "LOG", "POW", "DIV"}
_VERSIONS = _WEIGHTED | _RESCALING | _UNIT_RANGE | _SAME_SCALE | _MOVING


class _Rewriter:
    """Replaces the operators of one subgraph, in order, converting tensors where types meet."""

    def __init__(
        self, graph: Graph, peaks: dict[int, float], moments: dict[bytes, measuring.Moments], learned: set[Operator]
    ) -> None:
        self.graph, self.peaks, self.moments, self.learned = graph, peaks, moments, learned
        self.integers: dict[int, dict[float, int]] = {}  # By float tensor and scale; the first is its own.
        self.integer_only: set[int] = set()
        self.wide: set[int] = set()

    def scale(self, index: int) -> float:
        if index in self.integers:
            return next(iter(self.integers[index]))
        value = self.graph.value(index)
        peak = _HEADROOM * self.peaks[index] if value is None else np.abs(value).max()
        return float(np.float32(max(peak, 1e-4) / 32767))

    def as_integer(self, index: int, scale: float) -> int:
        graph, value = self.graph, self.graph.value(index)
        if value is not None:
            return graph.add_tensor(np.int16, value=np.round(value / scale), scale=scale)
        versions = self.integers.setdefault(index, {})
        if scale not in versions:
            source = next(iter(versions.values())) if index in self.integer_only else index
            versions[scale] = graph.add_op("QUANTIZE", [source], [graph.add_tensor(np.int16, like=index, scale=scale)])
        return versions[scale]

    def as_float(self, index: int) -> None:
        if index in self.integer_only:
            self.integer_only.remove(index)
            self.graph.add_op("DEQUANTIZE", [self.as_integer(index, self.scale(index))], [index], version=3)

    def _weights(self, op: Operator, name: str) -> list[int]:
        graph, bias = self.graph, [*op.inputs, -1][2]
        matrix = weights.in_eight_bits(graph, op.inputs[1], name, self.moments)
        if bias < 0:
            return [matrix, -1]
        scale = graph[matrix].quantization.scale.astype(float) * self.scale(op.inputs[0])
        return [matrix, graph.add_tensor(np.int64, value=np.round(graph.value(bias) / scale), scale=scale)]

    def _can_convert(self, op: Operator, name: str) -> bool:
        graph = self.graph
        if op not in self.learned:
            return False
        if name in _WIDE or (name not in _WEIGHTED and self.wide.intersection(op.inputs)):
            self.wide.update(op.outputs)
            return False
        if name not in _VERSIONS or not graph.is_float(op.outputs[0]):
            return False
        if name in _WEIGHTED:
            return all(graph.value(i) is not None for i in op.inputs[1:] if i >= 0)
        return name not in _MOVING or any(i in self.integer_only for i in op.inputs)

    def convert(self, op: Operator) -> None:
        graph, name = self.graph, self.graph.file.name(op)
        if not self._can_convert(op, name):
            for index in op.inputs:
                self.as_float(index)
            return
        shared = max(self.scale(i) for i in op.inputs if graph.is_float(i)) if name in _SAME_SCALE | _MOVING else None
        if name in _WEIGHTED:
            op.inputs = [self.as_integer(op.inputs[0], self.scale(op.inputs[0])), *self._weights(op, name)]
        else:
            op.inputs = [self.as_integer(i, shared or self.scale(i)) if graph.is_float(i) else i for i in op.inputs]
        for place, index in enumerate(op.outputs):
            scale = 2**-15 if name in _UNIT_RANGE else shared or self.scale(index)
            op.outputs[place] = graph.add_tensor(np.int16, like=index, scale=scale)
            self.integers[index] = {scale: op.outputs[place]}
            self.integer_only.add(index)
        if name in ("ADD", "SUB"):
            op.builtinOptions.potScaleInt16 = False
        op.opcodeIndex = graph.file.opcode(name, _VERSIONS[name])


def quantize(content: bytes, calibrate: Callable[[Runtime], None]) -> File:
    """The integer form of a float file that still has its fences. `calibrate` must run a file on all the data."""
    found, file = measuring.measure(content, _VERSIONS, calibrate), File(content)
    learned = fences.remove(file)
    for graph, peaks in zip(file.graphs, found.peaks, strict=True):
        rewriter = _Rewriter(graph, peaks, found.moments, learned)
        for op in graph.rewriting():
            rewriter.convert(op)
        for index in graph.subgraph.outputs:
            rewriter.as_float(index)
    return file
