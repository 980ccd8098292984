"""Whole-sequence TFLite files, run in LiteRT."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import assert_close
from keras import layers
from zoo import WHOLE, floats, rnn, run_tflite, sequential

import keras_ocrnn as ko
from keras_ocrnn.export import ExportError


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.tflite"


@pytest.mark.parametrize("name", WHOLE)
def test_any_batch_and_length_equal_keras(name, file):
    build, inputs = WHOLE[name]
    model = build()
    report = ko.export.to_tflite(model, file)
    assert report.size == file.stat().st_size
    assert not {"CUSTOM", "SIGN", "VAR_HANDLE"} & set(report.ops)
    for batch, length in (1, 1), (2, 16), (5, 37):
        assert_close(run_tflite(report, inputs(batch, length)), model(inputs(batch, length)), 1e-4)


def test_names(file):
    report = ko.export.to_tflite(WHOLE["several"][0](), file)
    assert report.inputs == {"signal": (None, None, 3), "input_1": (None, 2)}
    assert report.outputs == ("output_0", "label")


def test_one_interpreter_takes_every_length_in_linear_time(file):
    model = sequential(rnn(units=64, return_sequences=True))
    ko.export.to_tflite(model, file)
    signature, seconds = Interpreter(model_path=str(file)).get_signature_runner(), {}
    for length in *range(1, 70), 431, 432, 433, 2000, 40000:
        x, start = floats(1, length), time.process_time()
        found, seconds[length] = signature(input=x)["output"], time.process_time() - start
        assert_close(found, model(x), 1e-4)
    assert seconds[40000] / seconds[2000] < 100  # 20 if linear, 400 if quadratic.


def test_size_does_not_grow_with_length(tmp_path):
    models = [
        sequential(rnn(units=64, return_sequences=True), layers.TimeDistributed(layers.Dense(2)), shape=(length, 3))
        for length in (50, 3000)
    ]
    short, long = (ko.export.to_tflite(model, tmp_path / model.name).size for model in models)
    assert long < short * 1.02


def test_a_model_built_by_fit_takes_any_batch(file):
    model = keras.Sequential([ko.OrRNNCell(4)])
    model.compile("adam", "mse")
    model.fit(floats(8, 5), np.zeros((8, 4)), verbose=0)
    assert_close(run_tflite(ko.export.to_tflite(model, file), floats(3, 5)), model(floats(3, 5)))


def test_input_signature_fixes_the_shape(file):
    report = ko.export.to_tflite(sequential(rnn()), file, input_signature=tf.TensorSpec((1, 20, 3)))
    assert report.inputs == {"input": (1, 20, 3)}


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype("float64"),
        lambda x: {"input": x},
        lambda x: list(x),
        lambda x: tf.data.Dataset.from_tensor_slices((x, x[:, 0, 0])).repeat().batch(999),
        lambda x: lambda: ([row[None]] for row in x),
    ],
    ids=["float64", "dict", "list of sequences", "endless dataset", "generator function"],
)
def test_forms_of_representative_data(form, file):
    report = ko.export.to_tflite(sequential(rnn()), file, quantize="int8", representative_data=form(floats(7, 9)))
    assert 0 < report.error < 0.03


def test_a_float_export_that_disagrees_leaves_no_file(file):
    class TwoFaced(layers.Layer):
        def call(self, x):
            return x * (1 if tf.executing_eagerly() else 1.001)

    with pytest.raises(ExportError, match=r"differs from Keras by 0\.001.*when it is traced"):
        ko.export.to_tflite(sequential(rnn(), TwoFaced()), file)
    assert not list(file.parent.iterdir())


def test_nothing_is_overwritten_unasked(file):
    file.write_text("mine")
    with pytest.raises(FileExistsError):
        ko.export.to_tflite(sequential(rnn()), file)
    with pytest.raises(ExportError, match="past the tolerance"):
        ko.export.to_tflite(sequential(rnn()), file, quantize="float16", tolerance=1e-9, overwrite=True)
    assert file.read_text() == "mine"
    assert ko.export.to_tflite(sequential(rnn()), file, overwrite=True).size == file.stat().st_size


def diverged():
    model = sequential(rnn())
    model.weights[0].assign(model.weights[0] * np.nan)
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (None, {"quantize": "int4"}, "`quantize` must be"),
        (None, {"quantize": "int8"}, "needs `representative_data`"),
        (None, {"quantize": "int8", "representative_data": floats(2, 5) + np.inf}, "finite numbers"),
        (None, {"representative_data": np.zeros((2, 5, 4))}, r"shapes \[\(None, None, 3\)\]"),
        (None, {"representative_data": np.zeros((0, 5, 3))}, "at least one sequence"),
        (None, {"representative_data": "data.npy"}, "Expected `representative_data`"),
        (None, {"tolerance": np.nan}, "`tolerance` must be"),
        (lambda: keras.Sequential([rnn()]), {}, "built or trained"),
        (diverged, {}, "kernel' holds NaN"),
        (lambda: sequential(rnn(dtype="float64")), {}, "is float64"),
        (
            lambda: sequential(rnn(), layers.Lambda(lambda h: tf.math.bessel_i1e(h))),
            {},
            "no builtin operator for BesselI1e",
        ),
    ],
)
def test_refusals_name_the_cause(build, options, message, file):
    with pytest.raises(ExportError, match=message):
        ko.export.to_tflite(build() if build else sequential(rnn()), file, **options)
    assert not file.exists()
