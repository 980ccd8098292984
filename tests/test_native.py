"""The kernels' memory and threads, and the ways by which TensorFlow calls them."""

import contextlib
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, gradients, run_python, stirred

import keras_ocrnn as ko
from keras_ocrnn.native import seam

pytestmark = pytest.mark.tensorflow
only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere there are no custom operations.")
every_layer = pytest.mark.parametrize("kind", [ko.RotationStack, ko.RotationRNN, ko.OrRNN])


@pytest.fixture(params=[pytest.param("custom operation", marks=only_on_linux), "callback"])
def way_in(request, monkeypatch):
    monkeypatch.setattr(seam.backend(), "_HAS_CUSTOM_OPS", request.param == "custom operation")
    return request.param


@pytest.fixture
def allow_threads(monkeypatch):
    return lambda count: monkeypatch.setattr(seam.backend(), "threads", lambda: count)


@pytest.fixture
def long_batch(rng):
    """Enough work for five threads."""
    return rng.normal(size=(11, 5000, 3)).astype("float32")


def built(kind, **options):
    layer = kind(20, dropout=0, **options)
    layer.build((None, None, 3))
    return stirred(layer, 0.05)


def traced(function, *shapes, mask_shape=None):
    specs = [tf.TensorSpec(shape) for shape in shapes] + ([tf.TensorSpec(mask_shape, "bool")] if mask_shape else [])
    with ko.use_path("tuned"):
        return tf.function(function).get_concrete_function(*specs)


def test_memory_is_used_again_only_once_every_view_is_gone():
    from keras_ocrnn.native.recycling import recycled

    gc.collect()
    first = recycled(1234, 567)
    address, view = first.ctypes.data, first.T[3:].view("int32")
    del first
    second = recycled(1234, 567)
    assert not np.shares_memory(second, view)
    del view
    assert recycled(567, 1234).ctypes.data == address
    assert address % 64 == 0


@every_layer
@pytest.mark.parametrize(("sequences", "training"), [(False, True), (True, True), (False, False)])
def test_a_graph_on_five_threads_equals_an_eager_call_on_one(kind, sequences, training, way_in, allow_threads, rng):
    x, mask = rng.normal(size=(11, 1500, 3)).astype("float32"), rng.random((11, 1500)) < 0.8
    layer = built(kind, return_sequences=sequences)
    weights = layer.get_weights()

    def results(x, mask):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, mask=mask, training=training)
            loss = tf.reduce_sum(tf.sin(y))
        return [y, *tape.gradient(loss, [x, *layer.trainable_weights])]

    allow_threads(5)
    function = traced(results, (None, None, 3), mask_shape=(None, None))
    assert ("PyFuncStateless" in {op.type for op in function.graph.get_operations()}) == (way_in == "callback")
    found = [*function(tf.constant(x), tf.constant(mask)), *layer.get_weights()]
    layer.set_weights(weights)
    allow_threads(1)
    assert_close(found, [*results(tf.constant(x), tf.constant(mask)), *layer.get_weights()])


