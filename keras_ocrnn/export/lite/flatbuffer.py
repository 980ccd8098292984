"""Reading and editing a TFLite file through LiteRT's schema classes."""

from collections.abc import Iterable, Iterator, Sequence

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from numpy.typing import ArrayLike, DTypeLike

type Operator = schema.OperatorT

# LiteRT's `opcode_to_name` takes the class's `__firstlineno__` for the operator with that number.
_NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}


class Graph:
    """One subgraph of a `File`."""

    def __init__(self, file: File, subgraph: schema.SubGraphT) -> None:
        self.file, self.subgraph = file, subgraph
        subgraph.operators = subgraph.operators or []

    def __getitem__(self, index: int) -> schema.TensorT:
        return self.subgraph.tensors[index]

    def is_float(self, index: int) -> bool:
        return index >= 0 and self[index].type == schema.TensorType.FLOAT32

    def is_flag(self, index: int) -> bool:
        return index >= 0 and self[index].type == schema.TensorType.BOOL

    def is_constant(self, index: int) -> bool:
        data = self.file.model.buffers[self[index].buffer].data
        return data is not None and len(data) > 0

    def content(self, index: int) -> np.ndarray:
        """That of a constant."""
        data, dtype = self.file.model.buffers[self[index].buffer].data, flatbuffer_utils.type_to_name(self[index].type)
        return np.frombuffer(b"" if data is None else data, dtype.lower()).reshape(self[index].shape or ())

    def value(self, index: int) -> np.ndarray | None:
        """The content of a tensor, if it is a constant."""
        return self.content(index) if self.is_constant(index) else None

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

    def add_shaped(self, dtype: DTypeLike, shape: Sequence[int], scale: float | None = None) -> int:
        """A new tensor whose first axis grows with the batch. `shape` is that for the smallest."""
        index = self.add_tensor(dtype, scale=scale)
        self[index].shape, self[index].shapeSignature = list(shape), [-1, *shape[1:]][: len(shape)]
        return index

    def add_op(self, name: str, inputs: list[int], outputs: list[int], options: object = None, version: int = 1) -> int:
        """Appends an operator, and returns its first output if it has one."""
        op = schema.OperatorT(outputs=outputs)
        self.replace(op, name, inputs, options, version)
        self.subgraph.operators.append(op)
        return outputs[0] if outputs else -1

    def replace(self, op: Operator, name: str, inputs: list[int], options: object = None, version: int = 1) -> None:
        """Makes `op` another operator that writes the same output."""
        op.opcodeIndex, op.inputs, op.builtinOptions = self.file.opcode(name, version), inputs, options
        kind = "NONE" if options is None else type(options).__name__.removesuffix("T")
        op.builtinOptionsType = getattr(schema.BuiltinOptions, kind)

    def reshaped(self, index: int, shape: Sequence[int]) -> int:
        """Of a float tensor, with a shape as `add_shaped` takes it."""
        inputs = [index, self.add_tensor(np.int32, value=[-1, *shape[1:]])]
        return self.add_op("RESHAPE", inputs, [self.add_shaped(np.float32, shape)])

    def copied(self, index: int) -> int:
        """By padding with nothing, which every runtime and XNNPACK can do in every type."""
        source, copy = self[index], self.add_tensor(np.float32, like=index)
        self[copy].type, self[copy].quantization = source.type, source.quantization
        nothing = self.add_tensor(np.int32, value=np.zeros((len(source.shape), 2)))
        return self.add_op("PAD", [index, nothing], [copy], version=3 if source.type == schema.TensorType.INT16 else 1)

    def rewriting(self) -> Iterator[Operator]:
        """Yields each operator, and puts it back behind those that were added meanwhile."""
        operators, self.subgraph.operators = self.subgraph.operators, []
        for op in operators:
            yield op
            self.subgraph.operators.append(op)

    def rename_port(self, side: str, place: int, index: int) -> None:
        """Puts tensor `index` at that place among the `inputs` or `outputs`, also in the signature."""
        ports = getattr(self.subgraph, side)
        for entry in getattr(self.file.model.signatureDefs[0], side) if self is self.file.graphs[0] else ():
            if entry.tensorIndex == ports[place]:
                entry.tensorIndex = index
        ports[place] = index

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
        return _NAMES[flatbuffer_utils.get_builtin_code_from_operator_code(self.model.operatorCodes[op.opcodeIndex])]

    def op_names(self) -> tuple[str, ...]:
        return tuple(sorted({self.name(op) for graph in self.graphs for op in graph.subgraph.operators}))

    def ports(self, side: str) -> dict[str, int]:
        """The main graph's tensor for each name among the signature's `inputs` or `outputs`."""
        return {entry.name.decode(): entry.tensorIndex for entry in getattr(self.model.signatureDefs[0], side)}

    def states(self) -> dict[int, int]:
        """For the tensor of each state, that of its next value."""
        outputs = self.ports("outputs")
        return {
            index: outputs[f"next_{name}"] for name, index in self.ports("inputs").items() if f"next_{name}" in outputs
        }

    def scales(self) -> dict[str, float]:
        """What 1 stands for in each input and output that is quantised."""
        found = {
            name: self.graphs[0][i].quantization
            for side in ("inputs", "outputs")
            for name, i in self.ports(side).items()
        }
        return {name: float(q.scale[0]) for name, q in found.items() if q is not None and q.scale is not None}

    def float_op_names(self) -> tuple[str, ...]:
        """Of the operators that compute on floats, and do not only convert them."""
        names = {
            self.name(op)
            for graph in self.graphs
            for op in graph.subgraph.operators
            if any(map(graph.is_float, (*op.inputs, *op.outputs)))
        }
        return tuple(sorted(names - {"QUANTIZE", "DEQUANTIZE"}))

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
