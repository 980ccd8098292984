"""Frozen copies of layers. They are called as the originals are, on whole sequences."""

import functools
import inspect
import re
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_ocrnn.export.copies import copy_of
from keras_ocrnn.export.frozen.cells import FrozenCell, FrozenOrthogonalCell, by_rows, run_loop
from keras_ocrnn.export.frozen.loops import Loop
from keras_ocrnn.export.frozen.rotations import FrozenRotations, FrozenStack
from keras_ocrnn.export.frozen.target import Target, needing_a_new_fence
from keras_ocrnn.hope.layers import HOPEDense, HOPELayer
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.base_cell import BaseCell
from keras_ocrnn.rnn.base_layer import BaseRNN
from keras_ocrnn.rnn.cell import OrthogonalCell
from keras_ocrnn.rnn.rotation.cell import RotationRNNCell
from keras_ocrnn.rnn.rotation.stack import RotationStack
from keras_ocrnn.rnn.sequences import Options, Outputs, Sequences
from keras_ocrnn.rnn.traversal import all_layers

type _Methods = dict[str, Callable[..., object]]
# Their weights may have several axes, and still are no factor of a product.
_NORMALISING = (layers.Normalization, layers.LayerNormalization, layers.RMSNormalization)


def mask_of(tensor: Tensor) -> Tensor | None:
    """The mask that Keras passes along with a tensor, in an attribute that its guide to masking describes."""
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """A new tensor of the same values, which Keras's layers take to have this mask."""
    tensor = tf.identity(tensor)
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def has_products(layer: keras.Operation) -> bool:
    """Whether a layer multiplies its input by a matrix of its own."""
    if not isinstance(layer, keras.Layer) or isinstance(layer, _NORMALISING):
        return False
    inner = {id(weight) for part in all_layers(layer)[1:] for weight in part.weights}
    return any(len(weight.shape) > 1 and id(weight) not in inner for weight in layer.weights)


def on_all_steps(
    layer: layers.TimeDistributed, inputs: Tensor, training: bool | None = None, mask: Tensor | None = None
) -> Tensor:
    """`TimeDistributed` as one call of its layer, where Keras writes out a call per step."""

    def fold(x: Tensor) -> Tensor:
        return tf.reshape(x, [-1, *keras.ops.shape(x)[2:]])

    takes_mask = mask is not None and "mask" in inspect.signature(type(layer.layer).call).parameters
    y = layer.layer(fold(inputs), **({"mask": fold(mask)} if takes_mask else {}))
    return tf.reshape(y, [-1, *keras.ops.shape(inputs)[1:2], *keras.ops.shape(y)[1:]])


def _cheaper_form(layer: HOPELayer) -> Callable[[Tensor], Tensor]:
    """One product with the merged kernel, unless the two factors take fewer multiplications."""
    size, (rank, width) = np.prod(layer.projection.shape[:-1]), layer.kernel.shape
    if rank * (size + width) < size * width or type(layer).call is not HOPELayer.call:
        return layer.call
    kernel = tf.constant(layer.projection.numpy() @ layer.kernel.numpy())
    return lambda inputs: layer.activate(layer.project(inputs, kernel))


