"""The operators that have a 16-bit kernel in every runtime, and how their scales are chosen."""

import enum

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from keras_ocrnn.export.lite.flatbuffer import Graph
from keras_ocrnn.export.lite.measuring import range_for


class Kind(enum.Enum):
    """How an operator's output gets its scale."""

    PRODUCT = enum.auto()
    RESCALING = enum.auto()
    UNIT_RANGE = enum.auto()
    SAME_SCALE = enum.auto()


# Each operator with the version that introduced its 16-bit kernel.
_BY_KIND = {
    Kind.PRODUCT: {"FULLY_CONNECTED": 7, "CONV_2D": 4, "DEPTHWISE_CONV_2D": 5},
    Kind.RESCALING: {"ADD": 3, "SUB": 5, "MUL": 4, "MEAN": 3, "RELU": 3, "LEAKY_RELU": 2},
    Kind.UNIT_RANGE: {"LOGISTIC": 3, "TANH": 3, "SOFTMAX": 3},
    Kind.SAME_SCALE: {
        "MAXIMUM": 4, "MINIMUM": 4, "ABS": 3, "MAX_POOL_2D": 3, "AVERAGE_POOL_2D": 3, "RESHAPE": 1, "SQUEEZE": 1,
        "EXPAND_DIMS": 1, "TRANSPOSE": 5, "CONCATENATION": 3, "PACK": 3, "UNPACK": 4, "PAD": 3, "SPLIT": 4,
        "STRIDED_SLICE": 4, "SLICE": 4, "REVERSE_V2": 1, "SELECT_V2": 1,
    },
}  # fmt: skip
VERSIONS = {name: version for versions in _BY_KIND.values() for name, version in versions.items()}


def kind_of(name: str) -> Kind | None:
    return next((kind for kind, versions in _BY_KIND.items() if name in versions), None)


def scale_for(peak: float) -> float:
    return float(np.float32(range_for(peak) / 2**15))


GATE_SCALE = scale_for(1)


class Sixteen:
    """Adds operators on 16-bit tensors to a graph that has its true shapes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def scale(self, index: int) -> float:
        return float(self.graph[index].quantization.scale[0])

    def constant(self, value: ArrayLike, scale: float) -> int:
        return self.graph.add_tensor(np.int16, value=np.round(np.divide(value, scale)), scale=scale)

    def adds_nothing(self, index: int, to: int) -> bool:
        """Whether a tensor is all zeros, and would not give the other a larger shape."""
        graph, shape = self.graph, tuple(self.graph[to].shape or ())
        is_zero = graph.is_constant(index) and not graph.content(index).any()
        return is_zero and np.broadcast_shapes(graph[index].shape or (), shape) == shape

    def widened(self, index: int, unit: float, scale: float) -> int:
        """From booleans or 8 bits, in which 1 stands for `unit`. Older runtimes have no single operator for it."""
        graph = self.graph
        levels = graph.add_op("CAST", [index], [graph.add_tensor(np.int16, like=index, scale=unit)])
        return graph.add_op("QUANTIZE", [levels], [graph.add_tensor(np.int16, like=index, scale=scale)])

    def apply(self, name: str, inputs: list[int], scale: float) -> int:
        """An operator that works entry by entry."""
        graph = self.graph
        options = {
            "ADD": schema.AddOptionsT(potScaleInt16=False),
            "SUB": schema.SubOptionsT(potScaleInt16=False),
            "MUL": schema.MulOptionsT(),
        }.get(name)
        shape = np.broadcast_shapes(*(graph[index].shape or () for index in inputs))
        return graph.add_op(name, inputs, [graph.add_shaped(np.int16, shape, scale)], options, VERSIONS[name])
