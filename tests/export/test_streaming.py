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


def joined(middle):
    inputs = keras.Input((8, 3))
    return keras.Model(inputs, rnn()(middle(inputs)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: sequential(layers.Bidirectional(rnn(), name="decoder")),
        lambda: sequential(rnn("bare", go_backwards=True, name="decoder")),
        lambda: sequential(layers.Conv1D(3, 3, data_format="channels_first", name="decoder"), rnn(), shape=(9, 3)),
        lambda: sequential(layers.Softmax(1, name="decoder"), rnn()),
        lambda: sequential(layers.Dense(4, name="decoder"), layers.Reshape((4, 1)), rnn(), shape=(9,)),
        lambda: sequential(layers.Permute((2, 1), name="decoder"), rnn(), shape=(9, 3)),
        lambda: joined(lambda x: layers.Attention(name="decoder")([x, x])),
        lambda: joined(lambda x: layers.Concatenate(1, name="decoder")([x, x])),
        lambda: joined(lambda x: layers.Subtract(name="decoder")([x, layers.GlobalAveragePooling1D(keepdims=True)(x)])),
        lambda: joined(lambda x: layers.Add(name="decoder")([layers.MaxPooling1D()(x), layers.Conv1D(3, 5)(x)])),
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


def test_the_runner_keeps_steps_that_fill_no_call(file):
    model, x = sequential(layers.Conv1D(4, 6, strides=3), rnn(return_sequences=True)), floats(2, 21)
    report, expected = ko.export.to_tflite(model, file, streaming=True), model(x)
    assert (report.inputs["input"], report.hop, report.warm_up, report.delay) == ((None, 3, 3), 3, 6, 0)
    runner = StreamingRunner(file)
    outputs = [runner.step(reading) for reading in x[0]]
    assert [t + 1 for t, output in enumerate(outputs) if output is not None] == [6, 9, 12, 15, 18, 21]
    assert_close(np.stack(outputs[5::3]), expected[0])

    runner.step(x[0, 0])
    runner.reset()
    pieces = [runner.run(piece) for piece in np.split(x, [0, 2, 13, 14], axis=1)]
    assert [piece.shape for piece in pieces] == [(2, steps, 6) for steps in (0, 0, 3, 0, 3)]
    assert_close(np.concatenate(pieces, 1), expected)


@pytest.mark.parametrize("steps_per_call", [8, 200])
def test_a_call_takes_more_steps_on_request(steps_per_call, file):
    model, x = sequential(rnn(return_sequences=True), layers.MaxPooling1D(4), layers.Dense(2)), floats(2, 400)
    report = ko.export.to_tflite(model, file, streaming=True, steps_per_call=steps_per_call)
    signature = Interpreter(model_path=str(file)).get_signature_runner()
    first = signature(input=x[:, :steps_per_call], state_0=np.zeros((2, 6), "float32"))
    assert (report.hop, report.steps_per_call) == (4, steps_per_call)
    assert_close(first["output"], model(x)[:, : steps_per_call // 4])
    assert_close(StreamingRunner(file).run(x), model(x))


def test_outputs_of_different_rates(file):
    inputs, x = keras.Input((None, 3)), floats(1, 8)
    steps = rnn(return_sequences=True)(inputs)
    model = keras.Model(inputs, {"fast": steps, "slow": layers.AveragePooling1D(4, 2)(steps)})
    ko.export.to_tflite(model, file, streaming=True)
    runner, expected = StreamingRunner(file), model(x)
    assert runner.step(x[0, 0]) is None
    second = runner.step(x[0, 1])
    assert second["slow"] is None
    assert_close(second["fast"], expected["fast"][0, :2])
    assert_close(runner.run(x[:, 2:]), {"fast": expected["fast"][:, 2:], "slow": expected["slow"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps_per_call": 3}, "multiple of this model's hop, 2"),
        ({"steps_per_call": 2**20, "window": 8}, "at most 65,536"),
        ({}, "Pass `window` or `representative_data`"),
        ({"window": 1}, "Pass a longer `window`"),
        ({"window": 10**9}, "past the limit"),
        ({"window": 0}, "positive whole number"),
        ({"window": 2.5}, "positive whole number"),
        ({"window": 8, "streaming": False}, "needs `streaming=True`"),
    ],
)
def test_wrong_sizes_are_refused(options, message, file):
    model = sequential(layers.MaxPooling1D(2), layers.GlobalMaxPooling1D())
    with pytest.raises(ExportError, match=message):
        ko.export.to_tflite(
            model, file, **{"streaming": True, "window": 8 if "steps_per_call" in options else None} | options
        )
