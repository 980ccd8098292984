"""What is particular to exporting rotations. The zoo puts them through every other test."""

import keras
import numpy as np
import pytest
from helpers import assert_close
from keras import layers, ops
from zoo import floats, rotations, run_tflite, sequential

import keras_ocrnn as ko
from keras_ocrnn.export import StreamingRunner


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.tflite"


def test_one_file_takes_lengths_on_and_off_the_chunks(file):
    first = layers.Bidirectional(ko.RotationRNN(4, return_sequences=True))
    model = rotations(first, ko.RotationStack(6, 1), layers.Dense(2))
    report = ko.export.to_tflite(model, file)
    for length in 1, 7, 8, 9, 64, 1001:
        assert_close(run_tflite(report, floats(3, length)), model(floats(3, length)))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("quantize", "tolerance"), [("float16", 5e-3), ("dynamic", 0.02), ("int8", 0.08)])
def test_long_memory_survives(quantize, tolerance, streaming, file):
    model, x = sequential(ko.RotationRNN(16, time_constant_initializer=ko.LogSpaced(500, 5000))), floats(4, 1500)
    assert ko.export.to_tflite(model, file, streaming, quantize, x).error < tolerance


def test_a_stack_streams_its_mean_over_the_last_window(file):
    model, x = rotations(layers.Masking(), ko.RotationStack(4, 2)), floats(2, 40)
    steps = sequential(layers.Masking(), ko.RotationStack(4, 2, return_sequences=True))
    steps.set_weights(model.get_weights())
    assert ko.export.to_tflite(model, file, True, representative_data=x[:, :25]).window == 25
    found = StreamingRunner(file).run(x)
    for t in 1, 9, 25:
        assert_close(found[:, t - 1], model(x[:, :t]))
    assert_close(found[:, -1], np.sum(steps(x)[:, -25:], 1) / x[:, -25:].any(2).sum(1, keepdims=True))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_stack_runs_in_tflite_micro(quantize, file):
    pytest.importorskip("tflite_micro")
    ko.export.to_tflite(rotations(ko.RotationStack(8, 2)), file, True, quantize, floats(16, 30))
    assert ko.export.to_c_header(file, file.with_suffix(".h")).error < 0.02


def test_a_subclass_s_step_is_exported(file):
    class Clipped(ko.RotationRNNCell):
        def step(self, weights, projected, state):
            return ops.tanh(super().step(weights, projected, state))

    model = keras.Sequential([keras.Input((None, 3)), Clipped(4)])
    assert_close(run_tflite(ko.export.to_tflite(model, file), 3 * floats(2, 40)), model(3 * floats(2, 40)))


def test_the_serving_file_standardises_raw_input(tmp_path):
    import tensorflow as tf

    x = floats(8, 50) * np.float32([1e-5, 1, 300]) + np.float32([0, 1013, 0])
    model = sequential(ko.RotationStack(6, 2))
    model(x, training=True)
    loaded = tf.saved_model.load(ko.export.to_saved_model(model, tmp_path, representative_data=x).path)
    assert_close(loaded.signatures["serving_default"](input=x)["output"], model(x))
