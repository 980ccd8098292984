"""Reading and editing a TFLite file through LiteRT's schema classes."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import ArrayLike, DTypeLike

Operator: TypeAlias = schema.OperatorT


class Graph:
    """One subgraph of a `File`."""

    def __init__(self, file: "File", subgraph: schema.SubGraphT) -> None:
        self.file, self.subgraph = file, subgraph
        subgraph.operators = subgraph.operators or []

    def __getitem__(self, index: int) -> schema.TensorT:
        return self.subgraph.tensors[index]

    def is_float(self, index: int) -> bool:
        return index >= 0 and self[index].type == schema.TensorType.FLOAT32

    def value(self, index: int) -> np.ndarray | None:
        """The content of a float tensor, if it is a constant."""
        data = self.file.model.buffers[self[index].buffer].data
        return None if data is None or not len(data) else np.frombuffer(data, np.float32).reshape(self[index].shape)

    def add_tensor(
        self,
        dtype: DTypeLike,
        like: int | None = None,
        value: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        axis: int = 0,
    ) -> int:
        """A new tensor with the shape of `value` or of tensor `like`, quantised if it has a `scale`."""
        tensor = schema.TensorT()
        tensor.type, tensor.shape = (
            getattr(schema.TensorType, np.dtype(dtype).name.upper().replace("OBJECT", "RESOURCE")),
            [],
        )
        if like is not None:
            tensor.shape, tensor.shapeSignature = self[like].shape, self[like].shapeSignature
        if value is not None:
            value, buffer = np.asarray(value, dtype), schema.BufferT()
            buffer.data = np.frombuffer(value.tobytes(), np.uint8)
            tensor.shape, tensor.buffer = list(value.shape), len(self.file.model.buffers)
            self.file.model.buffers.append(buffer)
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.atleast_1d(scale).astype(np.float32)
            tensor.quantization.zeroPoint = np.zeros(np.size(scale), np.int64)
            tensor.quantization.quantizedDimension = axis
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def add_op(self, name: str, inputs: list[int], outputs: list[int], options: object = None, version: int = 1) -> int:
        """Appends an operator, and returns its first output if it has one."""
        op = schema.OperatorT()
        op.opcodeIndex, op.inputs, op.outputs = self.file.opcode(name, version), inputs, outputs
        if options is not None:
            op.builtinOptions = options
            op.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self.subgraph.operators.append(op)
        return outputs[0] if outputs else -1

    def replace(self, op: Operator, name: str, inputs: list[int], version: int = 1) -> None:
        """Makes `op` another operator, without options, that writes the same output."""
        op.opcodeIndex, op.inputs = self.file.opcode(name, version), inputs
        op.builtinOptions, op.builtinOptionsType = None, schema.BuiltinOptions.NONE

    def rewriting(self) -> Iterator[Operator]:
        """Yields each operator, and puts it back behind those that were added meanwhile."""
        operators, self.subgraph.operators = self.subgraph.operators, []
        for op in operators:
            yield op
            self.subgraph.operators.append(op)

    def rename_output(self, place: int, index: int) -> None:
        """Makes tensor `index` the output at that place, also in the signature."""
        for entry in self.file.model.signatureDefs[0].outputs if self is self.file.graphs[0] else ():
            if entry.tensorIndex == self.subgraph.outputs[place]:
                entry.tensorIndex = index
        self.subgraph.outputs[place] = index

    def drop_unread_operators(self) -> None:
        """Keeps those whose outputs are needed, and those that have none and so act on a resource."""
        needed, kept = set(self.subgraph.outputs), []
        for op in reversed(self.subgraph.operators):
            if not op.outputs or needed.intersection(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        self.subgraph.operators = kept[::-1]


class File:
    """A TFLite model, unpacked."""

    def __init__(self, content: bytes) -> None:
        self.model = flatbuffer_utils.read_model_from_bytearray(content)
        self.graphs = [Graph(self, subgraph) for subgraph in self.model.subgraphs]

    def name(self, op: Operator) -> str:
        return flatbuffer_utils.opcode_to_name(self.model, op.opcodeIndex)

    def op_names(self) -> tuple[str, ...]:
        return tuple(sorted({self.name(op) for graph in self.graphs for op in graph.subgraph.operators}))

    def ports(self, side: str) -> dict[str, int]:
        """The main graph's tensor for each name among the signature's `inputs` or `outputs`."""
        return {entry.name.decode(): entry.tensorIndex for entry in getattr(self.model.signatureDefs[0], side)}

    def put_in_order(self, side: str, names: Iterable[str]) -> None:
        """Numbers the `inputs` or `outputs` like `names`, for runtimes that know no signatures."""
        ports = self.ports(side)
        setattr(self.graphs[0].subgraph, side, [ports[name] for name in names])

    def opcode(self, name: str, version: int = 1) -> int:
        """The index of an operator's code, which is added if it is new."""
        number, codes = getattr(schema.BuiltinOperator, name), self.model.operatorCodes
        for index, code in enumerate(codes):
            if (flatbuffer_utils.get_builtin_code_from_operator_code(code), code.version) == (number, version):
                return index
        codes.append(schema.OperatorCodeT())
        codes[-1].builtinCode, codes[-1].deprecatedBuiltinCode, codes[-1].version = number, min(number, 127), version
        return len(codes) - 1

    def pack(self) -> bytes:
        """The file, without unused tensors and codes, repeated constants, or the names of inner tensors."""
        model, contents = self.model, {b"": 0}
        codes: dict[int, int] = {}
        for number, subgraph in enumerate(model.subgraphs):
            holders = [subgraph, *subgraph.operators]
            used = sorted({i for holder in holders for i in (*holder.inputs, *holder.outputs)} - {-1})
            places = {old: new for new, old in enumerate(used)} | {-1: -1}
            subgraph.tensors = [subgraph.tensors[i] for i in used]
            for holder in holders:
                holder.inputs, holder.outputs = [places[i] for i in holder.inputs], [places[i] for i in holder.outputs]
            for op in subgraph.operators:
                op.opcodeIndex = codes.setdefault(op.opcodeIndex, len(codes))
            for tensor in subgraph.tensors:
                data = model.buffers[tensor.buffer].data
                tensor.name, tensor.buffer = (
                    None,
                    contents.setdefault(b"" if data is None else bytes(data), len(contents)),
                )
                if tensor.quantization is not None and tensor.quantization.scale is None:
                    tensor.quantization = None
            for signature in model.signatureDefs or ():
                for entry in [*signature.inputs, *signature.outputs] if signature.subgraphIndex == number else ():
                    entry.tensorIndex = places[entry.tensorIndex]
                    subgraph.tensors[entry.tensorIndex].name = entry.name
        model.operatorCodes, model.metadata, model.buffers = (
            [model.operatorCodes[i] for i in codes],
            None,
            list(map(_Aligned, contents)),
        )
        return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


class _Aligned:
    """A buffer on the 16-byte boundary that the schema asks for and its Python classes ignore."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data:
            builder.Prep(16, len(self.data))
            vector = builder.CreateByteVector(self.data)
        schema.BufferStart(builder)
        if self.data:
            schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)
