"""The rule for `MFCC`."""

import math

import numpy as np
import tensorflow as tf

from keras_ocrnn.export.frozen.cells import by_rows
from keras_ocrnn.export.plan.graph import Signal
from keras_ocrnn.export.plan.rules import Request, built_in
from keras_ocrnn.export.plan.steps import Sliding, Step, Windowed
from keras_ocrnn.export.plan.tick import Tick
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.signals.mfcc import MFCC
from keras_ocrnn.signals.voice import VoiceFeatures

_RUNS_PER_WINDOW = 8


def _turns(rows: int, columns: int, size: int) -> np.ndarray:
    return np.exp(-2j * np.pi * np.outer(np.arange(rows), np.arange(columns)) / size)


def _times(x: Tensor, matrix: np.ndarray) -> Tensor:
    return by_rows(lambda rows: tf.matmul(rows, matrix.astype("float32")), x)


def mel_power(layer: MFCC, frames: Tensor) -> Tensor:
    """`(rows, mels)`, from `(rows, frame_length)`.

    TFLite Micro has no Fourier transform. This is one split of Cooley and Tukey's: a frame is folded into a
    grid, and a small product along each side does the work of one that would be as large as the frame squared.
    """
    size = layer.frame_length
    height = 2 ** (size.bit_length() // 2)
    width = size // height
    columns = tf.transpose(tf.reshape(frames * layer.window, (-1, height, width)), (0, 2, 1))
    down, twiddles, across = (
        _turns(height, height, height),
        _turns(width, height, size),
        _turns(width, width // 2 + 1, width),
    )
    real, imaginary = _times(columns, down.real), _times(columns, down.imag)
    turned = [real * twiddles.real - imaginary * twiddles.imag, real * twiddles.imag + imaginary * twiddles.real]
    rows = tf.transpose(tf.concat(turned, 1), (0, 2, 1))
    real, imaginary = (_times(rows, np.vstack([part.real, -part.imag])) for part in (across, -1j * across))

    # Entry (i, j) of the grid is bin i + height * j. Those past the middle mirror others, and get no weight.
    bins = (np.arange(height)[:, None] + height * np.arange(across.shape[1])).ravel()
    filters = np.where(bins[:, None] <= size // 2, layer.filters[np.minimum(bins, size // 2)], 0)
    return _times(tf.reshape(real * real + imaginary * imaginary, (-1, len(bins))), filters)


def _mel_power_by_fft(layer: MFCC, frames: Tensor) -> Tensor:
    spectra = tf.signal.rfft(frames * layer.window)
    real, imaginary = tf.math.real(spectra), tf.math.imag(spectra)
    return _times(real * real + imaginary * imaginary, layer.filters)


class _Frames(Sliding):
    """One frame for each hop. A span also holds the sample before the frame, for the pre-emphasis."""

    def __init__(self, layer: MFCC) -> None:
        self._layer, (before, after) = layer, layer.padding(layer.frame_length)
        super().__init__(self._spans, layer.frame_length + 1, layer.hop, (before + 1, after))

    def _spans(self, samples: Tensor) -> Tensor:
        starts = range(0, samples.shape[1] - self.span + 1, self.stride)
        return tf.reshape(tf.concat([samples[:, start : start + self.span] for start in starts], 1), (-1, self.span))

    def apply(self, tick: Tick, steps: Tensor, start: int) -> Signal:
        layer, spans, count = self._layer, self.function(tf.cast(steps, tf.float32)), tick.count // self.stride
        transform = _mel_power_by_fft if tick.target.is_c else mel_power
        power = transform(layer, spans[:, 1:] - layer.preemphasis * spans[:, :-1])
        power = tf.reshape(power, (-1, count, layer.mels))
        loudest, mask = tf.reduce_max(power, 2, keepdims=True), None
        if layer.causal:
            mask = tf.reshape(tf.reduce_max(tf.abs(spans[:, 1:]), 1), (-1, count)) > 0
        else:
            loudest = tick.running_maximum(loudest)
        return Signal(_times(layer.floored_logarithm(power, loudest), layer.cosines), mask)


def _frames_suffice(request: Request) -> bool:
    """Whether single frames give what a layer gives that sees whole clips, but does not normalise them.

    Two things that a stream cannot foresee still depend on the clip: the mask of the zeros at its end, and the
    floor under its loudest frame. The user's data must show neither. Without a window there are no clips to go by.
    """
    layer, data = request.call.layer, request.source.data
    if layer.normalize or isinstance(layer, VoiceFeatures):
        return False
    if request.window is None:
        return True
    if data.is_random or request.input_name is None:
        return False
    extremes = []
    for batch in data:
        clips = tf.cast(batch[request.input_name], tf.float32)
        power = layer.mel_power(layer.prepare(clips), layer.frame_mask(clips))  # It is zero where masked.
        extremes += [np.min(power), np.max(power)]
    quietest = np.min(extremes)
    return bool(quietest > 0 and np.isclose(layer.floored_logarithm(quietest, np.max(extremes)), np.log(quietest)))


@built_in(MFCC, VoiceFeatures)
def _mfcc(request: Request) -> Step:
    """A layer that needs the whole clip gets the last window, a few times per window."""
    layer = request.layer
    if layer.causal or _frames_suffice(request):
        return _Frames(layer)
    return Windowed(stride=layer.hop * math.ceil((request.window or 1) / _RUNS_PER_WINDOW / layer.hop))
