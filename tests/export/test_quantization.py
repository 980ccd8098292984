"""Quantised files, and TFLite Micro."""

import shutil
import subprocess

import keras
import numpy as np
import pytest
from helpers import MEMORIES, array, assert_close, rotation
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from zoo import STREAMING, WHOLE, floats, rnn, run_tflite, sequential

import keras_ocrnn as ko
from keras_ocrnn.export import ExportError, StreamingRunner
from keras_ocrnn.export.frozen import rounding
from keras_ocrnn.export.lite import weights
from keras_ocrnn.export.lite.measuring import Moments


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.tflite"


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("quantize", "shrink", "tolerance"), [("float16", 1.8, 5e-3), ("dynamic", 3, 0.05), ("int8", 3, 0.05)]
)
@pytest.mark.parametrize("memory", MEMORIES)
def test_long_memory_survives(memory, quantize, shrink, tolerance, streaming, file):
    # The default cell exports five eighths of W, so these two have about as many weights.
    model = sequential(ko.OrRNN(192 if memory else 256, memory=memory), layers.Dense(10))
    cell = model.layers[0].cell
    cell.recurrent_kernel.assign_add(keras.random.normal(cell.recurrent_kernel.shape, stddev=0.05 if memory else 0.01))
    x, unseen = np.split(floats(8, 800), 2)
    full = ko.export.to_tflite(model, file.with_name("float.tflite"), streaming)
    report = ko.export.to_tflite(model, file, streaming, quantize, x)
    assert report.size * shrink < full.size
    assert 0 < report.error < tolerance
    assert_close(
        StreamingRunner(file).run(unseen)[:, -1] if streaming else run_tflite(report, unseen), model(unseen), tolerance
    )


@pytest.mark.parametrize("streaming", [False, True])
def test_a_loud_averager_leaves_the_keepers_their_precision(streaming, file):
    model, x = sequential(ko.OrRNN(16), layers.Dense(4)), floats(16, 200)
    model.layers[0].cell.forgetting.shifts.assign([[0.0] * 16, [0.0] * 13 + [1.0, 0.0, 0.0]])
    model.layers[0].cell.bias.assign([0.0] * 13 + [6.0, 0.0, 0.0])
    model.layers[1].kernel.assign(np.eye(16, 4))
    assert ko.export.to_tflite(model, file, streaming, "int8", x, tolerance=1).error < 0.15


@pytest.mark.parametrize("name", sorted(set(WHOLE) - {"positive bias"}))
def test_every_model_runs_in_integers(name, file):
    build, inputs = WHOLE[name]
    model = build()
    report = ko.export.to_tflite(model, file, quantize="int8", representative_data=inputs(64, 20))
    assert_close(run_tflite(report, inputs(3, 11)), model(inputs(3, 11)), 0.05)


@given(st.integers(1, 20), st.integers(0, 99))
def test_the_split_adds_up_to_w(n, seed):
    matrix = np.random.default_rng(seed).normal(size=(n, n)).astype("float32")
    own, partner, rest = rounding.split(matrix)
    swap = np.eye(n + n % 2)[np.arange(n + n % 2) ^ 1][:n, :n]
    assert_close(np.diag(own) + swap * partner + rest, matrix, 1e-7)


def test_shaped_rounding_beats_nearest_rounding_on_a_dense_matrix(rng):
    half = rng.normal(size=(128, 128)) / 8
    matrix = rotation("sco", half - half.T).astype("float32")
    rest = rounding.split(matrix)[2]
    step, shaped = np.abs(rest).max(0) / 127, rounding.to_int8_grid(rest, matrix)
    assert_close(shaped / (np.abs(shaped).max(0) / 127), np.round(shaped / step), 1e-6)

    def drift(rounded):
        exact, near = (np.linalg.matrix_power(array(m), 784) for m in (matrix, matrix - rest + rounded))
        return np.linalg.norm(near - exact) / np.linalg.norm(exact)

    assert drift(shaped) < drift(np.round(rest / step) * step) / 4


def test_rounding_for_the_inputs_beats_nearest_rounding_beside_a_loud_channel(rng):
    known, unseen = rng.normal(size=(2, 2000, 12)) + 100 * np.eye(12)[0] + 20 * np.eye(12)[1:4].sum(0)
    levels, moments = rng.uniform(-120, 120, (30, 12)), Moments(12)
    moments.add(known)
    shaped = weights.rounded_for(levels, moments)
    assert np.array_equal(shaped, np.round(shaped))
    assert np.linalg.norm(unseen @ (shaped - levels).T) < np.linalg.norm(unseen @ (np.round(levels) - levels).T) / 3


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 1e-4), ("int8", 0.05)])
@pytest.mark.parametrize(
    "name", ["layer", "every role", "lossless", "spellings", "beside LSTM", "causal convolution", "masked", "tokens"]
)
def test_tflite_micro_streams_within_the_reported_arena(name, quantize, tolerance, file):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    model, x = STREAMING[name][0](), STREAMING[name][1](32, 30)
    states = list(ko.export.to_tflite(model, file, True, quantize, x).inputs.values())[1:]
    report = ko.export.to_c_header(file, file.with_suffix(".h"))
    micro = runtime.Interpreter.from_file(str(file), arena_size=report.arena_size)
    states = [np.zeros((1, *shape[1:]), "float32") for shape in states]
    for t in range(30):
        for index, value in enumerate([x[:1, t], *states]):
            micro.set_input(value, index)
        micro.invoke()
        output, *states = (micro.get_output(index) for index in range(1 + len(states)))
    expected = model(x[:1])
    assert_close(output, expected[:, -1] if expected.ndim == 3 else expected, tolerance)


@pytest.mark.skipif(not shutil.which("g++"), reason="Needs a C++ compiler.")
def test_the_header_compiles_and_holds_the_file(file, tmp_path):
    pytest.importorskip("tflite_micro")
    ko.export.to_tflite(sequential(rnn(memory="lossless")), file, streaming=True)
    ko.export.to_c_header(file, tmp_path / "net.h", name="net")
    (tmp_path / "main.cc").write_text("""
#include <stdio.h>
#include "net.h"
struct Resolver {
  int count = 0;
  void AddAdd() { count++; } void AddFullyConnected() { count++; } void AddMaximum() { count++; }
  void AddMinimum() { count++; } void AddSub() { count++; }
};
int main() {
  Resolver resolver;
  NET_ADD_OPS(resolver);
  fwrite(net_data, 1, NET_SIZE, stdout);
  return !(resolver.count == NET_OP_COUNT
           && NET_STATE_0_INDEX == 1 && NET_STATE_0_LENGTH == 6 && NET_OUTPUT_INDEX == 0
           && NET_STEPS_PER_CALL == 1 && NET_DELAY == 0 && NET_OUTPUT_WARM_UP == 0 && NET_RESET_AFTER >= 131);
}
""")
    subprocess.run(["g++", "-Wall", "-Werror", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout == file.read_bytes()


def test_files_that_micro_cannot_run_are_refused(file):
    pytest.importorskip("tflite_micro")
    model, header = sequential(rnn()), file.with_suffix(".h")
    for options, message in ({}, "no streaming step"), ({"streaming": True, "quantize": "float16"}, "DEQUANTIZE"):
        ko.export.to_tflite(model, file, overwrite=True, **options)
        with pytest.raises(ExportError, match=message):
            ko.export.to_c_header(file, header)
    for content, message in (file.read_bytes()[:300], "cut short"), (b"", "not a TFLite file"):
        file.write_bytes(content)
        with pytest.raises(ExportError, match=message):
            ko.export.to_c_header(file, header)
    assert not header.exists()
