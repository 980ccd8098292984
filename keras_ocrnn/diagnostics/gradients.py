"""How far back a model's gradient reaches."""

from typing import Any

import keras
import numpy as np


def gradient_norms(model: keras.Model, x: Any, y: Any = None) -> np.ndarray:
    """For each time step, the norm of the gradient for that step's input, averaged over the batch.

    A curve that falls towards the start of the sequence is a vanishing gradient. Any model with one
    float input will do, so an LSTM can be drawn beside ours. No weight or state changes.

    Args:
        model: A model on the TensorFlow backend.
        x: One batch, `(batch, timesteps, ...)`.
        y: Targets for the compiled loss. Without them the gradient is that of the model's last
            output along a fixed random direction.
    """
    if keras.config.backend() != "tensorflow":
        raise ValueError("`gradient_norms` needs Keras's TensorFlow backend.")
    import tensorflow as tf

    x = np.asarray(x)
    if x.ndim < 3:
        raise ValueError(f"Expected `x` of shape (batch, timesteps, features). Received: x.shape={x.shape}")
    inputs = tf.constant(x, "float64" if model.variable_dtype == "float64" else "float32")
    with keras.StatelessScope(), tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        outputs = model(inputs, training=False)
        if y is not None:
            value = model.compute_loss(inputs, tf.constant(y), outputs, training=False)
        else:
            last = keras.tree.flatten(outputs)[0]
            last = last[:, -1] if last.ndim > 2 else last
            value = tf.reduce_sum(last * tf.cast(np.random.default_rng(0).normal(size=last.shape[1:]), last.dtype))
    gradient = tape.gradient(value, inputs)
    if gradient is None:
        raise ValueError("No gradient reaches this model's input. For tokens, pass the part after the embedding.")
    return np.linalg.norm(np.asarray(gradient, np.float64).reshape(*x.shape[:2], -1), axis=2).mean(axis=0)
