"""What the two forms of an export share: whole sequences, and a stream."""

import abc
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_ocrnn.export.report import Arrays, ExportError, Specs, State, Tensors
from keras_ocrnn.export.source import Source
from keras_ocrnn.native.tensor import Shape

# One call of an exported function, by any runtime.
type Runtime = Callable[[Arrays], Arrays]


class Form(abc.ABC):
    """A function of named tensors that stands for the model, with the way to feed it and what it must return.

    Attributes:
        source: The model.
        inputs: Its inputs as the function takes them.
        states: By name. The function takes each after the inputs, and returns it as `next_<name>`.
        steps_per_call: How far one call moves the states on.
        filled_after: The number of steps after which every record of recent steps is full.
        caveats: Known ways in which the function can differ from Keras.
    """

    source: Source
    inputs: Specs
    states: dict[str, State]
    steps_per_call: int
    filled_after = 0
    caveats: list[str]

    @property
    def specs(self) -> Specs:
        if clash := set(self.states) & set(self.inputs):
            raise ExportError(f"The names {sorted(clash)} are needed for the state. Rename these inputs.")
        rows = next(iter(self.inputs.values())).shape[0]
        return self.inputs | {name: tf.TensorSpec((rows, *s.shape), s.dtype) for name, s in self.states.items()}

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*self.source.sample_outputs, *(f"next_{name}" for name in self.states))

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(spec.shape) for name, spec in self.specs.items()}

    def facts(self) -> dict[str, int | None]:
        """Its part of the report."""
        data = self.source.data
        return {"sequences": None if data.is_random else data.count}

    def trace(self) -> tf.types.experimental.ConcreteFunction:
        def function(**inputs: tf.Tensor) -> Tensors:
            with self.source.constants():
                return self.compute(inputs)

        named = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in self.specs.items()}
        return tf.function(function, autograph=False).get_concrete_function(**named)

    def zero_states(self, rows: int) -> Arrays:
        return {name: np.zeros((rows, *s.shape), s.dtype.as_numpy_dtype) for name, s in self.states.items()}

    @abc.abstractmethod
    def compute(self, inputs: Tensors) -> Tensors:
        """The function itself, while it is traced."""

    @abc.abstractmethod
    def example(self) -> Arrays:
        """The input of the smallest call."""

    def fitted(self, batch: Arrays) -> Arrays:
        """The sequences as `play` and `expected` take them."""
        return batch

    @abc.abstractmethod
    def play(self, runtime: Runtime, batch: Arrays) -> Arrays:
        """The outputs of the exported function for these sequences, from zero states."""

    @abc.abstractmethod
    def expected(self, batch: Arrays) -> Arrays:
        """What Keras says they are."""
