"""Plain C on this machine: compiled strictly, run under the sanitiser, and held to Keras."""

import ctypes
import re
import shutil
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from firmware import STRICT, WARNINGS, Step, needs_compiler, on_host
from helpers import assert_close, stirred
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from zoo import SMALL, STREAMING, assert_stream_is_close, floats, rnn, rotations, sequential, several, waves

import keras_ocrnn as ko
from keras_ocrnn.export import ExportError
from keras_ocrnn.export.c.loops import Nest

pytestmark = needs_compiler
TOLERANCES = {None: 1e-4, "int8": 0.05}


def from_waves(*stack):
    return lambda: sequential(*(layer() for layer in stack), layers.Dense(3), shape=(1024,))


def spectrogram():
    stack = [
        layers.Reshape((-1, 3, 1)),
        layers.Conv2D(4, 3, padding="same", activation="relu"),
        layers.DepthwiseConv2D((2, 3), depth_multiplier=2, padding="same"),
        layers.Conv2D(4, (1, 2), groups=2),
        layers.ConvLSTM1D(2, 2, padding="same", return_sequences=True),
    ]
    return stirred(sequential(*stack, layers.Reshape((-1, 4))), 0.1)


MODELS = SMALL | {
    **{name: STREAMING[name] for name in ("rotations", "masked", "tokens", "nested", "time distributed")},
    "2D": (spectrogram, floats),
    "long hop": (
        lambda: rotations(rnn(return_sequences=True), layers.AveragePooling1D(5), layers.UpSampling1D(2)),
        floats,
    ),
    "frames": (from_waves(lambda: ko.MFCC(8000, 8, 128, 64, 12, causal=True), lambda: ko.RotationStack(8)), waves),
    "whole clips": (from_waves(lambda: ko.VoiceFeatures(8000), lambda: layers.Rescaling(0.05), rnn), waves),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "net.c"


@pytest.mark.parametrize("quantize", TOLERANCES)
@pytest.mark.parametrize("name", MODELS)
def test_it_equals_keras(name, quantize, file):
    build, inputs = MODELS[name]
    model, x = build(), inputs(3, 30)
    report = ko.export.to_c(model, file, quantize, inputs(16, 30))
    assert 0 < report.error < TOLERANCES[quantize]
    assert_stream_is_close(on_host(file, x), model(x), TOLERANCES[quantize], report.delay)


def _per_step_operations(x):
    """Those of the first list have an integer form."""
    rows, positive = ops.reshape(x, (-1, 12, 2, 3)), ops.abs(x) + 0.5
    narrow = [
        *(layers.Activation(name)(x) for name in ("leaky_relu", "hard_silu", "softmax", "relu6", "silu")),
        *(ops.reshape(f(rows, axis=3), (-1, 12, 2)) for f in (ops.min, ops.sum, ops.mean)),
        ops.cumsum(x, -1),
        ops.flip(x, -1) * ops.tile(x[..., :2], (1, 1, 3)),
        ops.pad(x, [(0, 0), (0, 0), (2, 1)], "reflect"),
        ops.reshape(ops.matmul(rows, ops.transpose(rows, (0, 1, 3, 2))), (-1, 12, 4)),
        ops.take(x, [5, 0, 0, 3, 1], axis=-1),
    ]
    wide = [
        *(layers.Activation(name)(x) for name in ("elu", "gelu", "selu", "softplus", "log_softmax")),
        keras.activations.gelu(x - 0.2, approximate=True),
        *(f(positive) for f in (ops.sqrt, ops.rsqrt, ops.log, ops.sin, ops.cos, ops.square)),
        ops.power(positive, x) / positive,
        ops.prod(x, -1, keepdims=True),
        layers.UnitNormalization()(x),
    ]
    return narrow + wide


def _jumping_operations(x):
    flags = ops.logical_or(ops.logical_and(x >= 0.2, x <= 0.7), ops.logical_not(x > -1))
    return [
        *(f(3 * x) for f in (ops.floor, ops.ceil, ops.round, ops.sign)),
        ops.mod(x, 0.3),
        layers.Lambda(lambda x: tf.one_hot(tf.argmax(x, -1), 6) - tf.one_hot(tf.argmin(x, -1), 6))(x),
        ops.cast(ops.cast(4 * x, "int32") // 3 % 2, "float32"),
        *(ops.cast(f(flags, -1, keepdims=True), "float32") for f in (ops.any, ops.all)),
    ]


@pytest.mark.parametrize("quantize", TOLERANCES)
def test_the_operations_of_a_layer_without_a_rule(quantize, file, rng):
    inputs = keras.Input((12, 3))
    x = layers.Dense(6)(inputs)
    parts = _per_step_operations(x) + ([] if quantize else _jumping_operations(x))
    model, data = keras.Model(inputs, ops.concatenate(parts, -1)), rng.normal(0, 0.7, (32, 12, 3)).astype("float32")
    ko.export.to_c(model, file, quantize, data)
    ends = np.cumsum([part.shape[-1] for part in parts])[:-1]
    found, expected = (np.split(y, ends, -1) for y in (on_host(file, data), np.asarray(model(data))))
    assert_close(found, expected, TOLERANCES[quantize])


@pytest.mark.parametrize("name", ["stack", "beside LSTM", "convolutions", "tokens"])
def test_no_input_overflows_an_integer_or_leaves_an_array(name, file, rng):
    model, x = MODELS[name][0](), MODELS[name][1](16, 30)
    ko.export.to_c(model, file, "int8", x)
    wild = rng.choice([0, 1e-30, 1, 1e3, 3e38, np.inf, np.nan], (8, 320, *x.shape[2:]))
    wild[:4] = 1e6  # At their ends for long, the states come closest to their bounds.
    assert np.isfinite(on_host(file, wild * rng.choice([-1, 1], (8, 1, *x.shape[2:])))).all()


def test_a_row_too_long_for_32_bits_is_summed_in_parts(file):
    model = sequential(layers.Flatten(), layers.Dense(2, kernel_initializer="ones"), shape=(700, 3))
    x = np.ones((2, 700, 3), "float32") * np.array([0.999, -0.5], "float32")[:, None, None]
    ko.export.to_c(model, file, "int8", x)
    assert_close(on_host(file, 1.9 * x)[:, -1], model(1.9 * x), 1e-3)


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 1e-5), ("int8", 0.01)])
def test_a_mean_is_right_at_every_step_and_forgets_a_spike(quantize, tolerance, file, rng):
    model = sequential(layers.Dense(2), layers.GlobalAveragePooling1D(), shape=(50, 3))
    x = (1 + rng.normal(size=(1, 20_000, 3))).astype("float32")
    report = ko.export.to_c(model, file, quantize, x.reshape(-1, 50, 3)[:40])
    steps = np.asarray(model.layers[0](x))[0].astype(float)
    expected = np.array([steps[max(t - 49, 0) : t + 1].mean(0) for t in range(20_000)])
    x[0, 200] = 1e12
    found = on_host(file, x)[0]
    assert_close([found[:200], found[300:]], [expected[:200], expected[300:]], tolerance)
    assert report.ram < (150 if quantize else 450) + 50  # One copy of the window.


