"""Runs a streaming TFLite file from keras-ocrnn. Needs only NumPy and LiteRT: copy it to the device."""

import os
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter


class StreamingRunner:
    """Feeds a streaming model one time step after another, and keeps its state between calls.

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
        if isinstance(model, bytes):
            self._interpreter = Interpreter(model_content=model, num_threads=num_threads)
        else:
            self._interpreter = Interpreter(model_path=os.fspath(model), num_threads=num_threads)
        signature = self._interpreter.get_signature_runner()
        inputs, outputs = signature.get_input_details(), signature.get_output_details()
        del signature  # The interpreter refuses to run while this holds a reference to it.
        self._states = {
            name: (inputs.pop(name), outputs.pop(f"next_{name}")) for name in list(inputs) if f"next_{name}" in outputs
        }
        if not self._states:
            raise ValueError("This file has no state to keep. Export it with `streaming=True`.")
        self._inputs, self._outputs = inputs, outputs
        self._batch = 0
        self.state: dict[str, np.ndarray] = {}

    def reset(self) -> None:
        """Starts a new sequence, which may have another batch size."""
        self.state = {}

    def step(self, inputs: Any) -> Any:
        """The output after one more time step.

        `inputs` has no time axis, and need not have a batch axis. A model with several inputs
        takes a dict by name, and one with several outputs returns one.
        """
        arrays = self._by_name(inputs)
        single = all(arrays[name].ndim < len(detail["shape"]) for name, detail in self._inputs.items())
        if single:
            arrays = {name: array[None] for name, array in arrays.items()}
        self._prepare(arrays)
        interpreter = self._interpreter
        for name, detail in self._inputs.items():
            interpreter.set_tensor(detail["index"], arrays[name])
        for name, (before, _) in self._states.items():
            interpreter.set_tensor(before["index"], self.state[name])
        interpreter.invoke()
        self.state = {name: interpreter.get_tensor(after["index"]) for name, (_, after) in self._states.items()}
        outputs = {
            name: interpreter.get_tensor(detail["index"])[0 if single else ...]
            for name, detail in self._outputs.items()
        }
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    def run(self, sequences: Any) -> Any:
        """The output after each step of `(batch, time, ...)` input, going on from the present state."""
        arrays = self._by_name(sequences)
        timed = [name for name, detail in self._inputs.items() if arrays[name].ndim > len(detail["shape"])]
        lengths = {arrays[name].shape[1] for name in timed}
        if len(lengths) != 1 or 0 in lengths:
            shapes = {name: array.shape for name, array in arrays.items()}
            raise ValueError(
                f"Expected (batch, time, ...) input with one length, of at least 1. Received shapes: {shapes}"
            )
        steps = [self.step(arrays | {name: arrays[name][:, t] for name in timed}) for t in range(lengths.pop())]
        if len(self._outputs) == 1:
            return np.stack(steps, axis=1)
        return {name: np.stack([step[name] for step in steps], axis=1) for name in self._outputs}

    def _by_name(self, inputs: Any) -> dict[str, np.ndarray]:
        if not isinstance(inputs, dict):
            inputs = {"input": inputs}
        if inputs.keys() != self._inputs.keys():
            raise ValueError(f"Expected a dict with the inputs {sorted(self._inputs)}. Received: {sorted(inputs)}")
        return {name: np.asarray(inputs[name], detail["dtype"]) for name, detail in self._inputs.items()}

    def _prepare(self, arrays: dict[str, np.ndarray]) -> None:
        batch = len(next(iter(self.state.values() or map(np.atleast_1d, arrays.values()))))
        for name, detail in self._inputs.items():
            expected = (batch, *detail["shape"][1:].tolist())
            if arrays[name].shape != expected:
                raise ValueError(
                    f"Expected one time step of `{name}`, with shape {expected}; `reset()` allows a new batch size. "
                    f"Received shape: {arrays[name].shape}"
                )
        if batch != self._batch:
            for detail in *self._inputs.values(), *(before for before, _ in self._states.values()):
                self._interpreter.resize_tensor_input(detail["index"], (batch, *detail["shape"][1:]), strict=True)
            self._interpreter.allocate_tensors()
            self._batch = batch
        if not self.state:
            self.state = {
                name: np.zeros((batch, *before["shape"][1:]), before["dtype"])
                for name, (before, _) in self._states.items()
            }
