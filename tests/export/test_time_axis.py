"""What a function's operations show of how it treats time."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from keras_ocrnn.export.plan import time_axis

W = np.ones((4, 4), "float32")
PER_STEP = {
    "arithmetic": lambda x: tf.where(x > 0, tf.nn.silu(x), tf.zeros_like(x)) * [1, 2, 3, 4] + tf.ones(tf.shape(x)),
    "products": lambda x: tf.tensordot(x, W, 1) + tf.einsum("...f,fg->...g", x, W) + tf.einsum("btf,btf->btf", x, x),
    "features": lambda x: tf.concat([x[..., :2], x[:, :, ::-1], tf.gather(x, [3, 0], axis=2), tf.cumsum(x, -1)], -1),
    "normalisation": keras.layers.LayerNormalization(),
    "folded into the batch": lambda x: tf.reshape(tf.nn.softmax(tf.reshape(x, (-1, 2))), tf.shape(x)),
    "transposed and back": lambda x: tf.transpose(tf.reduce_sum(tf.transpose(x, (2, 0, 1)), 0, True), (1, 2, 0)),
    "convolution across features": lambda x: tf.nn.conv2d(x[..., None], np.ones((1, 3, 1, 2), "float32"), 1, "SAME"),
    "lookup": lambda x: tf.gather(W, tf.argmax(x, -1)),
    "spectrum": lambda x: tf.abs(tf.signal.rfft(x)),
}
MIXING = {
    "lag": lambda x: x - tf.pad(x, [(0, 0), (5000, 0), (0, 0)])[:, :-5000],
    "shift": lambda x: tf.concat([x[:, :1], x[:, :-1]], 1),
    "roll": lambda x: tf.roll(x, 168, 1),
    "reversed": lambda x: x[:, ::-1],
    "flipped": lambda x: ops.flip(x, 1),
    "the last 5,000 steps": lambda x: x[:, -5000:],
    "the first 5,000 steps": lambda x: x[..., :5000, :],
    "running sum": lambda x: tf.cumsum(x, -2),
    "centred": lambda x: x - tf.reduce_mean(x, 1, True),
    "scaled by the peak": lambda x: x / tf.reduce_max(x),
    "softmax over time": lambda x: tf.nn.softmax(x, 1),
    "position": lambda x: x + tf.range(tf.shape(x)[1], dtype=tf.float32)[:, None],
    "scrambled": lambda x: tf.reshape(tf.transpose(x, (0, 2, 1)), tf.shape(x)),
    "scrambled in rows": lambda x: tf.transpose(tf.reshape(x, (1, 4, -1)), (0, 2, 1)),
    "convolution": lambda x: tf.nn.conv1d(x, np.ones((3, 4, 4), "float32"), 1, "SAME"),
    "pooling": lambda x: tf.nn.max_pool1d(x, 3, 1, "SAME"),
    "total as a product": lambda x: tf.ones((1, x.shape[1], x.shape[1])) @ x,
    "attention": lambda x: tf.matmul(tf.matmul(x, x, transpose_b=True), x),
    "attention in one product": lambda x: tf.einsum("btf,bsf->btf", x, x),
    "gathered by value": lambda x: tf.gather(x, tf.argmax(x[0], -1), axis=1),
    "spectrum over time": lambda x: tf.math.real(tf.signal.fft(tf.cast(x[..., 0], tf.complex64))),
    "loop": lambda x: tf.transpose(tf.scan(tf.add, tf.transpose(x, (1, 0, 2))), (1, 0, 2)),
}


def findings(function):
    if isinstance(function, keras.Layer):
        function.build((None, None, 4))
    return time_axis.examine(lambda x: [function(x)], [tf.TensorSpec((1, time_axis.LENGTH, 4))], [True])


@pytest.mark.parametrize("name", PER_STEP)
def test_a_function_that_is_found_to_be_per_step_is_so(name, rng):
    function, x = PER_STEP[name], tf.constant(rng.normal(size=(1, 7, 4)), tf.float32)
    assert findings(function).keeps_time_axis
    np.testing.assert_allclose(
        np.concatenate([function(x[:, t : t + 1]) for t in range(7)], 1), function(x), 1e-4, 1e-5
    )


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_found(name):
    assert not findings(MIXING[name]).keeps_time_axis
