"""The kernels' memory and threads."""

import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from helpers import assert_close, gradients

import keras_ocrnn as ko

pytestmark = pytest.mark.tensorflow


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


def test_a_job_compiles_once_for_all_ways_to_call_it(rng):
    from keras_ocrnn.rnn.rotation import stack_kernels

    x, stack = rng.normal(size=(2, 5, 3)).astype("float32"), ko.RotationStack(4)
    model = keras.Sequential([keras.Input((5, 3)), stack])
    model.compile("adam", "mse")
    model.fit(x, np.ones((2, 4)), validation_data=(x, np.ones((2, 4))), verbose=0)
    for training, mask in itertools.product([False, True], [None, np.ones((2, 5), bool)]):
        gradients(stack, lambda f, x, training=training, mask=mask: f(x, mask=mask, training=training), x)
    for job in stack_kernels.predict, stack_kernels.forward, stack_kernels.backward:
        assert len(job.signatures) == 1


@pytest.mark.parametrize("helpers_start", [True, False])
def test_a_job_gives_the_same_numbers_whichever_threads_take_part(helpers_start, monkeypatch, rng):
    from keras_ocrnn.native import threads

    x, stack = rng.normal(size=(7, 100, 3)).astype("float32"), ko.RotationStack(8, dropout=0)
    stack.build(x.shape)
    statistics = stack.statistics.numpy()
    expected = stack(x, training=True), stack(x)
    monkeypatch.setattr(threads, "count", lambda flop, most: 5)
    if not helpers_start:
        monkeypatch.setattr(threads, "start", lambda work, part: None)
    stack.statistics.assign(statistics)
    assert_close(stack(x, training=True), expected[0])
    with ThreadPoolExecutor(4) as callers:
        assert_close(list(callers.map(stack, [x] * 12)), [expected[1]] * 12)
