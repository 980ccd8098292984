"""A model as a flat list of calls, with its nested models and blocks opened."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import keras

from keras_ocrnn.export.copies import copy_of
from keras_ocrnn.export.frozen.layers import mask_of, with_mask
from keras_ocrnn.export.report import ExportError
from keras_ocrnn.native.tensor import Shape, Tensor
from keras_ocrnn.rnn.rotation import network
from keras_ocrnn.rnn.rotation.normalization import zero_where_masked
from keras_ocrnn.rnn.rotation.stack import RotationStack


@dataclasses.dataclass(frozen=True, eq=False)
class Wire:
    """Stands for one tensor between calls."""

    shape: Shape
    dtype: str

    @classmethod
    def like(cls, tensor: keras.KerasTensor) -> Self:
        dtype = keras.backend.standardize_dtype(tensor.dtype)
        # The graph of a mixed-precision model remembers 16 bits, and its copy computes in 32.
        return cls(tuple(tensor.shape), "float32" if dtype in ("float16", "bfloat16") else dtype)


@dataclasses.dataclass(frozen=True)
class Signal:
    """What a wire carries: a tensor, and the mask that Keras passes along with it."""

    values: Tensor
    mask: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> Signal:
        return Signal(function(self.values), None if self.mask is None else function(self.mask))

    def steps(self, start: int, stop: int) -> Signal:
        return self.map(lambda tensor: tensor[:, start:stop])


class Arguments(NamedTuple):
    """Those of one call, with a `Wire` in the place of each tensor."""

    positional: tuple[object, ...]
    named: dict[str, object]

    def wires(self) -> list[Wire]:
        """In a fixed order, in which a `mask` comes last."""
        others = {name: value for name, value in self.named.items() if name != "mask"}
        leaves = keras.tree.flatten([self.positional, others, self.named.get("mask")])
        return [leaf for leaf in leaves if isinstance(leaf, Wire)]

    def filled(self, tensors: Sequence[object]) -> Arguments:
        by_wire = dict(zip(self.wires(), tensors, strict=True))
        return keras.tree.map_structure(lambda leaf: by_wire[leaf] if isinstance(leaf, Wire) else leaf, self)


class Call(NamedTuple):
    layer: keras.Operation
    arguments: Arguments
    outputs: list[Wire]

    @property
    def inputs(self) -> list[Wire]:
        return self.arguments.wires()

    def invoke(self, layer: Callable[..., object], inputs: Sequence[Signal]) -> list[Signal]:
        """Calls this call's layer, or something in its place, as the model does outside training."""
        positional, named = self.arguments.filled([with_mask(signal.values, signal.mask) for signal in inputs])
        if isinstance(layer, keras.Layer) and named.get("training") is None:
            named = named | {"training": False}
        return [Signal(tensor, mask_of(tensor)) for tensor in keras.tree.flatten(layer(*positional, **named))]

    def refusal(self, reason: str) -> ExportError:
        return ExportError(
            f"Layer '{self.layer.name}' ({type(self.layer).__name__}) cannot stream: {reason}. "
            "`to_tflite` and `to_saved_model` export it whole, with `streaming=False`."
        )


class StackMean(keras.Layer):
    """The mean over time with which a `RotationStack` ends."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        self.supports_masking = self.built = True

    def call(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return network.mean_over_time(zero_where_masked(x, mask), mask)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None


class Graph:
    """Collects calls in an order in which they can run.

    Args:
        is_block: Tells which layers of the user's own are to be opened, if their `call` takes symbolic tensors.
    """

    def __init__(self, is_block: Callable[[keras.Layer], bool]) -> None:
        self.calls: list[Call] = []
        self._is_block = is_block

    def add(self, layer: keras.Operation, arguments: Arguments, outputs: list[Wire]) -> list[Wire]:
        """Adds a call, or the calls inside it. Returns the wires of its results, which are like `outputs`."""
        if isinstance(layer, RotationStack) and not layer.return_sequences and type(layer).call is RotationStack.call:
            return self._add_pooled_stack(layer, arguments, outputs)
        if inside := self._inside(layer, arguments):
            return self._inline(inside, arguments.wires())
        self.calls.append(Call(layer, arguments, outputs))
        return outputs

    def _add_pooled_stack(self, stack: RotationStack, arguments: Arguments, outputs: list[Wire]) -> list[Wire]:
        steps = Wire((*arguments.wires()[0].shape[:2], stack.units), outputs[0].dtype)
        self.add(copy_of(stack, return_sequences=True), arguments, [steps])
        return self.add(StackMean(stack.name), Arguments((steps,), {}), outputs)

    def _inside(self, layer: keras.Operation, arguments: Arguments) -> keras.Function | None:
        """The graph that a layer stands for, if it is to be opened."""
        wires = arguments.wires()
        if isinstance(layer, keras.Sequential) and type(layer).call is keras.Sequential.call:
            layer = layer._functional or layer
        # Only a model that was made from inputs and outputs has this `call`, unless a subclass has its own.
        if isinstance(layer, keras.Function) and type(layer).call.__module__.startswith("keras."):
            fits = [len(wire.shape) for wire in wires] == [len(tensor.shape) for tensor in layer.inputs]
            return layer if fits else None
        if not (isinstance(layer, keras.Layer) and self._is_block(layer)):
            return None
        inputs = [keras.KerasTensor(wire.shape, wire.dtype) for wire in wires]
        positional, named = arguments.filled(inputs)
        call = getattr(layer.call, "python_function", layer.call)  # From under a `tf.function`.
        parameters = inspect.signature(call).parameters
        named = {name: value for name, value in ({"training": False} | named).items() if name in parameters}
        try:
            return keras.Function(inputs, keras.tree.flatten(call(*positional, **named)))
        except Exception:  # The user's code may raise anything where it expects real tensors.
            return None

    def _inline(self, function: keras.Function, inputs: list[Wire]) -> list[Wire]:
        # Keras does not publish a function's graph. tests/export/test_plan.py guards its use here.
        wires = dict(zip(map(id, function.inputs), inputs, strict=True))
        for _, nodes in sorted(function._nodes_by_depth.items(), key=lambda item: -item[0]):
            for node in (node for node in nodes if not node.is_input):
                arguments = Arguments(*node.arguments.fill_in(wires))
                results = self.add(node.operation, arguments, [Wire.like(tensor) for tensor in node.outputs])
                wires.update(zip(map(id, node.outputs), results, strict=True))
        return [wires[id(tensor)] for tensor in function.outputs]
