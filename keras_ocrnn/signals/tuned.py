"""`MFCC` on the CPU, one clip at a time so that its frames stay in the cache."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import scipy.fft
import tensorflow as tf

from keras_ocrnn.native import threads

_kernel = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "nsz", "contract"})


@_kernel
def _length(x: np.ndarray) -> int:
    n = len(x)
    while n and x[n - 1] == 0:
        n -= 1
    return n


@_kernel
def _frames(
    x: np.ndarray, mean: Any, scale: Any, preemphasis: Any, hop: int, window: np.ndarray, padding: tuple[int, int]
) -> np.ndarray:
    size, (before, after) = len(window), padding
    count = 1 + (before + len(x) + after - size) // hop
    padded, frames = np.zeros(len(x) + size + 1, np.float32), np.empty((count, size), np.float32)
    y, later = padded[before + 1 :], x[1:]
    for i in range(len(later)):
        y[i] = ((later[i] - mean) - preemphasis * (x[i] - mean)) * scale
    padded[before : before + 1] = (x[0] - mean) * scale if len(x) else 0
    for t in range(len(frames)):
        source, frame = padded[t * hop :], frames[t]
        for j in range(size):
            frame[j] = source[j] * window[j]
    return frames


@_kernel
def _mel_power(spectra: np.ndarray, filters: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """`spectra` has real and imaginary parts in turn, and each row of `filters` has every weight twice."""
    power = np.empty((len(spectra), len(filters)), np.float32)
    for t in range(len(spectra)):
        for k in range(len(filters)):
            parts, weights, total = spectra[t, starts[k] : stops[k]], filters[k, starts[k] :], np.float32(0)
            for j in range(len(parts)):
                total += parts[j] * parts[j] * weights[j]
            power[t, k] = total
    return power


def _as_operation(function: Callable[[np.ndarray], np.ndarray], x: Any, dtype: Any) -> Any:
    if tf.executing_eagerly():  # Here `tf.numpy_function` would copy its input.
        return tf.convert_to_tensor(function(np.asarray(memoryview(x))))
    return tf.numpy_function(function, [x], dtype, stateful=False)


def frame_mask(layer: Any, x: Any) -> Any:
    def mask(x: np.ndarray) -> np.ndarray:
        return np.arange(1 + x.shape[1] // layer.hop) * layer.hop <= np.array([_length(clip) for clip in x])[:, None]

    return tf.ensure_shape(_as_operation(mask, x, tf.bool), layer.compute_output_shape(x.shape)[:2])


def mel_power(layer: Any, x: Any) -> Any:
    """What `layer.mel_power` gives for `layer.prepare(x)`, whose gradient it uses."""
    window, filters = layer.window.astype("float32"), np.repeat(layer.filters, 2, 0).T.astype("float32", order="C")
    starts, stops = (filters > 0).argmax(1), filters.shape[1] - (filters[:, ::-1] > 0).argmax(1)

    def forward(x: np.ndarray) -> np.ndarray:
        power = np.zeros((*layer.compute_output_shape(x.shape)[:2], layer.mels), "float32")
        parts = threads.count(200 * x.size, len(x))

        def work(part: int) -> None:
            for clip, result in zip(x[part::parts], power[part::parts], strict=True):
                clip, mean, peak = clip if layer.causal else clip[: _length(clip)], 0.0, 1.0
                if layer.normalize and len(clip):
                    mean = clip.mean()
                    peak = max(clip.max() - mean, mean - clip.min()) + 1e-30
                factors = np.array([mean, 1 / peak, layer.preemphasis], "float32")
                frames = _frames(clip, *factors, layer.hop, window, layer.padding(len(window)))
                result[: len(frames)] = _mel_power(scipy.fft.rfft(frames).view("float32"), filters, starts, stops)

        threads.run(work, parts)
        return power

    @tf.custom_gradient
    def operation(x: Any) -> Any:
        def gradient(upstream: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                power = layer.mel_power(layer.prepare(x), layer.frame_mask(x))
            return tape.gradient(power, x, upstream)

        shape = *layer.compute_output_shape(x.shape)[:2], layer.mels
        return tf.ensure_shape(_as_operation(forward, x, tf.float32), shape), gradient

    return operation(x)
