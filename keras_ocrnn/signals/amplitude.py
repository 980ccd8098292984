"""Layers that make a model of EEG epochs blind to the amplifier's gain and offset."""

from typing import Any

import keras
from keras import ops

_SILENT = -20.0  # The logarithm of an amplitude that counts as none, in any unit.
_MEMORY = 32  # Epochs.


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class SplitAmplitude(keras.Layer):
    """Each epoch at mean 0 and deviation 1, and the logarithm of its deviation."""

    def call(self, x: Any) -> Any:
        # Squares come first, so that an integer export keeps this in float and any gain fits.
        power = ops.mean(ops.square(x), -1, keepdims=True) + 1e-20
        x = x * ops.rsqrt(power)
        x = x - ops.mean(x, -1, keepdims=True)
        variance = ops.mean(ops.square(x), -1, keepdims=True) + 1e-10
        return x * ops.rsqrt(variance), ops.log(power * variance) / 2


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class RelativeLevel(keras.Layer):
    """An RNN cell that takes from each log amplitude the mean of the recent ones, and the device's gain with it."""

    state_size, output_size = (1, 1), 1

    def build(self, input_shape: Any) -> None:
        self.built = True

    def call(self, level: Any, states: Any) -> Any:
        live = ops.cast(level > _SILENT, level.dtype)
        count = states[1] * (1 - 1 / _MEMORY) + live
        # The mean meets only the logarithm, and so stays in float in an integer export.
        mean = states[0] + live * (level - states[0]) / (count + 1e-9)
        return ops.tanh(live * (level - mean)), [mean, count]
