"""A model as one time step with explicit state."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.freeze import FrozenLayers, frozen, replaced, trace
from keras_ocrnn.export.interface import Interface
from keras_ocrnn.export.loops import Loop, Step
from keras_ocrnn.export.report import Arrays, ExportError, relative_error
from keras_ocrnn.hope.layers import HOPEDense
from keras_ocrnn.rnn.rotation.stack import RotationStack
from keras_ocrnn.rnn.traversal import all_layers

_PROBE_LENGTH = 11


def _refusal(layer: keras.Layer, reason: str) -> ExportError:
    return ExportError(
        f"Layer '{layer.name}' ({type(layer).__name__}) cannot stream: {reason}. Export with `streaming=False`."
    )


def _without_time(call: Callable[..., Any], x: Any, training: Any = None) -> Any:
    """Calls `Dense` in 2D. In 3D it works out shapes as it runs, with operators that TFLite Micro lacks."""
    return tf.expand_dims(call(tf.squeeze(x, 1)), 1) if x.shape[1:-1] == [1] else call(x)


class Stream:
    """Runs a model on sequences of length 1, with the state of its layers passed in and out.

    Recurrent layers and causal convolutions get state. Every other layer must treat each step by
    itself, which the constructor tests by running the model both ways.
    """

    def __init__(self, interface: Interface, cells: FrozenLayers, inner_loop: Loop) -> None:
        self.interface, self._cells, self._inner_loop = interface, cells, inner_loop
        layers = all_layers(interface.model)
        # These see another axis than time as their sequence.
        self._inside_a_step = {
            id(inner)
            for layer in layers
            if isinstance(layer, keras.layers.TimeDistributed)
            for inner in all_layers(layer.layer)
        }
        self._layers = [layer for layer in layers if id(layer) not in self._inside_a_step]
        for layer in self._layers:
            if isinstance(layer, keras.layers.Bidirectional) or getattr(layer, "go_backwards", False):
                raise _refusal(layer, "it reads the sequence backwards")
            if isinstance(layer, RotationStack) and not layer.return_sequences:
                raise _refusal(layer, "it returns a mean over time, unless it has `return_sequences=True`")
        widest = max(interface.specs.values(), key=lambda spec: spec.shape.rank)
        self.timed = [
            name for name, spec in interface.specs.items() if spec.shape.rank > 1 and spec.shape[1] == widest.shape[1]
        ]
        self._before: list[Any] = []
        self._after: list[Any] = []
        self.sequence_outputs = self._probe()
        if not self._after:
            raise ExportError(
                "This model has no recurrent layer, so no state to stream. Export with `streaming=False`."
            )
        batch = widest.shape[0]
        self.states = {f"state_{i}": tf.TensorSpec((batch, *s.shape[1:]), s.dtype) for i, s in enumerate(self._after)}
        self.specs = {
            name: tf.TensorSpec((batch, *s.shape[2:]), s.dtype) if name in self.timed else s
            for name, s in interface.specs.items()
        } | self.states

    def _state(self, zeros: Any) -> Any:
        """The state that the next layer to ask was left in."""
        return self._before.pop(0) if self._before else tf.zeros_like(zeros)

    def _loop(self, step: Step, sequences: list[Any], state: list[Any], collect: bool) -> tuple[Any, list[Any]]:
        output, state = step([tf.squeeze(x, 1) for x in sequences], [self._state(s) for s in state])
        self._after += state
        return tf.expand_dims(output, 1), state

    def _convolve(self, layer: Any, original: Callable[[Any], Any], x: Any) -> Any:
        reach = (layer.kernel_size[0] - 1) * layer.dilation_rate[0]
        window = tf.concat([self._state(tf.tile(x, (1, reach, 1))), x], 1)
        self._after.append(window[:, 1:])
        with replaced(layer, padding="valid"):
            return original(window)

    @contextlib.contextmanager
    def _any_length(self, stepping: bool) -> Iterator[None]:
        def loop_for(cell: keras.Layer) -> Loop:
            return self._loop if stepping and id(cell) not in self._inside_a_step else self._inner_loop

        with frozen(self.interface.model, self._cells, loop_for), contextlib.ExitStack() as stack:
            for layer in self._layers:
                if isinstance(layer, keras.Model):
                    # Not public, but a model has no other way to drop its declared length.
                    # tests/export/test_streaming.py guards it.
                    stack.enter_context(replaced(layer, _assert_input_compatibility=lambda _: None))
                causal = (
                    isinstance(layer, keras.layers.Conv1D) and layer.padding == "causal" and layer.kernel_size[0] > 1
                )
                if stepping and type(layer) in (keras.layers.Dense, HOPEDense):
                    stack.enter_context(replaced(layer, call=functools.partial(_without_time, layer.call)))
                if stepping and causal:
                    stack.enter_context(replaced(layer, call=functools.partial(self._convolve, layer, layer.call)))
            yield

    @contextlib.contextmanager
    def _recording(self, log: list[tuple[Any, list[np.ndarray] | None]]) -> Iterator[None]:
        """Logs each layer as it returns, with its outputs. One that raises is logged without, and ends the block."""

        def call(layer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            outputs = None
            try:
                outputs = original(*args, **kwargs)
                return outputs
            finally:
                log.append((layer, None if outputs is None else [np.asarray(t) for t in keras.tree.flatten(outputs)]))

        within_loops = {
            id(inner)
            for layer in self._layers
            if isinstance(layer, keras.layers.RNN)
            for inner in all_layers(layer.cell)
        }
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                if id(layer) not in within_loops:
                    stack.enter_context(replaced(layer, call=functools.partial(call, layer, layer.call)))
            with contextlib.suppress(ValueError, tf.errors.OpError):
                yield

    def _probe(self) -> set[str]:
        """Names the first layer whose steps differ from its whole run. Returns the outputs that have a time axis."""
        sample = self.interface.samples[0]
        # The sample's own steps in a new order, since its beginning may be all padding.
        times = np.random.default_rng(0).integers(sample[self.timed[0]].shape[1], size=_PROBE_LENGTH)
        whole: list[tuple[Any, Any]] = []
        with self._any_length(False), self._recording(whole):
            self.interface(sample | {name: sample[name][:, times] for name in self.timed})
        steps: list[list[tuple[Any, Any]]] = [[] for _ in times]
        with self._any_length(True):
            for t, log in zip(times, steps, strict=True):
                self._before, self._after = self._after, []
                with self._recording(log):
                    self.interface(sample | {name: sample[name][:, t : t + 1] for name in self.timed})

        for (layer, expected), *found in zip(whole, *steps, strict=False):
            if expected is None or any(outputs is None for _, outputs in found):
                raise _refusal(layer, "it needs more than one time step at once")
            for i, array in enumerate(expected):
                parts = [outputs[i] for _, outputs in found]
                timed = array.shape[1:2] == (_PROBE_LENGTH,) and parts[0].shape[1:2] == (1,)
                joined = np.concatenate(parts, 1) if timed else parts[-1]
                # Rounding stays far below this, and the finished export is checked more finely.
                if relative_error(joined, array) > 1e-3:
                    raise _refusal(
                        layer,
                        "its output, or the operation before it, depends on other time steps or a given initial state",
                    )
        shapes = [(a.shape, b.shape) for a, b in zip(whole[-1][1], steps[-1][-1][1], strict=True)]
        return {name for name, (a, b) in zip(self.interface.expected[0], shapes, strict=True) if a != b}

    def _step(self, inputs: dict[str, Any]) -> dict[str, Any]:
        self._before, self._after = [inputs[name] for name in self.states], []
        with self._any_length(True):
            outputs = self.interface(inputs | {name: tf.expand_dims(inputs[name], 1) for name in self.timed})
        outputs |= {name: tf.squeeze(outputs[name], 1) for name in self.sequence_outputs}
        return outputs | {f"next_{name}": state for name, state in zip(self.states, self._after, strict=True)}

    def trace(self) -> Any:
        """The step as a concrete function."""
        if clash := set(self.states) & set(self.interface.specs):
            raise ExportError(f"The names {sorted(clash)} are needed for the state. Rename these inputs.")
        return trace(self._step, self.specs)

    def zeros(self) -> Arrays:
        """The smallest input to one step."""
        return {
            name: np.zeros([size or 1 for size in s.shape], s.dtype.as_numpy_dtype) for name, s in self.specs.items()
        }

    def play(self, step: Callable[..., dict[str, Any]], batch: Arrays) -> Arrays:
        """What the whole-sequence model returns, from a function with the streaming signature."""
        size, length = batch[self.timed[0]].shape[:2]
        state = {name: np.zeros((size, *s.shape[1:]), s.dtype.as_numpy_dtype) for name, s in self.states.items()}
        history: dict[str, list[np.ndarray]] = {name: [] for name in self.sequence_outputs}
        for t in range(length):
            outputs = step(**batch | {name: batch[name][:, t] for name in self.timed}, **state)
            state = {name: outputs[f"next_{name}"] for name in state}
            for name, seen in history.items():
                seen.append(outputs[name])
        return {
            name: np.stack(history[name], 1) if name in history else np.asarray(outputs[name])
            for name in self.interface.expected[0]
        }
