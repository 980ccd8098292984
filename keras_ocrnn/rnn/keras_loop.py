"""What a cell holds while `keras.layers.RNN` steps it through one sequence.

Keras calls a cell once per step and passes nothing along but the state. Preparing the weights at every
step would cost n³ each time, so they are held for the sequence. They belong to the running call of the
RNN layer and end with it, also when it fails, so no later call can see them.
"""

import dataclasses
import weakref
from typing import TYPE_CHECKING

import keras
from keras import ops

# Keras does not publish these two. The first tells which layers are being called, and tests/test_step.py guards
# it. The second is how `keras.layers.RNN` asks for one dropout mask per sequence, which tests/test_layers.py guards.
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.step import StepWeights

if TYPE_CHECKING:
    from keras_ocrnn.rnn.base_cell import BaseCell


@dataclasses.dataclass
class _Held:
    """What stays the same at every step of a sequence. `None` is for what has not been made."""

    weights: StepWeights | None = None
    input_dropout_mask: Tensor | None = None
    state_dropout_mask: Tensor | None = None


# By the name scope of an RNN layer's call, and then by the id of the cell.
_held: weakref.WeakKeyDictionary[object, dict[int, _Held]] = weakref.WeakKeyDictionary()


def _has_cell(outer: object, cell: object) -> bool:
    """Whether `outer` is the cell, or a stack of cells with it."""
    if isinstance(outer, keras.layers.StackedRNNCells):
        return any(_has_cell(inner, cell) for inner in outer.cells)
    return outer is cell


def running_call(cell: object) -> keras.name_scope | None:
    """The name scope of the RNN layer that is stepping `cell` in this thread. Its `caller` is that layer."""
    for scope in reversed(get_global_attribute("name_scope_stack") or ()):
        if isinstance(scope.caller, keras.layers.RNN):
            return scope if _has_cell(getattr(scope.caller, "cell", None), cell) else None
    return None


def _held_for(cell: object) -> _Held:
    """`RNN.stateless_call` opens no name scope. The masks then go with the cell, until Keras resets them."""
    return _held.setdefault(running_call(cell) or cell, {}).setdefault(id(cell), _Held())


def begin_sequence(cell: BaseCell) -> None:
    """Prepares the weights for the running call of an RNN layer, if there is one. Call it outside the loop."""
    if cell.built and running_call(cell) and _held_for(cell).weights is None:
        _held_for(cell).weights = cell.prepare()


def weights_for_step(cell: BaseCell) -> StepWeights:
    """The weights held for this sequence, or new ones."""
    # Except on JAX, Keras takes one trial step before its loop. On JAX what a step makes cannot leave
    # the loop, so only `get_initial_state` begins a sequence.
    if keras.config.backend() != "jax":
        begin_sequence(cell)
    return _held_for(cell).weights or cell.prepare()


def dropped_out(cell: BaseCell, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One step's input and state in training, under the sequence's masks or else new ones."""
    held, rows = _held_for(cell), ops.shape(x)[0]
    if cell.dropout:
        x = x * (cell.draw_input_dropout_mask(rows) if held.input_dropout_mask is None else held.input_dropout_mask)
    if cell.recurrent_dropout:
        mask = held.state_dropout_mask
        state = state * (cell.draw_state_dropout_mask(rows) if mask is None else mask)
    return x, state


class SequenceDropout(DropoutRNNCell):
    """The part of a cell that Keras calls before its loop, to draw the dropout masks, and after it."""

    def get_dropout_mask(self, step_input: Tensor) -> Tensor | None:
        if self.dropout:
            _held_for(self).input_dropout_mask = self.draw_input_dropout_mask(ops.shape(step_input)[0])
        return _held_for(self).input_dropout_mask

    def get_recurrent_dropout_mask(self, step_input: Tensor) -> Tensor | None:
        if self.recurrent_dropout:
            _held_for(self).state_dropout_mask = self.draw_state_dropout_mask(ops.shape(step_input)[0])
        return _held_for(self).state_dropout_mask

    def reset_dropout_mask(self) -> None:
        _held_for(self).input_dropout_mask = None

    def reset_recurrent_dropout_mask(self) -> None:
        _held_for(self).state_dropout_mask = None
