"""MFCCs with what they smooth away: how cleanly a voice repeats."""

import itertools
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ocrnn.signals.mfcc import MFCC, mel_filters

_BANDS, _BASS_BINS, _HARMONICS = 16, 12, 4
_PITCH_HZ = 65, 500
_SILENCE_DB = 50


def _over(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    """The quotient of two complex numbers of length 1."""
    return a[0] * b[0] + a[1] * b[1], a[1] * b[0] - a[0] * b[1]


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class VoiceFeatures(MFCC):
    """`MFCC`, with the same arguments but `causal`, and more from frames twice as long, which resolve the harmonics.

    After the coefficients come the depth of the valleys between harmonics in 16 bands; the height of
    the cepstral peak; the first 12 bins of the spectrum from `fmin` up; the 16 bands' levels; and six
    numbers for the phases of the first four harmonics, which give the shape of one cycle. A frame that
    is 50 dB below the clip's loudest is all zeros, for a `Masking` layer to skip.

    Args:
        periodicity: `False` keeps the coefficients alone.
    """

    def __init__(self, *args: Any, periodicity: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.causal:
            raise ValueError("`VoiceFeatures` measures silence against a clip's loudest frame, so it cannot be causal.")
        self.periodicity = periodicity

    def _phases(self, real: Any, imaginary: Any, period: Any) -> list[Any]:
        """Cosine and sine of each harmonic's phase against the one before and the first, which no delay changes."""
        size = 2 * self.frame_length
        bins = np.arange(min(math.ceil((_HARMONICS + 0.5) * _PITCH_HZ[1] * size / self.sample_rate), size // 2))
        centred = ((-1.0) ** bins).astype(self.compute_dtype)  # Counts time from the middle of the frame.
        parts = [part[..., : len(bins)] * centred for part in (real, imaginary)]
        harmonics = []
        for k in range(1, _HARMONICS + 1):
            near = ops.relu(1 - ops.abs(k * size / period - bins.astype(self.compute_dtype)))
            re, im = (ops.sum(near * part, -1, keepdims=True) for part in parts)
            scale = ops.rsqrt(re * re + im * im + 1e-12)
            harmonics.append((re * scale, im * scale))
        return [p for last, this in itertools.pairwise(harmonics) for p in _over(_over(this, last), harmonics[0])]

    def _periodicity(self, x: Any, spectrum: tuple[Any, Any, Any], floor: Any) -> list[Any]:
        size = 2 * self.frame_length
        frequencies = np.fft.rfftfreq(size, 1 / self.sample_rate)
        # A resampler's roll-off above `fmax` must not count.
        inside = ((frequencies >= self.fmin) & (frequencies <= self.fmax)).astype(self.compute_dtype)
        power = spectrum[0] * inside + floor
        logs, bands = ops.log(power), mel_filters(self.sample_rate, size, _BANDS, self.fmin, self.fmax)
        bands = (bands / bands.sum(0)).astype(self.compute_dtype)
        levels = ops.log(ops.matmul(power, bands))
        # The spectrum is real and even, so the forward transform gives the cepstrum.
        shortest, longest = (self.sample_rate // hertz for hertz in _PITCH_HZ[::-1])
        cepstrum = ops.rfft(ops.concatenate([logs, ops.flip(logs[..., 1:-1], -1)], -1))[0][..., shortest:longest]
        peak, lags = ops.max(cepstrum, -1, keepdims=True), np.arange(shortest, longest, dtype=self.compute_dtype)
        period = ops.max(ops.cast(cepstrum >= peak, x.dtype) * lags, -1, keepdims=True)  # TFLite lacks Keras's argmax.
        # Inverting the signal turns these phases half round, and the skew with them.
        skew = ops.sum(x * x * x, 1) / (ops.sum(ops.abs(x * x * x), 1) + 1e-20)
        polarity = ops.tanh(10 * skew)[:, None, None]
        return [
            levels - ops.matmul(logs, bands),
            ops.log(ops.maximum(peak, 1)),
            logs[..., int(inside.argmax()) :][..., :_BASS_BINS],
            levels,
            *(polarity * part for part in self._phases(*spectrum[1:], period)),
        ]

    def call(self, x: Any) -> Any:
        x = ops.cast(x, self.compute_dtype)
        mask, x = self.frame_mask(x), self.prepare(x)
        spectrum = self.spectrum(x, np.hanning(2 * self.frame_length + 1)[:-1])
        energy = ops.mean(spectrum[0], -1, keepdims=True) * ops.expand_dims(ops.cast(mask, x.dtype), -1)
        loudest, features = ops.max(energy, 1, keepdims=True), [self.cepstra(self.mel_power(x, mask))]
        if self.periodicity:
            features += self._periodicity(x, spectrum, loudest * 1e-7 + 1e-20)
        return ops.concatenate(features, -1) * ops.cast(energy > loudest * 10 ** (-_SILENCE_DB / 10), x.dtype)

    def compute_mask(self, x: Any, mask: Any = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        *frames, width = super().compute_output_shape(input_shape)
        return *frames, width + self.periodicity * (2 * _BANDS + 1 + _BASS_BINS + 2 * (_HARMONICS - 1))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"periodicity": self.periodicity}
