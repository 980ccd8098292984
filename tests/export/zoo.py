"""Models of every shape that export must handle, each with a way to make its input."""

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import assert_close, lively, make, stirred
from keras import layers

import keras_ocrnn as ko


def rnn(spelling="layer", units=6, kind="or", **options):
    return make(spelling, units, kind, **lively(units) | options)


def sequential(*stack, shape=(None, 3), **options):
    return keras.Sequential([keras.Input(shape, **options), *stack])


def floats(batch, length):
    x = np.random.default_rng(length).normal(size=(batch, length, 3)).astype("float32")
    x[::2, length // 2 :: 2] = x[1:2, 0] = 0
    return x


def tokens(batch, length):
    return np.random.default_rng(length).integers(5, size=(batch, length)).astype("int32")


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = rnn("wrapped", return_sequences=True), rnn("bare"), layers.Dense(2)

    def call(self, x):
        return self.head(self.second(self.first(x)))


def subclassed():
    model = Subclassed()
    model(floats(2, 5))
    return model


def several():
    signal, extra = keras.Input((None, 3), name="signal"), keras.Input((2,))
    outputs, state = rnn(return_sequences=True, return_state=True)(signal)
    label = layers.Dense(2, name="label")(layers.Concatenate()([state, extra]))
    return keras.Model([signal, extra], [layers.Dense(1)(outputs), label])


def given_state():
    signal, state = keras.Input((None, 3)), keras.Input((6,))
    outputs = rnn(return_sequences=True, name="decoder")(layers.Masking()(signal), initial_state=state)
    return keras.Model({"signal": signal, "start": state}, outputs)


def shared():
    inputs, layer = keras.Input((None, 3)), rnn(units=3, return_sequences=True)
    return keras.Model(inputs, layer(layer(inputs) + inputs))


def rotations(*stack):
    """A model whose weights and running statistics have left their first values."""
    model = stirred(sequential(*stack), 0.03)
    model(floats(8, 30), training=True)
    return model


STREAMING = {
    "rotations": (
        lambda: rotations(
            ko.RotationRNN(4, return_sequences=True),
            ko.RotationStack(6, 2, return_sequences=True),
            layers.RNN(ko.RotationRNNCell(4), return_sequences=True),
            ko.RotationRNNCell(2, use_bias=False),
        ),
        floats,
    ),
    "layer": (lambda: sequential(rnn(), layers.Dense(4)), floats),
    "spellings": (
        lambda: sequential(
            rnn("bare", 5, "pd", return_sequences=True),
            rnn("wrapped", 1, "sco", return_sequences=True),
            rnn(dropout=0.5, recurrent_dropout=0.5, return_sequences=True),
            layers.Dense(2),
        ),
        floats,
    ),
    "masked": (lambda: sequential(layers.Masking(), rnn(return_sequences=True), rnn("wrapped", dropout=0.5)), floats),
    "tokens": (
        lambda: sequential(layers.Embedding(5, 4, mask_zero=True), rnn("bare"), shape=(None,), dtype="int32"),
        tokens,
    ),
    "stacked cells": (
        lambda: sequential(layers.RNN([ko.OrRNNCell(5), layers.GRUCell(4)], return_sequences=True)),
        floats,
    ),
    "beside LSTM": (
        lambda: sequential(layers.LSTM(4, return_sequences=True), rnn(activation="tanh"), layers.Dense(3, "softmax")),
        floats,
    ),
    "causal convolution": (
        lambda: sequential(
            layers.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="relu"),
            layers.BatchNormalization(),
            rnn(),
        ),
        floats,
    ),
    "nested": (
        lambda: sequential(
            sequential(rnn(units=3, return_sequences=True)), layers.LayerNormalization(), sequential(rnn("wrapped"))
        ),
        floats,
    ),
    "time distributed": (
        lambda: sequential(
            layers.TimeDistributed(sequential(layers.Reshape((3, 1)), rnn(go_backwards=True), shape=(3,))), rnn()
        ),
        floats,
    ),
    "every role": (lambda: sequential(ko.OrRNN(17, return_sequences=True), layers.Dense(2)), floats),
    "lossless": (
        lambda: sequential(rnn(units=5, memory="lossless", return_sequences=True), rnn("wrapped", memory="lossless")),
        floats,
    ),
    "positive bias": (
        lambda: sequential(rnn(memory="lossless", bias_initializer=keras.initializers.RandomUniform(-0.2, 0.2))),
        floats,
    ),
    "subclassed": (subclassed, floats),
    "shared": (shared, floats),
    "several": (several, lambda batch, length: [floats(batch, length), np.ones((batch, 2), "float32")]),
}
WHOLE = STREAMING | {
    "masked rotations": (
        lambda: rotations(
            layers.Masking(), ko.RotationRNN(4, return_sequences=True, go_backwards=True), ko.RotationStack(6, 2)
        ),
        floats,
    ),
    "bidirectional": (
        lambda: sequential(
            layers.Masking(), layers.Bidirectional(rnn(return_sequences=True)), layers.Bidirectional(rnn("wrapped"))
        ),
        floats,
    ),
    "convolution": (
        lambda: sequential(
            layers.Conv1D(4, 3, padding="same"),
            layers.MaxPooling1D(padding="same"),
            rnn(return_sequences=True),
            layers.GlobalAveragePooling1D(),
        ),
        floats,
    ),
    "given state": (
        given_state,
        lambda batch, length: {"signal": floats(batch, length), "start": np.ones((batch, 6), "float32")},
    ),
}


