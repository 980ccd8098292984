"""Runs keras-ocrnn's streaming TFLite files. Copy it to the device: it needs NumPy, and LiteRT or tflite-runtime."""

from __future__ import annotations  # Devices may still have Python 3.9.

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

try:
    from ai_edge_litert.interpreter import Interpreter
except ModuleNotFoundError:  # LiteRT has no wheels for 32-bit systems.
    from tflite_runtime.interpreter import Interpreter

if TYPE_CHECKING:
    _Arrays = dict[str, np.ndarray]
    _Input = ArrayLike | dict[str, ArrayLike]

_MARK = "keras-ocrnn layout: "


class Port(NamedTuple):
    """An input or a state, without the batch."""

    shape: tuple[int, ...]
    dtype: DTypeLike


class Output(NamedTuple):
    rows: int = 1  # Time steps per call. With more than one, the output has a time axis.
    empty: int = 0  # How many come before the first that means something.


class Layout(NamedTuple):
    """How a file takes a stream. Times are in steps of the input.

    Attributes:
        timed: The inputs that have time steps. The others are given whole at every call.
        outputs: By name.
        steps_per_call: With more than one, the timed inputs have a time axis.
        lead: The number of steps at the start of the first call that the file ignores.
        delay: By how much the outputs trail those of Keras.
        reset_after: For a state that keeps growing, how long it may run.
    """

    timed: list[str]
    outputs: dict[str, Output]
    steps_per_call: int = 1
    lead: int = 0
    delay: int = 0
    reset_after: int | None = None

    def warm_up_calls(self) -> int:
        """How many go before the first in which every output has a step that means something."""
        return max(output.empty // output.rows for output in self.outputs.values())

    def description(self) -> str:
        """The form in which a file holds it."""
        return _MARK + json.dumps(self._asdict())


WHOLE_SEQUENCES = _MARK + "null"  # The description of a file that does not stream.


def read_layout(content: bytes, inputs: list[str], outputs: list[str]) -> Layout | None:
    """That of a file with these names, or `None` if it does not stream."""
    states = {name for name in inputs if f"next_{name}" in outputs}
    if found := re.search(re.escape(_MARK.encode()) + rb"([^\0]*)", content):
        fields = json.loads(found[1])
        return fields and Layout(**fields | {"outputs": {k: Output(*v) for k, v in fields["outputs"].items()}})
    # A file of release 0.1.0 has no description, and takes one step per call.
    plain = {name: Output() for name in outputs if name.removeprefix("next_") not in states}
    return Layout([name for name in inputs if name not in states], plain) if states else None


def scales_of(details: dict[str, dict[str, np.ndarray]]) -> dict[str, float]:
    """What 1 stands for in each of an interpreter's tensors that has integers for real numbers."""
    return {name: float(detail["quantization"][0]) for name, detail in details.items() if detail["quantization"][0]}


def to_levels(values: np.ndarray, scale: float | None) -> np.ndarray:
    """The 16-bit integers for real numbers, if there is a scale."""
    return np.clip(np.round(values / scale), -(2**15), 2**15 - 1).astype(np.int16) if scale else values


class Feeder:
    """Cuts a stream into the calls of a streaming function, and hands each call the state of the one before.

    Attributes:
        layout: How the function takes a stream.
        state: By name. It is empty before the first step.
    """

    def __init__(self, call: Callable[[_Arrays], _Arrays], layout: Layout, states: dict[str, Port]) -> None:
        self._call, self.layout, self._states = call, layout, states
        self.reset()

    def reset(self) -> None:
        """Starts a new sequence, which may have another batch size."""
        self.state: _Arrays = {}
        self._waiting: _Arrays = {}
        self._calls = 0

    def feed(self, arrays: _Arrays, timed: list[str]) -> dict[str, list[np.ndarray]]:
        """Takes inputs of which the `timed` ones have a time axis. Returns each output's new steps."""
        size = self.layout.steps_per_call
        if size > 1:
            arrays = arrays | self._behind_waiting_steps(arrays)
        new: dict[str, list[np.ndarray]] = {name: [] for name in self.layout.outputs}
        for start in range(0, arrays[timed[0]].shape[1] - size + 1, size):
            steps = slice(start, start + size) if size > 1 else start
            for name, found in self._advance(arrays | {name: arrays[name][:, steps] for name in timed}).items():
                new[name] += found
        return new

    def _advance(self, inputs: _Arrays) -> dict[str, list[np.ndarray]]:
        """One call. Returns those steps of each output that mean something."""
        if not self.state:
            rows = len(inputs[self.layout.timed[0]])
            self.state = {name: np.zeros((rows, *port.shape), port.dtype) for name, port in self._states.items()}
        results, new = self._call(inputs | self.state), {}
        self.state = {name: results[f"next_{name}"] for name in self._states}
        for name, (rows, empty) in self.layout.outputs.items():
            new[name] = list(np.swapaxes(results[name], 0, 1)) if rows > 1 else [results[name]]
            if empty > self._calls * rows:
                del new[name][: empty - self._calls * rows]
        self._calls += 1
        return new

    def _behind_waiting_steps(self, arrays: _Arrays) -> _Arrays:
        """The timed inputs, behind what earlier ones left over. What they leave over in turn is kept."""
        joined = {}
        for name in self.layout.timed:
            new = arrays[name]
            if name not in self._waiting:
                self._waiting[name] = np.zeros((len(new), self.layout.lead, *new.shape[2:]), new.dtype)
            joined[name] = np.concatenate([self._waiting[name], new], 1)
            length = joined[name].shape[1]
            self._waiting[name] = joined[name][:, length - length % self.layout.steps_per_call :].copy()
        return joined


class StreamingRunner(Feeder):
    """Feeds a streaming file any number of time steps at once, and keeps its state between calls.

    Steps that do not fill a call of the file wait for the next ones. Outputs from before the model has seen
    enough are left out, so the first that you get is the first that Keras gives. A model with several inputs
    takes a dict by name, and one with several outputs returns one. For a file with `integer_io`, it converts
    from and to real numbers.

    Args:
        model: The path of a file from `to_tflite(..., streaming=True)`, or its bytes.
        num_threads: The threads LiteRT may use.

    Example:

    ```python
    runner = StreamingRunner("model.tflite")
    for reading in sensor:  # (features,), or (batch, features)
        output = runner.step(reading)
    runner.reset()
    ```
    """

    def __init__(self, model: str | os.PathLike[str] | bytes, num_threads: int = 1) -> None:
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
        self._interpreter = Interpreter(model_content=content, num_threads=num_threads)
        signature = self._interpreter.get_signature_runner()
        inputs, outputs = signature.get_input_details(), signature.get_output_details()
        del signature  # The interpreter refuses to run while this holds a reference to it.
        layout = read_layout(content, list(inputs), list(outputs))
        if layout is None:
            raise ValueError("This file takes whole sequences. Export it with `streaming=True`.")
        self._input_indices = {name: detail["index"] for name, detail in inputs.items()}
        self._output_indices = {name: detail["index"] for name, detail in outputs.items()}
        self._output_ports = {name: _port(outputs[name], output.rows > 1) for name, output in layout.outputs.items()}
        self._rows = 0
        has_time_axis = set(layout.timed) if layout.steps_per_call > 1 else set()
        self._inputs = {name: _port(detail, name in has_time_axis) for name, detail in inputs.items()}
        states = {name: self._inputs.pop(name) for name in inputs if f"next_{name}" in outputs}
        self._input_scales = scales_of({name: inputs[name] for name in self._inputs})
        self._output_scales = scales_of({name: outputs[name] for name in layout.outputs})
        for ports, scales in (self._inputs, self._input_scales), (self._output_ports, self._output_scales):
            ports.update({name: ports[name]._replace(dtype=np.float32) for name in scales})
        super().__init__(self._invoke, layout, states)

    def step(self, inputs: _Input) -> np.ndarray | dict[str, np.ndarray | None] | None:
        """The output after one more time step, or `None` if that step completes none.

        `inputs` has no time axis, and need not have a batch axis. An output has a time axis only if the file
        computes several of its steps per call.
        """
        arrays, timed = self._by_name(inputs), self.layout.timed
        single = arrays[timed[0]].ndim <= len(self._inputs[timed[0]].shape)
        if single:
            arrays = {name: array[None] for name, array in arrays.items()}
        self._check(arrays, timed=[])
        if self.layout.steps_per_call == 1:
            new = self._advance(arrays)
        else:
            new = self.feed(arrays | {name: arrays[name][:, None] for name in timed}, timed)
        outputs: dict[str, np.ndarray | None] = {}
        for name, steps in new.items():
            if steps:
                found = np.stack(steps, 1) if self.layout.outputs[name].rows > 1 else steps[0]
                outputs[name] = found[0] if single else found
        if len(self._output_ports) == 1 or not outputs:
            return next(iter(outputs.values()), None)
        return dict.fromkeys(self._output_ports) | outputs

    def run(self, sequences: _Input) -> np.ndarray | _Arrays:
        """The outputs `(batch, steps, ...)` that `(batch, time, ...)` input completes, from the present state on."""
        arrays = self._by_name(sequences)
        timed = [name for name in self.layout.timed if arrays[name].ndim > len(self._inputs[name].shape) + 1]
        if len({arrays[name].shape[1] for name in timed}) != 1:
            shapes = {name: array.shape for name, array in arrays.items()}
            raise ValueError(f"Expected (batch, time, ...) input with one length. Received shapes: {shapes}")
        rows = self._check(arrays, timed)
        outputs = {}
        for name, steps in self.feed(arrays, timed).items():
            shape, dtype = self._output_ports[name]
            outputs[name] = np.stack(steps, 1) if steps else np.zeros((rows, 0, *shape), dtype)
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    def _by_name(self, inputs: _Input) -> _Arrays:
        named = inputs if isinstance(inputs, dict) else {"input": inputs}
        if named.keys() != self._inputs.keys():
            raise ValueError(f"Expected a dict with the inputs {sorted(self._inputs)}. Received: {sorted(named)}")
        return {name: np.asarray(named[name], port.dtype) for name, port in self._inputs.items()}

    def _check(self, arrays: _Arrays, timed: list[str]) -> int:
        """Returns the size of the batch."""
        rows = (next(iter((self.state or self._waiting or arrays).values())).shape or (1,))[0]
        for name, port in self._inputs.items():
            shape = arrays[name].shape
            if shape[:1] != (rows,) or shape[1 + (name in timed) :] != port.shape:
                raise ValueError(
                    f"Expected {'each' if timed else 'one'} time step of `{name}`, with shape {(rows, *port.shape)}; "
                    f"`reset()` allows a new batch size. Received shape: {shape}"
                )
        return rows

    def _invoke(self, inputs: _Arrays) -> _Arrays:
        interpreter, rows = self._interpreter, len(inputs[self.layout.timed[0]])
        if rows != self._rows:
            for name, index in self._input_indices.items():
                interpreter.resize_tensor_input(index, inputs[name].shape, strict=True)
            interpreter.allocate_tensors()
            self._rows = rows
        for name, index in self._input_indices.items():
            interpreter.set_tensor(index, to_levels(inputs[name], self._input_scales.get(name)))
        interpreter.invoke()
        outputs = {name: interpreter.get_tensor(index) for name, index in self._output_indices.items()}
        for name, scale in self._output_scales.items():
            outputs[name] = outputs[name] * np.float32(scale)
        return outputs


def _port(detail: dict[str, np.ndarray], has_time_axis: bool) -> Port:
    return Port(tuple(detail["shape"][1 + has_time_axis :].tolist()), np.dtype(detail["dtype"]))
