"""The state that a `stateful` layer or bare cell carries from one batch to the next."""

import dataclasses

import keras
from keras import ops

from keras_ocrnn.native.tensor import Shape


@dataclasses.dataclass
class _Untracked:
    """Keras would make a weight of a variable that a layer holds directly, and save it."""

    states: list[keras.Variable] | None = None


class CarriesState(keras.layers.Layer):
    """Gives a layer `states` and `reset_state`, as `keras.layers.RNN` has them, but never in 16 bits."""

    @property
    def _store(self) -> _Untracked:
        return self.__dict__.setdefault("_untracked", _Untracked())

    @property
    def states(self) -> list[keras.Variable] | None:
        """The carried state in a list, or `None` unless the layer is stateful and built."""
        return self._store.states

    @states.setter
    def states(self, states: list[keras.Variable] | None) -> None:
        self._store.states = states

    @property
    def variables(self) -> list[keras.Variable]:
        """Includes the state, which is no weight, so that JAX carries it between batches."""
        return [*super().variables, *(self.states or ())]

    def _build_state(self, input_shape: Shape, units: int, dtype: str) -> None:
        if input_shape[0] is None:
            raise ValueError(f"`stateful=True` needs a fixed batch size. Received: input_shape={input_shape}")
        shape = (input_shape[0], units)
        self._store.states = [keras.Variable("zeros", shape, dtype, trainable=False, autocast=False, name="rnn_state")]

    def reset_state(self) -> None:
        """Sets the carried state to zero."""
        for state in self.states or ():
            state.assign(ops.zeros(state.shape, state.dtype))

    reset_states = reset_state
