"""MFCCs with what they smooth away: how cleanly a voice repeats."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ocrnn.signals.mfcc import MFCC, mel_filters

_BANDS, _BASS_BINS = 16, 12
_PITCH_HZ = 65, 500
_SILENCE_DB = 50


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class VoiceFeatures(MFCC):
    """`MFCC`, with the same arguments, and more from frames twice as long, which resolve the harmonics.

    After the coefficients come the depth of the valleys between harmonics in 16 bands, the height
    of the cepstral peak, and the first 12 bins of the spectrum from `fmin` up. A frame that is 50 dB
    below the clip's loudest is all zeros, for a `Masking` layer to skip.

    Args:
        periodicity: `False` keeps the coefficients alone.
    """

    def __init__(self, *args: Any, periodicity: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.periodicity = periodicity

    def call(self, x: Any) -> Any:
        mask, x, size = super().compute_mask(x), self.prepare(x), 2 * self.frame_length
        features, power = [self.cepstra(x, mask)], self.power(x, np.hanning(size + 1)[:-1])
        energy = ops.mean(power, -1, keepdims=True) * ops.expand_dims(ops.cast(mask, x.dtype), -1)
        loudest = ops.max(energy, 1, keepdims=True)
        if self.periodicity:
            frequencies = np.fft.rfftfreq(size, 1 / self.sample_rate)
            # A resampler's roll-off above `fmax` must not count.
            inside = ((frequencies >= self.fmin) & (frequencies <= self.fmax)).astype(self.compute_dtype)
            power = power * inside + (loudest * 1e-7 + 1e-20)
            logs = ops.log(power)
            bands = mel_filters(self.sample_rate, size, _BANDS, self.fmin, self.fmax)
            bands = (bands / bands.sum(0)).astype(self.compute_dtype)
            # The spectrum is real and even, so the forward transform gives the cepstrum.
            cepstrum = ops.rfft(ops.concatenate([logs, ops.flip(logs[..., 1:-1], -1)], -1))[0]
            peak = ops.max(
                cepstrum[..., self.sample_rate // _PITCH_HZ[1] : self.sample_rate // _PITCH_HZ[0]], -1, keepdims=True
            )
            first = int(inside.argmax())
            valleys = ops.log(ops.matmul(power, bands)) - ops.matmul(logs, bands)
            features += [valleys, ops.log(ops.maximum(peak, 1)), logs[..., first : first + _BASS_BINS]]
        return ops.concatenate(features, -1) * ops.cast(energy > loudest * 10 ** (-_SILENCE_DB / 10), x.dtype)

    def compute_mask(self, x: Any, mask: Any = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        *frames, width = super().compute_output_shape(input_shape)
        return *frames, width + self.periodicity * (_BANDS + 1 + _BASS_BINS)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"periodicity": self.periodicity}
