"""Where TensorFlow's graphs get kernels, and that no export does."""

import json
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import KINDS, SPELLINGS, assert_close, cell_of, lively, make, reference, run_python, small_model

import keras_ocrnn as ko

every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)
GPU = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
TARGETS = np.zeros((8, 6), "float32")


@pytest.fixture
def x(rng):
    return rng.normal(size=(8, 12, 3)).astype("float32")


@pytest.fixture
def hidden_gpu(monkeypatch):
    devices = [*tf.config.list_physical_devices(), GPU]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda: devices)


@pytest.fixture
def visible_gpu(hidden_gpu, monkeypatch):
    """As far as Keras and the layers can tell. Everything still runs on the CPU."""
    monkeypatch.setattr(tf.config, "get_visible_devices", tf.config.list_physical_devices)


@every_spelling
def test_your_own_function_is_portable_unless_you_ask(spelling, x, kernels_used):
    model = small_model(spelling)
    expected = reference(cell_of(model.layers[0]), x)[1]
    kernels_used.clear()
    assert_close(tf.function(model)(x), expected)
    assert_close(tf.function(model.predict_step)(x), expected)
    assert not kernels_used
    for xla in False, True:
        with ko.use_path("tuned"):
            assert_close(tf.function(model, jit_compile=xla)(x), expected)
        assert "RetractionForward" in kernels_used
        kernels_used.clear()