def waves(batch, length):
    return np.random.default_rng(length).normal(size=(batch, 1024)).astype("float32")


def _convolutions():
    stack = [
        layers.Normalization(mean=1.0, variance=4.0),
        layers.Conv1D(8, 5, padding="causal", activation="relu6"),
        layers.MaxPooling1D(2),
        layers.SeparableConv1D(8, 3, dilation_rate=2),
        layers.PReLU(keras.initializers.RandomNormal(0, 0.5), shared_axes=[1]),
        layers.AveragePooling1D(3, 2),
        ko.OrRNN(8, return_sequences=True),
        layers.GlobalMaxPooling1D(),
    ]
    return sequential(*stack, layers.Dense(3), shape=(64, 3))


# The models that people put on a microcontroller. All have a form without any float.
SMALL = {
    "stack": (lambda: rotations(ko.RotationStack(8), layers.Dense(3, "softmax")), floats),
    "masked stack": (lambda: rotations(layers.Masking(), ko.RotationStack(8), layers.Dense(3)), floats),
    "GRU": (lambda: stirred(sequential(layers.GRU(18), layers.Dense(3)), 0.1), floats),
    "convolutions": (_convolutions, lambda batch, length: floats(batch, 64)),
    "padded": (
        lambda: sequential(
            layers.Conv1D(4, 3, padding="same"),
            layers.AveragePooling1D(5, 1, "same"),
            layers.MaxPooling1D(3, 1, "same"),
        ),
        floats,
    ),
    "flat": (
        lambda: sequential(layers.Conv1D(8, 4, strides=4), layers.Flatten(), layers.Dense(3), shape=(64, 3)),
        lambda batch, length: floats(batch, 64),
    ),
    **{name: STREAMING[name] for name in ("every role", "lossless", "beside LSTM", "shared")},
}


def assert_stream_is_close(found, expected, tolerance, delay=0):
    """`found` has every step. A sequence must lack only its delay, and a summary must be the last."""
    expected = np.asarray(expected)
    if expected.ndim > 2:
        expected = expected[:, : expected.shape[1] - delay].reshape(len(expected), -1, found.shape[-1])
    assert_close(found if expected.ndim > 2 else found[:, -1], expected, tolerance)


def older_interpreter(**options):
    """TensorFlow's own, which plans its memory as LiteRT did before 2.5. Devices keep such runtimes for years."""
    without_delegate = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return tf.lite.Interpreter(**options | {"experimental_op_resolver_type": without_delegate})


def by_name(report, inputs):
    return dict(zip(report.inputs, keras.tree.flatten(inputs), strict=True))


def run_tflite(report, inputs):
    outputs = Interpreter(model_path=str(report.path)).get_signature_runner()(**by_name(report, inputs))
    return [outputs[name] for name in report.outputs]