class Freezer:
    """Makes the frozen copy of each layer once. Use it outside any graph."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._twins: dict[keras.Layer, keras.Layer] = {}
        # These two are by frozen copy.
        self.cells: dict[keras.Layer, FrozenCell] = {}
        self.stacks: dict[keras.Layer, FrozenStack] = {}

    def frozen(self, layer: keras.Operation) -> keras.Operation:
        """The frozen copy, whose inner layers are frozen too. An operation of `keras.ops` stands for itself."""
        if isinstance(layer, keras.Layer) and layer not in self._twins:
            twins = all_layers(copy_of(layer))
            self._twins.update(zip(all_layers(layer), twins, strict=True))
            for twin in reversed(twins):
                # Keras takes names that a TensorFlow graph does not.
                twin.name = re.sub(r"[^A-Za-z0-9_.-]|^[_-]", ".", twin.name)
                vars(twin).update(self._methods(twin) if twin.built else {})
        return self._twins.get(layer, layer)

    def caveats(self) -> list[str]:
        """Known ways in which the frozen layers can differ from the originals."""
        if any(cell.jumps for cell in self.cells.values()):
            return [
                "A positive modReLU bias makes a jump that magnifies rounding: train with the default "
                "`bias_constraint`."
            ]
        return []

    def scan(self, layer: keras.Layer, batch: Sequences, loop: Loop | None = None) -> Outputs:
        """Runs a frozen RNN layer or bare cell one step at a time."""
        cell = getattr(layer, "cell", layer)
        # Keras's loop goes through the cell's `call`, so one that a subclass has changed must be called here too.
        through_call = not isinstance(layer, BaseRNN | BaseCell) and type(cell).call is not BaseCell.call
        frozen = None if through_call else self.cells.get(cell)
        if batch.initial_state is None and not frozen:
            batch = batch._replace(initial_state=layer.get_initial_state(keras.ops.shape(batch.x)[0]))
        return run_loop(loop or self.target.loop(cell), cell, frozen, Options.of(layer), batch)

    def _methods(self, layer: keras.Layer) -> _Methods:
        """Those to use in place of the layer's own."""
        if isinstance(layer, RotationStack):
            self.stacks[layer] = FrozenStack(layer, self.target)
            return {"run": functools.partial(self.stacks[layer].run, self.target.loop(layer))}
        if isinstance(layer, OrthogonalCell | RotationRNNCell):
            return self._cell_methods(layer)
        if isinstance(layer, layers.RNN):
            return {"inner_loop": functools.partial(self._inner_loop, layer)}
        if isinstance(layer, layers.TimeDistributed):
            return {"call": functools.partial(on_all_steps, layer)}
        if type(layer) is layers.Embedding and self.target.is_tflite:
            # Keras also takes negative ids, with operators that TFLite Micro lacks.
            return {"call": lambda inputs: self.target.fence(tf.gather(layer.embeddings, tf.cast(inputs, tf.int32)))}
        if type(layer) is layers.Normalization and self.target.is_tflite:
            return {"call": lambda inputs: needing_a_new_fence(layers.Normalization.call(layer, inputs))}
        if not has_products(layer):
            return {}
        call = self._fenced(_cheaper_form(layer) if isinstance(layer, HOPELayer) else layer.call)
        if type(layer) in (layers.Dense, HOPEDense):
            return {"call": lambda inputs, training=None: by_rows(call, inputs)}
        return {"call": call}

    def _cell_methods(self, cell: OrthogonalCell | RotationRNNCell) -> _Methods:
        frozen: FrozenCell
        methods: _Methods = {}
        if isinstance(cell, OrthogonalCell):
            frozen = FrozenOrthogonalCell(cell, self.target)
            methods["recurrent_matrix"] = functools.partial(tf.constant, frozen.matrix)
        else:
            frozen = FrozenRotations.of(cell, self.target) if cell.is_plain else FrozenCell(cell.prepare(), self.target)
        self.cells[cell], loop = frozen, self.target.loop(cell)

        def scan(batch: Sequences, options: Options, training: bool) -> Outputs:
            return frozen.scan(loop, cell, batch, options)

        def call(sequences: Tensor, *args: object, **kwargs: object) -> object:
            own: Callable[..., object] = functools.partial(type(cell).call, cell)
            return (self._fenced(own) if sequences.shape.rank == 2 else own)(sequences, *args, **kwargs)

        return methods | {"scan": scan, "prepare": lambda: frozen.weights, "call": call}

    def _inner_loop(
        self, layer: layers.RNN, sequences: Tensor, initial_state: list[Tensor], mask: Tensor, training: bool = False
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        output, states = self.scan(layer, Sequences(sequences, initial_state, mask))
        return output, output, states

    def _fenced(self, call: Callable[..., object]) -> Callable[..., object]:
        def fence(value: object) -> object:
            return with_mask(self.target.fence(value), mask_of(value)) if isinstance(value, tf.Tensor) else value

        return lambda *args, **kwargs: call(*keras.tree.map_structure(fence, args), **kwargs)