def test_several_inputs_and_outputs_are_arguments_by_name(file):
    model, inputs = several(), [floats(1, 9), np.array([[0.5, -1]], "float32")]
    report = ko.export.to_c(model, file)
    signature = "const float *input_signal, const float *input_1, float *output_0, float *output_label);"
    assert signature in file.with_suffix(".h").read_text()
    subprocess.run(["gcc", *STRICT, "-shared", "-fPIC", file, "-o", file.with_suffix(".so")], check=True)
    library, state = ctypes.CDLL(str(file.with_suffix(".so"))), np.zeros(report.ram, "uint8")
    value, label = np.zeros(1, "float32"), np.zeros(2, "float32")
    for reading in inputs[0][0]:
        library.net_step(state.ctypes, reading.ctypes, inputs[1].ctypes, value.ctypes, label.ctypes)
    values, labels = model(inputs)
    assert_close([value, label], [values[0, -1], labels[0]])


@pytest.mark.parametrize("compiler", ["g++", "clang"])
def test_other_compilers_take_it(compiler, file):
    if not shutil.which(compiler):
        pytest.skip(f"Needs {compiler}.")
    model, x = SMALL["stack"][0](), floats(8, 20)
    ko.export.to_c(model, file, "int8", x)
    options = ["-std=c++11", *WARNINGS] if compiler == "g++" else STRICT
    assert_close(on_host(file, x, compiler, options)[:, -1], model(x), 0.05)
    if compiler == "g++":  # As Arduino does it: the sketch is C++, and the model is C.
        subprocess.run(["gcc", "-c", file.name], cwd=file.parent, check=True)
        subprocess.run(["g++", "main.c", "net.o", "-o", "sketch"], cwd=file.parent, check=True)


