"""How each kind of layer streams. test_random_models.py has them in combination."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close
from keras import layers, ops
from zoo import floats, rnn, sequential

import keras_ocrnn as ko
from keras_ocrnn.export import ExportError, StreamingRunner


@pytest.fixture
def file(tmp_path):
    return tmp_path / "step.tflite"


@pytest.mark.parametrize(
    ("front", "hop", "delay"),
    [
        (lambda: [layers.Conv1D(4, 5, activation="relu"), layers.MaxPooling1D(2)], 2, 0),
        (lambda: [layers.Conv1D(4, 2, strides=4)], 4, 0),
        (lambda: [layers.Conv1D(4, 5, strides=2, padding="causal")], 2, 0),
        (lambda: [layers.Conv1D(6, 3, padding="same", dilation_rate=3, groups=3)], 1, 3),
        (lambda: [layers.SeparableConv1D(4, 4, padding="same"), layers.DepthwiseConv1D(3, 2, "same", 2)], 2, 4),
        (lambda: [layers.Dense(3, bias_initializer="ones"), layers.ZeroPadding1D((4, 0)), layers.Conv1D(4, 5)], 1, 0),
        (lambda: [layers.ZeroPadding1D((2, 1))], 1, 3),
        (
            lambda: [layers.Rescaling(1, -5), layers.MaxPooling1D(5, 1, "same"), layers.AveragePooling1D(3, 1, "same")],
            1,
            3,
        ),
        (lambda: [layers.Reshape((18, 4))], 4, 0),
        (lambda: [layers.Lambda(lambda x: tf.reshape(x, (-1, 12, 6)))], 2, 0),
    ],
)
def test_a_front_end_gives_keras_s_steps_after_its_delay(front, hop, delay, file):
    model, x = sequential(*front(), rnn(return_sequences=True), shape=(24, 3)), floats(2, 24)
    report, expected = ko.export.to_tflite(model, file, streaming=True), model(x)
    found = StreamingRunner(file).run(x)
    assert (report.hop, report.delay) == (hop, delay)
    assert found.shape[1] == expected.shape[1] - delay // hop
    assert_close(found, expected[:, : found.shape[1]])


@pytest.mark.parametrize(
    ("summary", "reduce"),
    [
        (layers.GlobalAveragePooling1D, np.mean),
        (layers.GlobalMaxPooling1D, np.max),
        (lambda: lambda x: ops.mean(x, 1), np.mean),
        (lambda: layers.Lambda(lambda x: tf.reduce_max(x, -2)), np.max),
        (lambda: lambda x: x[:, -1], lambda steps, axis: steps[:, -1]),
    ],
)
def test_a_summary_covers_the_last_window(summary, reduce, file):
    inputs, x = keras.Input((None, 3)), floats(2, 60)
    steps = rnn(return_sequences=True)(layers.Conv1D(4, 3)(inputs)) - 9
    ko.export.to_tflite(keras.Model(inputs, summary()(steps)), file, streaming=True, window=12)
    steps, found = np.asarray(keras.Model(inputs, steps)(x)), StreamingRunner(file).run(x)
    # Twelve steps of input give the convolution ten.
    assert_close(found, np.stack([reduce(steps[:, max(t - 10, 0) : t], 1) for t in range(1, 59)], 1))


def test_the_window_of_a_mean_holds_the_outputs_of_the_head_behind_it(file):
    head = layers.Dropout(0.5), layers.Dense(2, "softmax", bias_initializer="random_normal")
    stack = layers.Masking(), rnn(units=16, return_sequences=True), layers.GlobalAveragePooling1D(), *head
    model, x = sequential(*stack, shape=(20, 3)), floats(2, 20)
    assert (None, 19, 2) in ko.export.to_tflite(model, file, streaming=True).inputs.values()
    assert_close(StreamingRunner(file).run(x)[:, -1], model(x))


@pytest.mark.parametrize("summary", [layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D])
def test_a_network_on_spectrograms_has_time_as_its_height(summary, rng, file):
    stack = layers.Conv2D(4, (5, 4), 2, "same"), layers.DepthwiseConv2D(3, padding="same"), layers.MaxPooling2D((1, 2))
    body = sequential(*stack, layers.SeparableConv2D(3, 2), layers.AveragePooling2D(2), shape=(None, 19, 1))
    model, x = sequential(body, summary(), shape=(None, 19, 1)), rng.normal(size=(2, 40, 19, 1)).astype("float32")
    assert ko.export.to_tflite(model, file, True, representative_data=x).delay == 4
    assert_close(StreamingRunner(file).run(x)[:, -1], summary()(body(x)[:, :-1]))


def test_flatten_answers_at_the_model_s_length_though_that_is_no_whole_number_of_hops(file):
    model = sequential(layers.Conv1D(4, 3), layers.MaxPooling1D(4), layers.Flatten(), layers.Dense(2), shape=(30, 3))
    report, x = ko.export.to_tflite(model, file, streaming=True), floats(2, 38)
    assert (report.lead, report.warm_up, report.window) == (2, 30, 30)
    assert_close(StreamingRunner(file).run(x), np.stack([model(x[:, t : t + 30]) for t in (0, 4, 8)], 1))
    with pytest.raises(ExportError, match="the model's own length"):
        ko.export.to_tflite(model, file, streaming=True, window=60, overwrite=True)


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.convolution, self.recurrence = layers.Conv1D(3, 3, padding="same"), rnn(units=3, return_sequences=True)

    def call(self, x, training):
        return x + ops.tanh(self.recurrence(self.convolution(x), training=training))


class BlockInTensorFlow(Block):
    def call(self, x):
        return tf.nn.tanh(self.recurrence(x))


def test_a_block_of_the_user_s_is_opened_and_its_skip_waits_for_the_other_branch(file):
    inputs, block, x = keras.Input((None, 3)), Block(), floats(2, 20)
    model = keras.Model(inputs, block(block(inputs, training=False), training=False))
    assert ko.export.to_tflite(model, file, streaming=True).delay == 2
    assert_close(StreamingRunner(file).run(x), model(x)[:, :-2])


def test_a_block_that_cannot_be_opened_exports_whole(file):
    model = sequential(BlockInTensorFlow())
    with pytest.raises(ExportError, match=r"BlockInTensorFlow.*`keras.ops` alone"):
        ko.export.to_tflite(model, file, streaming=True)
    assert ko.export.to_tflite(model, file).error < 1e-5


def test_a_nested_model_that_is_not_the_sum_of_its_layers_is_refused(file):
    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, sequential(layers.BatchNormalization(), rnn())(inputs, training=True))
    with pytest.raises(ExportError, match="training=True"):
        ko.export.to_tflite(model, file, streaming=True)


def test_what_follows_a_summary_runs_whole_at_each_call(file):
    model, x = sequential(rnn(), layers.RepeatVector(4), rnn(return_sequences=True)), floats(2, 9)
    ko.export.to_tflite(model, file, streaming=True)
    assert_close(StreamingRunner(file).run(x)[:, 4], model(x[:, :5]))


class WeeklyDifference(layers.Layer):
    def call(self, x):
        return x - tf.pad(x, [(0, 0), (168, 0), (0, 0)])[:, :-168]

    def compute_output_shape(self, shape):
        return shape


class RunningSum(layers.Layer):
    def call(self, x):
        return ops.cumsum(x, 1)


class Range(layers.Layer):
    def call(self, x):
        return ops.max(x, 1) - ops.min(x, 1)


def test_a_long_lag_is_refused_by_name_and_streams_with_a_rule(file):
    weekly = type("Weekly", (WeeklyDifference,), {})
    model, x = sequential(weekly(), rnn(return_sequences=True)), floats(1, 500)
    with pytest.raises(ExportError, match=r"\(Weekly\) cannot stream: its operation Pad.*register_rule"):
        ko.export.to_tflite(model, file, streaming=True)

    def register(lag):
        step = ko.export.Sliding(lambda x: x[:, lag:] - x[:, :-lag], span=lag + 1, padding=(lag, 0))
        ko.export.register_rule(weekly)(lambda layer, shape: step)

    register(167)
    with pytest.raises(ExportError, match=r"on a stream of .* rule that is registered for `Weekly`"):
        ko.export.to_tflite(model, file, streaming=True)
    register(168)
    ko.export.to_tflite(model, file, streaming=True)
    assert_close(StreamingRunner(file).run(x), model(x))


def test_rules_for_a_state_and_for_a_window(file):
    @ko.export.register_rule(RunningSum)
    def running_sum(layer, shape):
        return ko.export.Recurrent(lambda x, state: (x + state[0], [x + state[0]]), [shape[2:]])

    ko.export.register_rule(Range)(lambda layer, shape: ko.export.Windowed())
    model, x = sequential(layers.Conv1D(2, 3), RunningSum(), Range(), shape=(20, 3)), floats(2, 20)
    report = ko.export.to_tflite(model, file, streaming=True)
    assert_close(StreamingRunner(file).run(x)[:, 0], model(x))
    assert report.reset_after == 20


def test_a_rule_must_be_for_a_layer_and_give_a_step(file):
    with pytest.raises(TypeError, match="class of Keras layers"):
        ko.export.register_rule(RunningSum())
    kind = type("Own", (RunningSum,), {})
    ko.export.register_rule(kind)(lambda layer, shape: None)
    with pytest.raises(ExportError, match="its rule must return"):
        ko.export.to_tflite(sequential(kind()), file, streaming=True)


def test_an_unknown_layer_is_judged_with_the_mask_that_it_gets(file):
    class CountsLiveSteps(layers.Layer):
        def call(self, x, mask=None):
            return x if mask is None else x / ops.cumsum(ops.cast(mask, x.dtype) + 1, 1)[..., None]

    with pytest.raises(ExportError, match="its operation Cumsum"):
        ko.export.to_tflite(sequential(layers.Masking(), CountsLiveSteps()), file, streaming=True)
    model, x = sequential(layers.Masking(), layers.Lambda(lambda x: ops.mean(x, 1)), shape=(9, 3)), floats(2, 9)
    ko.export.to_tflite(model, file, streaming=True)
    assert_close(StreamingRunner(file).run(x)[:, -1], x.mean(1))


def test_a_subclass_with_a_call_of_its_own_does_not_inherit_the_rule(file):
    class Centred(layers.Conv1D):
        def call(self, x):
            return super().call(x - ops.mean(x, 1, keepdims=True))

    with pytest.raises(ExportError, match=r"\(Centred\) cannot stream: its operation Mean"):
        ko.export.to_tflite(sequential(Centred(2, 3), rnn()), file, streaming=True)
