"""Runs a float file on data, and records what its integer form needs to know of the values inside."""

import copy
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_ocrnn.export.form import Runtime
from keras_ocrnn.export.lite import runtime
from keras_ocrnn.export.lite.flatbuffer import File, Graph, Operator
from keras_ocrnn.export.report import Arrays, ExportError

_WIDEST_INPUT = 1024  # The moments of an input take the square of its width.
_ROWS_PER_CALL = 4096
_HEADROOM = 2  # Values saturate at this multiple of the largest that calibration saw.


def range_for(peak: float) -> float:
    """The magnitude at which 16 bits saturate. For what may be a count it is a power of two, which keeps that exact."""
    if peak >= 1 and peak % 1 == 0:
        return 2.0 ** math.ceil(math.log2(_HEADROOM * peak))
    return max(_HEADROOM * peak, 1e-4)


class Moments:
    """Of the rows x that one matrix multiplies.

    Attributes:
        rows: How many they were.
    """

    def __init__(self, width: int) -> None:
        self._products, self.rows = np.zeros((width, width)), 0
        self._waiting = [np.zeros((0, width))]  # One product of many calls' rows is far faster than one for each.

    def add(self, values: np.ndarray) -> None:
        rows = values.reshape(-1, len(self._products))
        self._waiting.append(rows[:: (len(rows) // _ROWS_PER_CALL) | 1])
        self.rows += len(self._waiting[-1])
        if len(self._waiting) * len(self._waiting[-1]) >= _ROWS_PER_CALL:
            self.products()

    def products(self) -> np.ndarray:
        """The sum of xᵀx."""
        rows, self._waiting = np.concatenate(self._waiting), self._waiting[:1]
        self._products += rows.T @ rows
        return self._products


class Measurements(NamedTuple):
    peaks: list[dict[int, float]]  # For each subgraph, the largest magnitude in each tensor.
    moments: dict[bytes, Moments]  # By the content of the matrix, for dense products outside loops.


def _watched(graph: Graph, operators: Collection[Operator], with_ports: bool) -> list[int]:
    """The float tensors that these operators read or write, constants apart."""
    holders = [op for op in graph.subgraph.operators if op in operators]
    holders += [graph.subgraph] * (with_ports and graph is graph.file.graphs[0])
    indices = {i for holder in holders for i in (*holder.inputs, *holder.outputs)}
    return sorted(i for i in indices if graph.is_float(i) and graph.value(i) is None)


def _emit(graph: Graph, name: str, *inputs: int, options: object = None) -> int:
    return graph.add_op(name, list(inputs), [graph.add_tensor(np.float32)], options)


def _variable(graph: Graph, number: int) -> int:
    options = schema.VarHandleOptionsT()
    options.sharedName = f"peaks_{number}"
    return graph.add_op("VAR_HANDLE", [], [graph.add_tensor(object)], options)


def _record_peaks(file: File, number: int, tensors: list[int]) -> int:
    """Returns a tensor of the main graph with the largest magnitude in each of these tensors of one subgraph.

    The interpreter shows only a loop's last iteration, so the maxima are kept in a resource variable.
    """
    main, graph = file.graphs[0], file.graphs[number]
    later, main.subgraph.operators = main.subgraph.operators, []
    zeros = main.add_tensor(np.float32, value=np.zeros(len(tensors)))
    main.add_op("ASSIGN_VARIABLE", [_variable(main, number), zeros], [])
    main.subgraph.operators += later

    flat, axis = graph.add_tensor(np.int32, value=[-1]), graph.add_tensor(np.int32, value=[0])
    sizes = [_emit(graph, "RESHAPE", _emit(graph, "ABS", tensor), flat) for tensor in tensors]
    peaks = [_emit(graph, "REDUCE_MAX", size, axis, options=schema.ReducerOptionsT()) for size in sizes]
    pack, handle = schema.PackOptionsT(), _variable(graph, number)
    pack.valuesCount = len(peaks)
    largest = _emit(graph, "MAXIMUM", _emit(graph, "PACK", *peaks, options=pack), _emit(graph, "READ_VARIABLE", handle))
    graph.add_op("ASSIGN_VARIABLE", [handle, largest], [])
    return _emit(main, "READ_VARIABLE", _variable(main, number))


def _add_output(file: File, name: str, tensor: int) -> None:
    entry = schema.TensorMapT()
    entry.name, entry.tensorIndex = name, tensor
    file.graphs[0].subgraph.outputs.append(tensor)
    file.model.signatureDefs[0].outputs.append(entry)


def measure(
    file: File, operators: Collection[Operator], calibrate: Callable[[Runtime], None], with_ports: bool
) -> Measurements:
    """Around these operators, and perhaps at the inputs and outputs. `calibrate` runs the file on the data."""
    file, operators = copy.deepcopy((file, operators))
    main, states = file.graphs[0], file.states()
    watched = {n: tensors for n, graph in enumerate(file.graphs) if (tensors := _watched(graph, operators, with_ports))}
    moments: dict[bytes, Moments] = {}
    by_output: dict[str, Moments] = {}
    for op in [op for op in main.subgraph.operators if op in operators and file.name(op) == "FULLY_CONNECTED"]:
        matrix = main.value(op.inputs[1])
        if matrix is not None and (width := matrix.shape[1]) <= _WIDEST_INPUT:
            name = f"rows/{len(by_output)}"
            by_output[name] = moments.setdefault(matrix.tobytes(), Moments(width))
            _add_output(file, name, _emit(main, "RESHAPE", op.inputs[0], main.add_tensor(np.int32, value=[-1])))
    for number, tensors in watched.items():
        _add_output(file, f"peaks/{number}", _record_peaks(file, number, tensors))
    peaks, run = {number: np.zeros(len(tensors)) for number, tensors in watched.items()}, runtime.open_file(file.pack())

    def recording(inputs: Arrays) -> Arrays:
        outputs = run(inputs)
        for number, so_far in peaks.items():
            np.maximum(so_far, outputs.pop(f"peaks/{number}"), out=so_far)
        for name, sums in by_output.items():
            sums.add(outputs.pop(name))
        return outputs

    calibrate(recording)
    if not all(np.isfinite(seen).all() for seen in (*peaks.values(), *(m.products() for m in moments.values()))):
        raise ExportError(
            "A value inside the model is NaN or infinite on `representative_data`, so it has no integer range."
        )
    by_tensor = {number: dict(zip(watched[number], seen.tolist(), strict=True)) for number, seen in peaks.items()}
    found = Measurements([by_tensor.get(number, {}) for number in range(len(file.graphs))], moments)
    # A state takes on every value that a call returns for it.
    found.peaks[0] |= {
        state: found.peaks[0][following] for state, following in states.items() if following in found.peaks[0]
    }
    return found
