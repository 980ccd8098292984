"""The streaming step and its runner."""

import json
import shutil

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from helpers import assert_close, run_python
from keras import layers
from zoo import STREAMING, floats, given_state, rnn, sequential

import keras_ocrnn as ko
import ocrnn_runner
from keras_ocrnn.export import ExportError, StreamingRunner


@pytest.fixture
def file(tmp_path):
    return tmp_path / "step.tflite"


@pytest.mark.parametrize("name", STREAMING)
def test_stepping_equals_the_whole_sequence(name, file):
    build, inputs = STREAMING[name]
    model = build()
    report = ko.export.to_tflite(model, file, streaming=True)
    assert not {"WHILE", "CUSTOM", "SIGN"} & set(report.ops) or name == "time distributed"
    runner = StreamingRunner(file)
    for batch in 1, 4:
        x = inputs(batch, 23)
        runner.reset()
        found = runner.run(dict(zip(report.inputs, keras.tree.flatten(x), strict=False)))
        for output, expected in zip(report.outputs, keras.tree.flatten(model(x)), strict=False):
            steps = found[output] if isinstance(found, dict) else found
            assert_close(steps if expected.ndim == 3 else steps[:, -1], expected, 1e-4)


def test_the_signature_of_a_model_with_a_fixed_length(file):
    model, x = sequential(rnn(return_sequences=True), rnn("wrapped", 5), layers.Dense(2), shape=(9, 3)), floats(2, 9)
    model = keras.Model(model.inputs[0], model.outputs[0])
    report = ko.export.to_tflite(model, file, streaming=True)
    assert report.inputs == {"input": (None, 3), "state_0": (None, 6), "state_1": (None, 5)}
    signature = Interpreter(model_path=str(file)).get_signature_runner()
    outputs = {"next_state_0": np.zeros((2, 6), "float32"), "next_state_1": np.zeros((2, 5), "float32")}
    for t in range(9):
        outputs = signature(input=x[:, t], state_0=outputs["next_state_0"], state_1=outputs["next_state_1"])
    assert_close(outputs["output"], model(x))
    with pytest.raises(ValueError, match="expected shape"):
        model(floats(2, 1))


@pytest.mark.parametrize(
    "build",
    [
        lambda: sequential(layers.Bidirectional(rnn(), name="decoder")),
        lambda: sequential(rnn("bare", go_backwards=True, name="decoder")),
        lambda: sequential(layers.Conv1D(3, 3, name="decoder"), rnn()),
        lambda: sequential(layers.Conv1D(3, 3, padding="same", name="decoder"), rnn()),
        lambda: sequential(layers.Conv1D(3, 40, name="decoder"), rnn()),
        lambda: sequential(layers.Conv1D(3, 2, strides=2, padding="causal", name="decoder"), rnn()),
        lambda: sequential(layers.AveragePooling1D(2, name="decoder"), rnn()),
        lambda: sequential(rnn(return_sequences=True), layers.GlobalAveragePooling1D(name="decoder")),
        lambda: sequential(rnn(return_sequences=True), layers.Flatten(name="decoder"), layers.Dense(1), shape=(20, 3)),
        lambda: sequential(rnn(), layers.RepeatVector(4), rnn(name="decoder")),
        given_state,
    ],
)
def test_a_layer_that_cannot_stream_is_named(build, file):
    with pytest.raises(ExportError, match=r"Layer 'decoder' .* cannot stream"):
        ko.export.to_tflite(build(), file, streaming=True)
    assert not file.exists()


def test_the_runner_needs_only_litert_and_numpy(file):
    model, x = sequential(rnn(), layers.Dense(2)), floats(1, 12)
    ko.export.to_tflite(model, file, streaming=True)
    shutil.copy(ocrnn_runner.__file__, file.with_name("copied.py"))
    script = f"""
import sys
sys.modules.update(keras=None, tensorflow=None, keras_ocrnn=None, numba=None, scipy=None)
from copied import StreamingRunner
runner = StreamingRunner("step.tflite")
print([runner.step(reading) for reading in {x[0].tolist()}][-1].tolist())
"""
    assert_close(np.array(json.loads(run_python(script, cwd=file.parent))), model(x)[0])


def test_the_runner_refuses_wrong_input_and_keeps_its_state(file):
    model, x = sequential(rnn()), floats(2, 6)
    ko.export.to_tflite(model, file, streaming=True)
    runner = StreamingRunner(file.read_bytes())
    runner.run(x[:, :3])
    for wrong in x[:1, 0], x[:, 0, :2], x:
        with pytest.raises(ValueError, match=r"one time step of `input`, with shape \(2, 3\)"):
            runner.step(wrong)
    with pytest.raises(ValueError, match="batch, time"):
        runner.run(x[:, 0])
    assert_close(runner.run(x[:, 3:])[:, -1], model(x))
    with pytest.raises(ValueError, match="streaming=True"):
        StreamingRunner(ko.export.to_tflite(model, file, overwrite=True).path)
