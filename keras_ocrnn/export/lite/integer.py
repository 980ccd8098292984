"""Full-integer quantisation of a float TFLite file: 8-bit weights and 16-bit activations.

TensorFlow's own 16x8 quantiser crashes on WHILE and rejects any operator on int32, which rules
out loops, masks and embeddings. This one works on each subgraph alike.
"""

import functools
from collections.abc import Callable

import numpy as np

from keras_ocrnn.export.form import Runtime
from keras_ocrnn.export.frozen.target import Target
from keras_ocrnn.export.lite import fences, for_integers, gates, measuring, regions, weights
from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator
from keras_ocrnn.export.lite.sixteen import GATE_SCALE, VERSIONS, Kind, Sixteen, kind_of, scale_for


def _has_kernel(graph: Graph, op: Operator, streaming: bool) -> bool:
    name = graph.file.name(op)
    if name == "GATHER":
        return graph.is_float(op.inputs[0]) and graph.value(op.inputs[0]) is not None
    if gates.can_replace(graph, op):
        return streaming
    if name not in VERSIONS or not graph.is_float(op.outputs[0]):
        return False
    return kind_of(name) != Kind.PRODUCT or all(graph.value(i) is not None for i in op.inputs[1:] if i >= 0)


class _Rewriter:
    """Replaces the operators of one subgraph, in order, converting tensors where types meet.

    Args:
        graph: The subgraph.
        peaks: Those of its tensors.
        moments: Those of the file's matrices.
        for_npu: Whether every choice is made by gates, also where its booleans come from outside the integers.
    """

    def __init__(
        self, graph: Graph, peaks: dict[int, float], moments: dict[bytes, measuring.Moments], for_npu: bool
    ) -> None:
        self.for_npu = for_npu
        self.graph, self.peaks, self.moments, self.sixteen = graph, peaks, moments, Sixteen(graph)
        self.integers: dict[int, dict[float, int]] = {}  # By float tensor and scale; the first is its own.
        self.integer_only: set[int] = set()
        self.gates: dict[int, int] = {}  # By boolean tensor.

    def scale(self, index: int) -> float:
        if index in self.integers:
            return next(iter(self.integers[index]))
        value = self.graph.value(index)
        if value is None:
            return scale_for(self.peaks[index])
        peak = float(np.abs(value).max())
        return scale_for(peak) if np.all(value % 1 == 0) else float(np.float32(max(peak, 1e-4) / 32767))

    def as_integer(self, index: int, scale: float | None = None) -> int:
        graph, value, scale = self.graph, self.graph.value(index), scale or self.scale(index)
        if value is not None:
            return self.sixteen.constant(value, scale)
        versions = self.integers.setdefault(index, {})
        if scale not in versions:
            source = next(iter(versions.values())) if index in self.integer_only else index
            versions[scale] = graph.add_op("QUANTIZE", [source], [graph.add_tensor(np.int16, like=index, scale=scale)])
        return versions[scale]

    def as_float(self, index: int) -> None:
        if index in self.integer_only:
            self.integer_only.remove(index)
            self.graph.add_op("DEQUANTIZE", [self.as_integer(index)], [index], version=3)

    def as_gate(self, index: int) -> int:
        if index not in self.gates:
            self.gates[index] = gates.from_flags(self.sixteen, index)
        return self.gates[index]

    def define(self, index: int, integer: int) -> None:
        """Says which new tensor stands for a float or boolean one."""
        if self.graph.is_flag(index):
            self.gates[index] = integer
        else:
            self.integers[index] = {self.sixteen.scale(integer): integer}
            self.integer_only.add(index)

    def _weights(self, op: Operator, name: str) -> list[int]:
        graph, bias = self.graph, [*op.inputs, -1][2]
        matrix = weights.in_eight_bits(graph, op.inputs[1], name, self.moments)
        if bias < 0:
            return [matrix, -1]
        scale = graph[matrix].quantization.scale.astype(float) * self.scale(op.inputs[0])
        return [matrix, graph.add_tensor(np.int64, value=np.round(graph.content(bias) / scale), scale=scale)]

    def _with_gates(self, op: Operator, name: str) -> int:
        graph, numbers = self.graph, [index for index in op.inputs if self.graph.is_float(index)]
        shared = max(map(self.scale, numbers)) if name == "SELECT_V2" else None
        inputs = [self.as_gate(i) if graph.is_flag(i) else self.as_integer(i, shared) for i in op.inputs]
        return gates.replacement(self.sixteen, name, inputs)

    def _looked_up(self, op: Operator) -> int:
        rows = weights.look_up_in_eight_bits(self.graph, op)
        return self.sixteen.widened(rows, self.sixteen.scale(rows), self.scale(op.outputs[0]))

    def _with_kernel(self, op: Operator, name: str) -> None:
        graph, kind = self.graph, kind_of(name)
        largest = max((self.scale(i) for i in op.inputs if graph.is_float(i)), default=GATE_SCALE)
        if kind == Kind.PRODUCT:
            op.inputs = [self.as_integer(op.inputs[0]), *self._weights(op, name)]
        else:
            shared = largest if kind == Kind.SAME_SCALE else None
            converts = {i: self.as_integer(i, shared) for i in op.inputs if graph.is_float(i)}
            converts |= {i: self.as_gate(i) for i in op.inputs if graph.is_flag(i) and name != "SELECT_V2"}
            op.inputs = [converts.get(i, i) for i in op.inputs]
        for place, index in enumerate(op.outputs):
            scale = 2**-15 if kind == Kind.UNIT_RANGE else largest if kind == Kind.SAME_SCALE else self.scale(index)
            if name in ("ADD", "SUB"):
                # The kernels abort unless they can scale a sum down.
                op.builtinOptions.potScaleInt16, scale = False, max(scale, largest / 2**13)
            op.outputs[place] = graph.add_tensor(np.int16, like=index, scale=scale)
            self.define(index, op.outputs[place])
        op.opcodeIndex = graph.file.opcode(name, VERSIONS[name])

    def convert(self, op: Operator, is_chosen: bool) -> None:
        """An operator that others replace is left with an output that nothing reads."""
        graph, name = self.graph, self.graph.file.name(op)
        reads_gates, reads_numbers = not self.gates.keys().isdisjoint(op.inputs), any(map(graph.is_float, op.inputs))
        if not is_chosen or (graph.is_flag(op.outputs[0]) and not reads_gates and not reads_numbers):
            for index in op.inputs:
                self.as_float(index)
        elif name == "GATHER" or name in gates.OPERATORS or (name == "SELECT_V2" and (reads_gates or self.for_npu)):
            self.define(op.outputs[0], self._looked_up(op) if name == "GATHER" else self._with_gates(op, name))
            op.outputs = [graph.add_tensor(np.float32)]
        else:
            self._with_kernel(op, name)


