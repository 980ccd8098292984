"""From the float TFLite graph of a stream to a program for one row of its batch."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_ocrnn.export.c import histories, operators
from keras_ocrnn.export.c.builder import Builder, Piece
from keras_ocrnn.export.c.fixed import FixedPoint, sixteen_bits
from keras_ocrnn.export.c.floating import Floating
from keras_ocrnn.export.c.moving import Unsupported, Use
from keras_ocrnn.export.c.program import (
    BOOL,
    FLOAT,
    INT16,
    INT32,
    LAST_LABEL,
    Argument,
    Buffer,
    Call,
    Fixed,
    Member,
    Port,
    Program,
    View,
    While,
)
from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator
from keras_ocrnn.export.lite.measuring import Measurements
from keras_ocrnn.export.plan.plan import call_number
from keras_ocrnn.export.report import ExportError
from keras_ocrnn.export.streaming import Stream

_LONGEST_LABEL = 24


def _label(layer_name: str) -> str:
    """A harmless identifier, whatever the user has called the layer."""
    label = "_".join(re.findall(r"[a-z0-9]+", layer_name.lower()))[:_LONGEST_LABEL].rstrip("_")
    return label if label[:1].isalpha() else f"layer_{label}".rstrip("_")


def _dtype(tensor: schema.TensorT) -> np.dtype:
    """Whole numbers of every width have 32 bits."""
    if tensor.type in (schema.TensorType.FLOAT32, schema.TensorType.COMPLEX64):
        return FLOAT
    if tensor.type in (schema.TensorType.STRING, schema.TensorType.FLOAT16, schema.TensorType.FLOAT64):
        raise Unsupported("it works on text, or on floats that do not have 32 bits")
    return BOOL if tensor.type == schema.TensorType.BOOL else INT32


class Lifter:
    """Runs a file's operators on views in the place of tensors.

    Args:
        stream: What the file was converted from.
        file: Without fences.
        integers: The operators that compute in fixed point.
        found: What calibration saw of those.
    """

    def __init__(self, stream: Stream, file: File, integers: Collection[Operator], found: Measurements) -> None:
        self._stream, self._file, self._integers, self._peaks = stream, file, integers, found.peaks
        self._builder = Builder()
        self._floating, self._fixed = Floating(self._builder), FixedPoint(self._builder, found.moments)
        self._layer_names = [node.site.call.layer.name for node in stream.plan.nodes]
        self._layer_name = "model"

    def _enter_layer(self, tensor_name: str) -> None:
        if (number := call_number(tensor_name)) is not None:
            self._layer_name = self._layer_names[number]
            self._builder.label = _label(self._layer_name)

    def _run(self, number: int, inputs: Mapping[int, View]) -> dict[int, View]:
        """The view of each tensor of one subgraph."""
        graph, peaks = self._file.graphs[number], self._peaks[number]
        views = {index: x._replace(peak=peaks.get(index, x.peak)) for index, x in inputs.items()}

        def view(index: int) -> View:
            return views.get(index) or self._builder.constant(graph.content(index), _dtype(graph[index]))

        for op in graph.subgraph.operators:
            self._enter_layer((graph[op.outputs[0]].name or b"").decode(errors="replace"))
            try:
                results = self._apply(graph, op, [view(index) for index in op.inputs if index >= 0])
            except Unsupported as reason:
                raise ExportError(
                    f"Layer {self._layer_name!r} has no form in C, because of its operation {self._file.name(op)}: "
                    f"{reason}. `to_tflite` has no such limit."
                ) from None
            views |= {i: x._replace(peak=peaks.get(i, x.peak)) for i, x in zip(op.outputs, results, strict=True)}
        return views | {index: view(index) for index in graph.subgraph.outputs}

    def _apply(self, graph: Graph, op: Operator, inputs: list[View]) -> list[View]:
        name = self._file.name(op)
        if name == "WHILE":
            return self._loop(op.builtinOptions, inputs)
        if name == "DYNAMIC_UPDATE_SLICE":
            return [self._with_new_row(graph, op, *inputs)]
        if name not in operators.RULES:
            raise Unsupported("the export does not know it")
        arithmetic = self._fixed if op in self._integers else self._floating
        use = Use(arithmetic, inputs, op.builtinOptions, _dtype(graph[op.outputs[0]]))
        results = operators.RULES[name](use)
        return results if isinstance(results, list) else [operators.with_fused_activation(use, results)]

    def _format(self, number: int, before: int, after: int) -> Fixed | None:
        """That of a value which a subgraph takes as one tensor and hands on as another."""
        graph, peaks = self._file.graphs[number], self._peaks[number]
        writers = [op for op in graph.subgraph.operators if after in op.outputs]
        in_integers = graph.is_float(after) and any(op in self._integers for op in writers)
        return sixteen_bits(max(peaks[after], peaks.get(before, 0))) if in_integers else None

    def _in_format(self, x: View, fixed: Fixed | None) -> View:
        return self._fixed.narrowed(x, fixed) if fixed else self._floating.plain(x)

    def _loop(self, options: schema.WhileOptionsT, initial: list[View]) -> list[View]:
        builder, number = self._builder, options.bodySubgraphIndex
        condition, body = (self._file.graphs[n].subgraph for n in (options.condSubgraphIndex, number))
        changing, variables = [i for i, index in enumerate(body.inputs) if body.outputs[i] != index], list(initial)
        for i in changing:
            first = self._in_format(initial[i], self._format(number, body.inputs[i], body.outputs[i]))
            variables[i] = builder.joined([Piece(np.arange(first.places.size), first)]).reshape(*first.shape)

        with builder.block() as nodes:
            views = self._run(options.condSubgraphIndex, dict(zip(condition.inputs, variables, strict=True)))
            goes_on = builder.packed(views[condition.outputs[0]])
            waits_for, pairs = [builder.call(["if (!{0}[0]) break;"], [goes_on.node])], []
            views = self._run(number, dict(zip(body.inputs, variables, strict=True)))
            for i in changing:
                new = self._in_format(views[body.outputs[i]], variables[i].fixed)
                if new.shape != variables[i].shape:
                    raise Unsupported("a value changes its shape from one round to the next")
                if isinstance(new.node, Call) and new.node.home is variables[i].node:
                    waits_for.append(new.node)
                else:
                    pairs.append((variables[i].node, new))
            builder.commit(pairs, waits_for)

        inside = set(nodes)
        outer = list(dict.fromkeys(read for node in nodes for read in node.inputs() if read not in inside))
        loop = builder.add(While(dtype=BOOL, size=0, label=builder.label, arrays=outer, body=nodes))
        for i in changing:
            node = variables[i].node
            final = Buffer(dtype=node.dtype, size=node.size, label=node.label, arrays=[loop], home=node)
            variables[i] = variables[i]._replace(node=builder.add(final))
        return variables

    def _with_new_row(self, graph: Graph, op: Operator, buffer: View, row: View, start: View) -> View:
        """How a loop collects its outputs. The row is written in place."""
        readers = [other for other in graph.subgraph.operators if op.inputs[0] in other.inputs]
        is_collected = op.inputs[0] in graph.subgraph.inputs and op.outputs[0] in graph.subgraph.outputs
        if not (
            is_collected and readers == [op] and isinstance(buffer.node, Buffer) and row.shape == (1, *buffer.shape[1:])
        ):
            raise Unsupported("it does not collect the outputs of a loop")
        row, place = self._builder.packed(self._in_format(row, buffer.fixed)), self._builder.packed(start)
        size, dtype = row.places.size, row.node.dtype
        line = f"memcpy({{out}} + {size} * {{1}}[0], {{0}}, {size * dtype.itemsize});"
        written = self._builder.call([line], [row.node, place.node], dtype, buffer.node.size)
        written.home = buffer.node
        return buffer._replace(node=written)

    def _argument(self, side: str, name: str, index: int, shape: Sequence[int], integer_io: bool) -> Argument:
        main = self._file.graphs[0]
        fixed = sixteen_bits(self._peaks[0][index]) if integer_io and main.is_float(index) else None
        label = name if re.fullmatch(rf"{side}(_\d+)?", name) else f"{side}_{name}"
        port = Port(dtype=INT16 if fixed else INT32 if integer_io else FLOAT, size=int(np.prod(shape)), label=label)
        return Argument(name, port, tuple(shape), fixed)

    def program(self, integer_io: bool) -> Program:
        stream, builder, main = self._stream, self._builder, self._file.graphs[0]
        taken, returned, views = self._file.ports("inputs"), self._file.ports("outputs"), {}
        inputs = [
            self._argument("input", name, taken[name], stream.example()[name].shape[1:], integer_io)
            for name in stream.inputs
        ]
        for name, port, shape, fixed in inputs:
            x = port.view(1, *shape)._replace(fixed=fixed)
            views[taken[name]] = x if fixed else self._floating.cast(x, _dtype(main[taken[name]]))
        states = {}
        for number, (name, state) in enumerate(stream.states.items()):
            self._enter_layer(stream.keys[name])
            fixed = self._format(0, taken[name], returned[f"next_{name}"])
            label = f"{'stream' if call_number(stream.keys[name]) is None else builder.label}_{number}"
            member = Member(
                dtype=INT16 if fixed else _dtype(main[taken[name]]), size=int(np.prod(state.shape)), label=label
            )
            states[name] = views[taken[name]] = member.view(1, *state.shape)._replace(fixed=fixed)

        views, outputs, stores = self._run(0, views), [], []
        for name in stream.layout.outputs:
            x = views[returned[name]]
            outputs.append(argument := self._argument("output", name, returned[name], x.shape[1:], integer_io))
            x = (
                self._fixed.narrowed(x, argument.fixed)
                if argument.fixed
                else self._floating.cast(x, argument.port.dtype)
            )
            stores.append(builder.store(argument.port, Piece(np.arange(x.places.size), x)))
        builder.label = LAST_LABEL
        pairs = [
            (old.node, self._in_format(views[returned[f"next_{name}"]], old.fixed)) for name, old in states.items()
        ]
        histories.commit(builder, pairs, stores)
        return Program(inputs, outputs, builder.nodes)