@every_layer
def test_shapes_unknown_when_traced_are_checked(kind, way_in):
    layer = built(kind)
    function = traced(lambda x, mask: layer(x, mask=mask), (None, None, None), mask_shape=(None, None))
    for x_shape, mask_shape, message in [
        ((2, 5, 4), (2, 5), "`sequences` to have shape"),
        ((2, 5, 3), (2, 4), r"`mask` to have shape \(2, 5\)"),
        ((2, 5, 3), (2, 0), r"`mask` to have shape \(2, 5\)"),
        ((2, 0, 3), (2, 0), "at least one time step"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            function(tf.zeros(x_shape), tf.ones(mask_shape, "bool"))


@every_layer
def test_a_batch_of_no_sequences_has_no_gradient(kind, way_in):
    layer = built(kind)
    function = traced(lambda x: gradients(layer, lambda f, x: tf.reduce_sum(f(x, training=True)), x), (None, 5, 3))
    assert not any(np.any(gradient) for gradient in function(tf.zeros((0, 5, 3))))


def test_fit_computes_the_gradient_for_the_input_only_if_it_needs_it(way_in, monkeypatch):
    from keras_ocrnn.rnn.rotation.stack_kernels import INPUT_BACKWARD

    run = seam.backend().run

    def spoiled(operation, x, *others):
        # The wrong length must stay hidden until the kernel runs.
        shorter = tf.raw_ops.PlaceholderWithDefault(input=x[:, 1:], shape=[None, None, 3])
        return run(operation, shorter if operation is INPUT_BACKWARD else x, *others)

    def fit(*front):
        model = keras.Sequential([keras.Input((5, 3)), *front, ko.RotationStack(4)])
        model.compile("adam", "mse")
        return model.fit(np.ones((2, 5, 3)), np.ones((2, 4)), verbose=0).history["loss"]

    monkeypatch.setattr(seam.backend(), "run", spoiled)
    assert np.isfinite(fit())
    with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit together"):
        fit(keras.layers.Dense(3))


def test_a_job_gets_done_though_no_other_thread_starts(long_batch, allow_threads, monkeypatch):
    from keras_ocrnn.native import threads

    stack, asked = built(ko.RotationStack), []
    expected = stack(long_batch)
    allow_threads(5)
    monkeypatch.setattr(threads, "start", lambda work, thread: asked.append(thread))
    assert_close(stack(long_batch), expected)
    assert asked == [1, 2, 3, 4]


def test_other_threads_finish_the_job_of_an_interrupted_caller(long_batch, allow_threads, monkeypatch):
    from keras_ocrnn.native import operation, threads

    stack, helpers, made = built(ko.RotationStack), [], []
    expected = stack(long_batch)

    def watched(*shape, recycled=operation.recycled):
        made.append(weakref.ref(fresh := recycled(*shape)))
        return fresh

    def interrupt(work, thread):
        helpers.append(work)
        raise KeyboardInterrupt

    allow_threads(2)
    monkeypatch.setattr(operation, "recycled", watched)
    monkeypatch.setattr(threads, "start", interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        stack(long_batch)
    gc.collect()
    assert all(array() is not None for array in made)
    helpers[0](1)
    assert_close(made[0](), expected)


def test_callers_on_several_threads_get_their_own_results(way_in, allow_threads, long_batch):
    allow_threads(5)
    stack, batches = built(ko.RotationStack), [tf.constant(long_batch + offset) for offset in range(12)]
    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(traced(stack, (None, None, 3)), batches))
    np.testing.assert_array_equal(found, [stack(x) for x in batches])


@only_on_linux
def test_a_custom_operation_leaves_no_thread_or_memory_behind():
    script = """
import os, re, time, tensorflow as tf, keras_ocrnn as ko
from keras_ocrnn.native import threads
threads.available = lambda: 3
stack, x = ko.RotationStack(16), tf.ones((8, 2500, 3))
with ko.use_path("tuned"):
    step = tf.function(lambda: stack(x, training=True)).get_concrete_function()
def after(calls):
    for _ in range(calls):
        step()
    time.sleep(0.2)
    status = open("/proc/self/status").read()
    return int(re.search("VmRSS:(.*)kB", status)[1]) // 1024, len(os.listdir("/proc/self/task"))
before = after(50)
print(*(late - early for late, early in zip(after(300), before)))
"""
    megabytes, threads = map(int, run_python(script).split())
    assert megabytes < 100  # The states of one call take 4.
    assert threads <= 0


@every_layer
def test_a_stock_export_after_training_holds_no_kernel(kind, tmp_path):
    model, x = keras.Sequential([keras.Input((5, 3)), kind(4)]), np.ones((2, 5, 3))
    model.compile("adam", "mse")
    model.fit(x, np.ones((2, 4)), validation_data=(x, np.ones((2, 4))), verbose=0)
    model.predict(x, verbose=0)
    model.export(tmp_path / "model", verbose=False)
    assert b"KerasOcrnn" not in (tmp_path / "model" / "saved_model.pb").read_bytes()
