"""Files that would be wrong: they come out right, or the export says why not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from helpers import assert_close
from keras import layers, ops
from zoo import floats, older_interpreter, rnn, rotations, run_tflite, sequential

import keras_ocrnn as ko
import ocrnn_runner
from keras_ocrnn.export import ExportError, StreamingRunner
from keras_ocrnn.export.lite import reshapes, runtime


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.tflite"


@pytest.fixture
def noise(rng):
    return lambda *shape: rng.normal(size=shape).astype("float32")


def with_skip(recurrence):
    inputs = keras.Input((None, 3))
    wide = layers.Conv1D(24, 2, padding="causal")(inputs)
    return keras.Model(
        inputs, layers.Dense(6)(layers.Add()([recurrence(layers.Dense(3)(wide)), layers.Activation("tanh")(wide)]))
    )


@pytest.mark.parametrize(
    "recurrence",
    [lambda: rnn(units=24, memory="lossless", return_sequences=True), lambda: layers.GRU(24, return_sequences=True)],
)
def test_a_skip_connection_leaves_the_state_alone(recurrence, noise, file, monkeypatch):
    model, x = with_skip(recurrence()), noise(8, 20, 3)
    ko.export.to_tflite(model, file, True, "int8", x)
    monkeypatch.setattr(ocrnn_runner, "Interpreter", older_interpreter)
    assert_close(StreamingRunner(file).run(x), model(x), 0.03)


def test_a_file_that_is_wrong_only_without_the_delegate_is_refused(noise, file, monkeypatch):
    def interpreter(model_content, experimental_op_resolver_type):
        with_delegate = experimental_op_resolver_type == OpResolverType.AUTO
        return (Interpreter if with_delegate else older_interpreter)(model_content=model_content)

    monkeypatch.setattr(runtime, "Interpreter", interpreter)
    monkeypatch.setattr(reshapes, "protect_from_overwriting", lambda graph: None)
    model = with_skip(rnn(units=24, memory="lossless", return_sequences=True))
    with pytest.raises(ExportError, match="wrong only in LiteRT without its default delegate"):
        ko.export.to_tflite(model, file, True, "int8", noise(8, 20, 3))


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: iter(x), lambda x: tf.data.Dataset.from_tensor_slices(x).batch(50)]
)
def test_data_that_is_loud_only_at_its_end_is_covered(form, noise, file):
    model, x = sequential(ko.OrRNN(16), layers.Dense(2), shape=(10, 3)), noise(600, 10, 3) * 0.01
    x[-3:] *= 100
    report = ko.export.to_tflite(model, file, quantize="int8", representative_data=form(x))
    expected = np.asarray(model(x))
    error = np.abs(run_tflite(report, x)[0] - expected).max() / np.abs(expected).max()
    assert report.sequences == 600
    assert report.error == pytest.approx(error, rel=0.01)
    assert error < 0.03


@pytest.mark.parametrize("streaming", [True, False])
def test_an_integer_file_outlasts_its_data(streaming, noise, file):
    model, x = sequential(ko.OrRNN(32, return_sequences=True), layers.Dense(2)), noise(1, 10_000, 3) + 0.3
    report = ko.export.to_tflite(model, file, streaming, "int8", noise(32, 40, 3) + 0.3)
    assert report.reset_after is None
    assert_close(StreamingRunner(file).run(x) if streaming else run_tflite(report, x), model(x), 0.08)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_growing_state_has_a_time_to_reset_within_which_it_is_right(quantize, noise, file):
    model = sequential(ko.OrRNN(16, memory="lossless", return_sequences=True))
    report = ko.export.to_tflite(model, file, True, quantize, noise(32, 50, 3))
    assert 50 <= report.reset_after <= 400  # Noise adds up as the square root of time.
    assert f"set it to zero after {report.reset_after} steps" in str(report)
    runner, x = StreamingRunner(file), noise(4, report.reset_after, 3)
    assert runner.layout.reset_after == report.reset_after
    assert_close(runner.run(x), model(x), 0.03)


def standardised(kind, x):
    mean, deviation = x.mean((0, 1), dtype=float), x.std((0, 1), dtype=float)
    if kind == "stack":
        model = sequential(ko.RotationStack(8, 2), layers.Dense(2))
        model(x, training=True)
        return model
    front = {
        "Normalization": lambda: layers.Normalization(mean=mean, variance=deviation**2),
        "BatchNormalization": lambda: layers.BatchNormalization(momentum=0.0, epsilon=1e-12),
        "Lambda": lambda: layers.Lambda(lambda x: (x - mean) * (1 / deviation)),
    }[kind]()
    model = sequential(front, layers.Dense(400, "relu"), ko.OrRNN(8), layers.Dense(2))
    if kind == "BatchNormalization":
        front.set_weights([np.ones(3), np.zeros(3), mean, deviation**2])
    return model


@pytest.mark.parametrize(
    ("kind", "quantize", "streaming", "tolerance"),
    [
        ("Normalization", None, True, 1e-4),
        ("Normalization", "float16", False, 3e-3),
        ("Normalization", "int8", True, 0.03),
        ("BatchNormalization", "dynamic", False, 0.03),
        ("Lambda", "int8", False, 0.03),
        ("stack", "float16", False, 3e-3),
        ("stack", "int8", True, 0.03),
    ],
)
def test_pressure_in_hectopascals_beside_microvolts(kind, quantize, streaming, tolerance, noise, file):
    x = noise(16, 30, 3) * np.float32([1e-5, 1, 0.3]) + np.float32([0, 0, 1013.25])
    model = standardised(kind, x)
    report = ko.export.to_tflite(model, file, streaming, quantize, x)
    assert_close(StreamingRunner(file).run(x)[:, -1] if streaming else run_tflite(report, x), model(x), tolerance)


@pytest.mark.parametrize(("quantize", "shrink"), [("float16", 1.8), ("dynamic", 3)])
def test_convolutions_and_embeddings_shrink_too(quantize, shrink, rng, file):
    stack = layers.Embedding(999, 32), layers.Conv1D(256, 3), layers.DepthwiseConv1D(64), layers.GlobalMaxPooling1D()
    model, x = sequential(*stack, shape=(80,), dtype="int32"), rng.integers(999, size=(4, 80))
    report = ko.export.to_tflite(model, file, False, quantize, x)
    assert report.size * shrink < 4 * model.count_params()
    assert report.error < 0.03


class Counter(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1)
        return x + self.calls


def chaotic():
    return sequential(layers.SimpleRNN(64, recurrent_initializer=keras.initializers.Orthogonal(4)), shape=(99, 3))


@pytest.mark.parametrize(
    ("build", "options", "advice"),
    [
        (None, {"quantize": "float16", "tolerance": 1e-6}, "Pass real `representative_data`"),
        (
            None,
            {"quantize": "int8", "tolerance": 1e-4, "representative_data": floats(4, 9)},
            r'written\. The float export agrees.* Use `quantize="dynamic"`',
        ),
        (chaotic, {}, "The model magnifies rounding"),
        (chaotic, {"quantize": "float16", "representative_data": floats(4, 99)}, "The model magnifies rounding"),
        (lambda: sequential(layers.Conv1D(2, 9)), {"representative_data": floats(2, 5)}, "model itself cannot run"),
        (lambda: sequential(rnn(), Counter()), {}, "keeps a state of its own"),
        (lambda: sequential(layers.Lambda(lambda x: ops.log(x - 9)), rnn()), {}, "Keras itself gives NaN"),
    ],
)
def test_advice_fits_the_cause(build, options, advice, file):
    with pytest.raises(ExportError, match=advice):
        ko.export.to_tflite(build() if build else rotations(ko.RotationRNN(4)), file, **options)
    assert not file.exists()