def test_your_own_function_stays_portable_inside_fit(x, kernels_used):
    class Wrapper(keras.Model):
        def __init__(self):
            super().__init__()
            self.layer = ko.OrRNN(6)

        @tf.function
        def call(self, x):
            return self.layer(x)

    class Tracing(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            tf.function(self.model.layer).get_concrete_function(x)

    model = Wrapper()
    model.layer.build(x.shape)
    model.compile("sgd", "mse")
    model.fit(x, TARGETS, callbacks=[Tracing()], verbose=0)
    assert not kernels_used


def test_a_gpu_gets_the_portable_path(x, kernels_used, visible_gpu):
    model = small_model("layer")
    assert np.isfinite(model.train_on_batch(x, TARGETS))
    assert not kernels_used


@pytest.mark.parametrize("length", [None, 12])
def test_a_hidden_gpu_changes_nothing(length, x, kernels_used, hidden_gpu):
    model = keras.Sequential([keras.Input((length, 3)), ko.OrRNN(6)])
    model.compile("sgd", "mse")
    model.train_on_batch(x, TARGETS)
    assert not model.jit_compile
    assert "RecurrenceBackward" in kernels_used


@pytest.mark.parametrize("layer", [ko.OrRNN, ko.OrRNNCell, ko.RotationRNN, ko.RotationStack])
def test_with_a_gpu_only_a_fixed_length_turns_xla_on(layer, visible_gpu):
    def uses_xla(*front, **options):
        model = keras.Sequential([*front, layer(6)])
        model.compile("sgd", "mse", **options)
        return model.jit_compile

    assert uses_xla(keras.Input((12, 3)))
    assert not uses_xla(keras.Input((None, 3)))
    assert not uses_xla()
    assert uses_xla(keras.Input((None, 3)), jit_compile=True)


@every_spelling
def test_on_a_gpu_no_product_with_w_is_left_to_tf32(spelling, x, visible_gpu):
    model = small_model(spelling)
    graph = tf.function(model).get_concrete_function(x).graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    in_float32 = [node for node in nodes if "MatMul" in node.op and node.attr["T"].type == tf.float32]
    assert len(in_float32) == (2 if spelling == "wrapped" else 1)  # The input's. Keras also takes a trial step.
    assert_close(model(x), reference(cell_of(model.layers[0]), x)[1])


def test_an_export_on_a_machine_with_a_gpu_has_no_float64(x, visible_gpu, tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    ko.export.to_tflite(small_model("layer"), tmp_path / "model.tflite", streaming=True)
    tensors = Interpreter(str(tmp_path / "model.tflite")).get_tensor_details()
    assert np.float64 not in {tensor["dtype"] for tensor in tensors}


@pytest.mark.parametrize("layer", [lambda: ko.OrRNN(4, "tanh", unroll=True), lambda: ko.RotationRNN(4)])
def test_inside_a_function_forward_mode_is_the_transpose_of_the_graph_s_gradient(layer, rng):
    """TensorFlow has no forward mode through a loop in a graph, so the loop is unrolled."""
    layer, (x, direction) = layer(), tf.constant(rng.normal(size=(2, 2, 3, 3)), "float32")
    layer.build(x.shape)

    @tf.function
    def both(x):
        with tf.autodiff.ForwardAccumulator(x, direction) as accumulator:
            forwards = tf.reduce_sum(layer(x))
        return accumulator.jvp(forwards), tf.reduce_sum(tf.gradients(layer(x), x)[0] * direction)

    with ko.use_path("tuned"):
        found, expected = both(x)
    assert abs(expected) > 1e-3
    assert_close(found, expected)


def test_a_gradient_may_come_without_a_shape(x):
    layer = make("layer", 6)
    layer.build(x.shape)

    def gradient(upstream):
        with tf.GradientTape() as tape:
            y = layer(x)
        return tape.gradient(y, layer.cell.kernel, upstream)

    with ko.use_path("tuned"):
        assert_close(tf.function(gradient, [tf.TensorSpec(None)])(TARGETS + 1), gradient(tf.ones((8, 6))))


def test_a_shape_unknown_when_traced_is_still_checked(x):
    layer = make("layer", 6)
    layer.build(x.shape)
    with ko.use_path("tuned"):
        specs = [tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, 6))]
        function = tf.function(lambda x, h: layer(x, initial_state=h)).get_concrete_function(*specs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`initial_state` to have shape"):
        function(tf.constant(x), tf.zeros((2, 6)))


def test_stock_export_after_training_runs_without_this_package(x, tmp_path):
    layers = [
        make(spelling, 6, kind, return_sequences=True, **lively(6))
        for spelling, kind in zip(SPELLINGS, KINDS, strict=True)
    ]
    model = keras.Sequential([keras.Input((None, 3)), *layers])
    model.compile("adam", "mse")
    model.fit(x, np.zeros((8, 12, 6)), verbose=0)
    expected = model.predict(x, verbose=0)
    model.export(tmp_path / "model", verbose=False)
    np.save(tmp_path / "x.npy", x)
    script = """
import sys
sys.modules["keras_ocrnn"] = None
import numpy, tensorflow as tf
loaded = tf.saved_model.load("model")
print(loaded.serve(numpy.load("x.npy")).numpy().tolist())
"""
    assert_close(np.array(json.loads(run_python(script, cwd=tmp_path))), expected)
    assert b"KerasOcrnn" not in (tmp_path / "model" / "saved_model.pb").read_bytes()


@every_spelling
def test_mirrored_strategy_trains_to_the_same_weights(spelling, x, kernels_used, two_devices):
    single = small_model(spelling)
    with two_devices.scope():
        mirrored = small_model(spelling)
    mirrored.set_weights(single.get_weights())
    for model in single, mirrored:
        kernels_used.clear()
        model.fit(x, np.zeros((8, 6)), batch_size=4, shuffle=False, verbose=0)
    assert "RetractionBackward" in kernels_used
    assert_close(mirrored.get_weights(), single.get_weights())


def test_use_path_reaches_the_threads_of_a_strategy(x, kernels_used, two_devices):
    with two_devices.scope():
        model = small_model("layer")
    with ko.use_path("portable"):
        model.predict(x, verbose=0)
    assert not kernels_used
    with ko.use_path("tuned"):
        tf.function(lambda: two_devices.run(model, (x,)))()
    assert kernels_used.count("RecurrenceForward") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc.")
def test_training_stores_the_states_once():
    script = """
import re, keras, numpy as np, keras_ocrnn as ko
model = keras.Sequential([keras.Input((None, 1)), ko.OrRNN(64)])
model.compile("adam", "mse")
def peak(length):
    model.fit(np.zeros((128, length, 1), "float32"), np.zeros((128, 64)), batch_size=64, verbose=0)
    return int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) * 1024
peak(5), peak(6)
before = peak(7)
print((peak(20000) - before) / (64 * 20000 * 64 * 4))
"""
    assert 0.8 < float(run_python(script)) < 1.5