def _take_integers(rewriter: _Rewriter) -> None:
    graph = rewriter.graph
    for place, index in enumerate(graph.subgraph.inputs):
        if graph.is_float(index):
            integer = graph.add_tensor(np.int16, like=index, scale=rewriter.scale(index))
            rewriter.define(index, integer)
            graph.rename_port("inputs", place, integer)


def _return_integers(rewriter: _Rewriter, states: dict[int, int]) -> None:
    """A state leaves with the scale with which it comes back."""
    graph, scales = rewriter.graph, {following: rewriter.scale(state) for state, following in states.items()}
    for place, index in enumerate(graph.subgraph.outputs):
        if graph.is_float(index):
            integer = rewriter.as_integer(index, scales.get(index))
            is_taken = integer in (*graph.subgraph.inputs, *graph.subgraph.outputs)
            graph.rename_port("outputs", place, graph.copied(integer) if is_taken else integer)


def quantize(file: File, calibrate: Callable[[Runtime], None], target: Target) -> None:
    """Of a float file that still has its fences. `calibrate` must run a file on all the data."""
    streaming, integer_io = target.streaming, target.integer_io
    if streaming:
        for_integers.respell(file)
    weights.level_rows(file, fences.learned(file), "int8")
    has_kernel = functools.partial(_has_kernel, streaming=streaming)
    chosen = regions.in_integers(file, fences.remove(file), has_kernel, integer_io)
    found, main = measuring.measure(file, chosen, calibrate, with_ports=integer_io), file.graphs[0]
    states = {state: following for state, following in file.states().items() if main.is_float(state)}
    for graph, peaks in zip(file.graphs, found.peaks, strict=True):
        has_integer_ports = integer_io and graph is main
        rewriter = _Rewriter(graph, peaks, found.moments, for_npu=streaming and has_integer_ports)
        if has_integer_ports:
            _take_integers(rewriter)
        for op in graph.rewriting():
            rewriter.convert(op, op in chosen)
        if has_integer_ports:
            _return_integers(rewriter, states)
        for index in graph.subgraph.outputs:
            rewriter.as_float(index)
        graph.drop_unread_operators()
