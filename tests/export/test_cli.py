"""The `ocrnn` command."""

from pathlib import Path

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from helpers import assert_close
from zoo import floats, rnn, sequential

from keras_ocrnn.cli.main import main
from keras_ocrnn.export import StreamingRunner


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = sequential(rnn(), keras.layers.Dense(2))
    model.save("model.keras")
    np.save("x.npy", floats(8, 9))
    return model


def test_export_to_each_target(model, capsys):
    x = floats(8, 9)
    assert main(["export", "model.keras", "out/whole.TFLITE"]) == 0
    assert_close(Interpreter(model_path="out/whole.TFLITE").get_signature_runner()(input=x)["output"], model(x))
    assert main(["export", "model.keras", "step.tflite", "--streaming", "--quantize", "int8", "--data", "x.npy"]) == 0
    assert_close(StreamingRunner("step.tflite").run(x)[:, -1], model(x), 0.03)
    assert main(["export", "model.keras", "serving"]) == 0
    assert Path("serving/1/saved_model.pb").exists()
    assert capsys.readouterr().out.count("latency") == 3


def test_a_stream_s_window_and_call(model, capsys):
    sequential(rnn(return_sequences=True), keras.layers.GlobalAveragePooling1D()).save("mean.keras")
    assert main(["export", "mean.keras", "step.tflite", "--streaming", "--window", "10", "--steps-per-call", "4"]) == 0
    printed = capsys.readouterr().out
    assert all(line in printed for line in ("call     4 steps", "ignores its first 2 steps", "window   10 steps"))


def test_export_to_c(model, capsys):
    assert main(["export", "model.keras", "out/net.c", "--quantize", "int8", "--data", "x.npy", "--integer-io"]) == 0
    assert "void net_step(net_state *state, const int16_t *input, int16_t *output);" in Path("out/net.h").read_text()
    assert "flash" in capsys.readouterr().out


def test_export_to_a_header(model):
    pytest.importorskip("tflite_micro")
    assert main(["export", "model.keras", "model.h"]) == 0
    assert "MODEL_ARENA_SIZE" in Path("model.h").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.keras a.tflite", "No such file"),
        ("x.npy a.tflite", "not a whole `.keras` file"),
        ("cut.keras a.tflite", "not a whole `.keras` file"),
        ("code.keras a.tflite", "arbitrary code"),
        ("model.keras a.tflite --data model.keras", "Expected `representative_data`"),
        ("model.keras a.tflite --data objects.npy", "file of numbers"),
        ("model.keras a.tflite --data empty.npy", "file of numbers"),
        ("model.keras a.tflite --quantize int8", "needs --data"),
        ("model.keras serving --quantize float16", "ends in .tflite"),
        ("model.keras x.npy", "is a file"),
        ("model.keras a.tflite --window 8", "need --streaming"),
        ("model.keras a.c --integer-io", "needs --quantize int8"),
        ("model.keras a.c --steps-per-call 2", "one hop"),
        ("model.keras a.c --quantize float16", "must be None or one of"),
    ],
)
def test_mistakes_get_a_message(arguments, message, model, capsys):
    Path("cut.keras").write_bytes(Path("model.keras").read_bytes()[:999])
    Path("empty.npy").touch()
    np.save("objects.npy", np.array([{}]))
    sequential(keras.layers.Lambda(lambda x: x)).save("code.keras")
    before = set(Path().iterdir())
    assert main(["export", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert set(Path().iterdir()) == before
