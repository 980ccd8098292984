"""A model as a function of whole sequences. Stateful layers take and return their state."""

import contextlib
import functools

import keras
import numpy as np

from keras_ocrnn.export.copies import Carried, carrying
from keras_ocrnn.export.data import rows_of
from keras_ocrnn.export.form import Form, Runtime
from keras_ocrnn.export.frozen.layers import Freezer
from keras_ocrnn.export.plan.recurrences import memory_of
from keras_ocrnn.export.report import Arrays, State, Tensors
from keras_ocrnn.export.source import Source
from keras_ocrnn.rnn.traversal import all_layers


class Whole(Form):
    def __init__(self, source: Source, freezer: Freezer) -> None:
        self.source, self.inputs, self.steps_per_call = source, source.specs, source.data.length
        self._frozen, layers = freezer.frozen(source.model), all_layers(source.model)
        self.caveats = freezer.caveats()
        states = [
            State(tuple(spec.shape[1:]), spec.dtype, memory_of(layers[stateful.place]))
            for stateful in source.stateful
            for spec in keras.tree.flatten(stateful.states)
        ]
        self.states = {f"state_{i}": state for i, state in enumerate(states)}

    def _call(self, twin: keras.Model, inputs: Tensors) -> Tensors:
        carried, layers = {name: Carried(inputs[name]) for name in self.states}, all_layers(twin)
        by_layer = keras.tree.pack_sequence_as([layer.states for layer in self.source.stateful], list(carried.values()))
        with contextlib.ExitStack() as stack:
            for stateful, states in zip(self.source.stateful, by_layer, strict=True):
                stack.enter_context(carrying(layers[stateful.place], states))
            outputs = self.source.call(twin, inputs)
        return outputs | {f"next_{name}": state.tensor for name, state in carried.items()}

    def compute(self, inputs: Tensors) -> Tensors:
        return self._call(self._frozen, inputs)

    def example(self) -> Arrays:
        one = self.source.data.first(1)
        return one | self.zero_states(rows_of(one))

    def play(self, runtime: Runtime, batch: Arrays) -> Arrays:
        """With a state, a stream goes in as pieces of the data's length, whose outputs follow each other as rows."""
        if not self.states:
            return runtime(batch)
        timed, state, results = self.source.data.timed, self.zero_states(rows_of(batch)), []
        for start in range(0, batch[timed[0]].shape[1], self.steps_per_call):
            piece = {name: np.ascontiguousarray(batch[name][:, start : start + self.steps_per_call]) for name in timed}
            results.append(runtime(batch | piece | state))
            state = {name: results[-1][f"next_{name}"] for name in state}
        return {name: np.concatenate([result[name] for result in results]) for name in self.source.sample_outputs}

    def expected(self, batch: Arrays) -> Arrays:
        return keras.tree.map_structure(np.asarray, self.play(functools.partial(self._call, self.source.model), batch))
