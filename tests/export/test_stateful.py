"""Models with `stateful` layers."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import assert_close
from keras import layers
from zoo import floats, rnn, sequential

import keras_ocrnn as ko
from keras_ocrnn.export import StreamingRunner


@pytest.fixture
def model():
    """Trained, as such models are, on batches of one size."""
    options = {"stateful": True, "return_sequences": True}
    stack = rnn(**options), rnn("wrapped", **options), layers.LSTM(4, **options), rnn("bare", kind="pd", **options)
    return sequential(*stack, shape=(12, 3), batch_size=4)


def in_pieces(model, x):
    return np.concatenate([model(piece) for piece in np.split(x, x.shape[1] // 12, 1)], 1)


def chained(call, report, x):
    state, outputs = (
        {name: np.zeros((len(x), *report.inputs[name][1:]), "float32") for name in list(report.inputs)[1:]},
        [],
    )
    for piece in np.split(x, x.shape[1] // 12, 1):
        results = call(input=piece, **state)
        state = {name: results[f"next_{name}"] for name in state}
        outputs.append(results["output"])
    return np.concatenate(outputs, 1)


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 1e-4), ("int8", 0.05)])
def test_the_whole_sequence_file_takes_and_returns_the_state(quantize, tolerance, model, tmp_path):
    report, x = ko.export.to_tflite(model, tmp_path / "m.tflite", False, quantize, floats(7, 12)), floats(4, 48)
    assert list(report.inputs) == ["input", *(f"state_{i}" for i in range(5))]
    signature = Interpreter(model_path=str(report.path)).get_signature_runner()
    assert_close(chained(signature, report, x[:1]), in_pieces(model, x)[:1], tolerance)
    with pytest.raises(ValueError, match="takes whole sequences"):
        StreamingRunner(report.path)


def test_so_does_the_serving_signature(model, tmp_path):
    report, x = ko.export.to_saved_model(model, tmp_path), floats(4, 36)
    loaded = tf.saved_model.load(report.path)
    assert_close(chained(loaded.signatures["serving_default"], report, x), in_pieces(model, x))


def test_one_stream_from_a_single_sequence_of_data(model, tmp_path):
    report, x = (
        ko.export.to_tflite(model, tmp_path / "m.tflite", True, representative_data=floats(1, 12)),
        floats(4, 36),
    )
    runner = StreamingRunner(report.path)
    assert_close(np.stack([runner.step(reading) for reading in x[1]]), in_pieces(model, x)[1])