def test_names_from_the_model_stay_harmless(tmp_path):
    names = ['*\\\n#error "x"', "int", "??= é", "product_4x3(", "INLINE larger", "9" * 500]
    inputs = x = keras.Input((None, 3), name="state")
    for name in names:
        x = layers.Dense(4, name=name)(x)
    model = keras.Model(inputs, {"*\\ static": x, "for": layers.GRU(2, name="floats")(x)})
    path = ko.export.to_c(model, tmp_path / "My net-2.c").path
    subprocess.run(["gcc", *STRICT, "-c", path, "-o", tmp_path / "net.o"], check=True)
    text = path.read_text() + path.with_suffix(".h").read_text()
    assert text.isascii()
    assert not re.search(r"#error|\?\?|\\", text)
    assert "void My_net_2_reset(My_net_2_state *state);" in text


def test_without_a_compiler_the_report_says_so(file, monkeypatch, tmp_path):
    model, x = sequential(rnn(memory="lossless")), floats(4, 20)
    checked = ko.export.to_c(model, file, "int8", x)
    text = file.read_text()
    (tmp_path / "cc").write_text("#!/bin/sh\nexit 1\n")  # As on a Mac without Xcode.
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    unchecked = ko.export.to_c(model, file, "int8", x, overwrite=True)
    assert (unchecked.error, unchecked.code, file.read_text()) == (None, None, text)
    assert ("not run" in str(unchecked), "not run" in str(checked)) == (True, False)
    assert unchecked.flash == checked.flash - (checked.code or 0)
    assert Step(file).macros["reset_after"] == unchecked.reset_after >= 20


@pytest.mark.parametrize(
    ("layer", "name", "options", "message"),
    [
        (rnn, "net.h", {}, "must end in `.c`"),
        (rnn, "2nd.c", {}, "start with a letter"),
        (rnn, 'a"b.c', {}, "start with a letter"),
        (rnn, "Math.c", {}, "hide C's own"),
        (rnn, "net.c", {"quantize": "dynamic"}, "must be None or one of"),
        (rnn, "net.c", {"quantize": "int8"}, "needs `representative_data`"),
        (rnn, "net.c", {"integer_io": True}, "needs `quantize"),
        (rnn, "net.c", {"quantize": "int8", "representative_data": floats(4, 9), "tolerance": 1e-5}, "`quantize=None`"),
        (lambda: layers.Bidirectional(rnn()), "net.c", {}, "backwards"),
        (lambda: layers.Dense(2**20 + 1), "net.c", {}, "at most 4,194,304"),
        (lambda: layers.Lambda(lambda x: ops.top_k(x, 2)[0], name="best"), "net.c", {}, "'best'.*TOPK_V2"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(layer, name, options, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        ko.export.to_c(sequential(layer()), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("existing", ["net.c", "net.h"])
def test_neither_file_is_overwritten_unasked(existing, file, tmp_path):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(FileExistsError):
        ko.export.to_c(sequential(rnn()), file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 999))
def test_loops_visit_the_places_of_any_view(shape, seed):
    rng, whole = np.random.default_rng(seed), np.arange(np.prod(shape)).reshape(shape)
    patterns = [
        whole,
        np.flip(whole, -1) + 3,
        whole.transpose(rng.permutation(len(shape))),
        rng.permutation(whole.size),
    ]
    tables = {}

    def table(places):
        tables[f"table{len(tables)}"] = places
        return list(tables)[-1]

    nest = Nest([pattern.ravel() for pattern in patterns], table)
    names, rounds = [c.name for c in nest.counters], list(np.ndindex(*(c.rounds for c in nest.counters)))
    for pattern in patterns:
        text = nest.place(pattern.ravel())
        assert [eval(text, tables | dict(zip(names, at, strict=True))) for at in rounds] == pattern.ravel().tolist()
