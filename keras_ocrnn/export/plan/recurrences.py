"""The rules for recurrent layers, ours and Keras's."""

import keras
import numpy as np
from keras import layers

from keras_ocrnn.export.frozen.layers import Freezer
from keras_ocrnn.export.plan.graph import Signal
from keras_ocrnn.export.plan.rules import Request, built_in
from keras_ocrnn.export.plan.steps import Recurrence, Site, Step
from keras_ocrnn.export.plan.tick import Tick
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.base_cell import BaseCell
from keras_ocrnn.rnn.base_layer import BaseRNN
from keras_ocrnn.rnn.rotation import network
from keras_ocrnn.rnn.rotation.stack import RotationStack
from keras_ocrnn.rnn.sequences import Sequences, as_step_mask
from keras_ocrnn.rnn.traversal import find_cells, find_stacks


def memory_of(layer: keras.Layer) -> float | None:
    """The longest time constant of our cells and stacks in a layer or model, or `None` if it has none."""
    time_constants = [cell.time_constants() for cell in find_cells(layer)]
    time_constants += [stack.time_constants() for stack in find_stacks(layer)]
    return max((float(np.max(values)) for values in time_constants), default=None)


class _Cells(Recurrence):
    """An RNN layer or a bare cell."""

    def __init__(self, freezer: Freezer, memory: float | None) -> None:
        self._freezer, self._memory = freezer, memory

    def _are_sequences(self, site: Site) -> list[bool]:
        return [site.frozen.return_sequences, *[False] * (len(site.call.outputs) - 1)]

    def scan(self, site: Site, tick: Tick, signal: Signal) -> list[Tensor]:
        batch = Sequences(keras.ops.cast(signal.values, site.frozen.variable_dtype), mask=signal.mask)
        outputs = self._freezer.scan(site.frozen, batch, tick.loop(self._memory))
        return keras.tree.flatten(outputs)[: len(site.call.outputs)]


@built_in(
    layers.RNN, layers.SimpleRNN, layers.GRU, layers.LSTM, layers.ConvLSTM1D, layers.ConvLSTM2D, BaseRNN, BaseCell
)
def _recurrent_layer(request: Request) -> Step:
    layer = request.call.layer
    if layer.go_backwards:
        raise request.call.refusal("it reads the sequence backwards")
    if isinstance(layer, layers.RNN) and any(map(np.any, keras.tree.flatten(layer.get_initial_state(1)))):
        raise request.call.refusal("its initial state is not zero")
    return _Cells(request.freezer, memory_of(layer))


@built_in(layers.Bidirectional)
def _bidirectional(request: Request) -> Step:
    raise request.call.refusal("it reads the sequence backwards")


class _Stack(Recurrence):
    def __init__(self, freezer: Freezer, memory: float | None) -> None:
        self._freezer, self._memory = freezer, memory

    def scan(self, site: Site, tick: Tick, signal: Signal) -> list[Tensor]:
        batch = network.Batch(keras.ops.cast(signal.values, site.frozen.kernel.dtype), as_step_mask(signal.mask))
        return [self._freezer.stacks[site.frozen].step_by_step(tick.loop(self._memory), batch)]


@built_in(RotationStack)
def _stack(request: Request) -> Step:
    """The graph has split off the mean over time."""
    return _Stack(request.freezer, memory_of(request.call.layer))
