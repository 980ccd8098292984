"""An export leaves the user's model, and their disk, as it found them."""

import errno
import functools
import subprocess
import sys
import threading
import time
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import SPELLINGS, array, assert_close, run_python
from keras import layers
from zoo import STREAMING, floats, rnn, run_tflite, sequential

import keras_ocrnn as ko
from keras_ocrnn.export import ExportError, StreamingRunner
from keras_ocrnn.rnn.traversal import all_layers


def snapshot(model):
    """Each attribute of each layer by identity, with the length of those that are lists, and all values."""
    values = [array(variable).tolist() for variable in model.variables]
    attributes = [
        {name: (id(value), isinstance(value, list) and len(value)) for name, value in vars(layer).items()}
        for layer in all_layers(model)
    ]
    return attributes, values


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_stateful_mixed_precision_model(spelling, tmp_path):
    layer = rnn(spelling, stateful=True, dropout=0.5, dtype="mixed_float16")
    model, x = sequential(layer, layers.Dense(2, dtype="mixed_float16"), batch_size=2), floats(2, 9)
    from_zero = model(x)
    before, state = snapshot(model), array(layer.states[0])
    ko.export.to_tflite(model, tmp_path / "whole.tflite")
    ko.export.to_tflite(model, tmp_path / "step.tflite", streaming=True)
    assert snapshot(model) == before
    assert np.array_equal(array(layer.states[0]), state)
    assert_close(StreamingRunner(tmp_path / "step.tflite").run(x)[:, -1], from_zero, 5e-3)


@pytest.mark.parametrize("name", ["nested", "subclassed"])
def test_another_thread_calls_the_model_meanwhile(name, tmp_path):
    model, x = STREAMING[name][0](), floats(2, 5)
    expected, done, seen = np.asarray(model(x)), threading.Event(), []
    before = snapshot(model)

    def serve():
        while not done.wait(0.02):
            try:
                seen.append(np.array_equal(model(x), expected))
            except Exception as error:
                seen.append(repr(error))

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        ko.export.to_tflite(model, tmp_path / "step.tflite", streaming=True)
        ko.export.to_saved_model(model, tmp_path / "served")
    finally:
        done.set()
        thread.join()
    assert set(seen) == {True}
    assert snapshot(model) == before
    assert_close(StreamingRunner(tmp_path / "step.tflite").run(x)[:, -1], expected)


def test_layers_that_a_model_reaches_indirectly_are_copied_too(tmp_path):
    class Roundabout(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [rnn(return_sequences=True) for _ in range(3)]
            self.closure = lambda x: self.stack[0](x)
            self.partial = functools.partial(self.stack[1], training=False)
            self.helper = types.SimpleNamespace(layer=self.stack[2])

        @tf.function
        def call(self, x):
            return self.helper.layer(self.partial(self.closure(x)))

    model, x = Roundabout(), floats(2, 7)
    expected, before = model(x), snapshot(model)
    assert_close(run_tflite(ko.export.to_tflite(model, tmp_path / "whole.tflite"), x), expected)
    assert_close(StreamingRunner(ko.export.to_tflite(model, tmp_path / "step.tflite", True).path).run(x), expected)
    assert snapshot(model) == before


def test_a_layer_that_was_never_called_is_not_built(tmp_path):
    class Lazy(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(2)

        def build(self, shape):
            pass

        def call(self, x):
            return self.head(x)

    model = Lazy()
    model.build((None, 3))
    with pytest.raises(ExportError, match="has no weights yet"):
        ko.export.to_tflite(model, tmp_path / "m.tflite")
    assert not model.weights


def test_everything_is_computed_on_the_first_cpu(tmp_path):
    """The second CPU stands for a GPU, on which TF32 would round W and the reference."""
    devices = set()

    class Watched(ko.OrRNNCell):
        def recurrent_matrix(self):
            matrix = super().recurrent_matrix()
            devices.add(matrix.device)
            return matrix

    with tf.device("CPU:1"):
        model = sequential(Watched(4))
        model(floats(1, 3))
        assert any(device.endswith("CPU:1") for device in devices)
        devices.clear()
        ko.export.to_tflite(model, tmp_path / "m.tflite")
        path = ko.export.to_saved_model(model, tmp_path / "served").path
    assert {device[-5:] for device in devices} == {"CPU:0"}
    loaded = tf.saved_model.load(path)
    functions = loaded.signatures["serving_default"].graph.as_graph_def().library.function
    assert {node.device for function in functions for node in function.node_def} == {""}


def test_a_disk_without_room_gives_a_plain_error_and_no_litter(tmp_path):
    script = """
import resource, keras, keras_ocrnn as ko
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(20_000)])
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for export, path in (ko.export.to_tflite, "new/model.tflite"), (ko.export.to_saved_model, "new/served"):
    try:
        export(model, path)
    except OSError as error:
        print(error.errno)
"""
    assert run_python(script, cwd=tmp_path).split() == [str(errno.EFBIG)] * 2
    assert not list(tmp_path.iterdir())


def test_sigterm_ends_the_process_and_leaves_no_litter(tmp_path):
    script = """
import keras, numpy, keras_ocrnn as ko
model = keras.Sequential([keras.Input((None, 3)), keras.layers.GRU(64)])
ko.export.to_saved_model(model, "new/served", True, numpy.ones((4, 2000, 3)))
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.rglob("saved_model.pb")):
            time.sleep(0.1)
        process.terminate()
    assert process.returncode == -15
    assert not list(tmp_path.iterdir())
