"""Mel-frequency cepstral coefficients, in the six steps of the thesis's section 3.2."""

import functools
import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_ocrnn.native import seam
from keras_ocrnn.native.automatic_xla import TakesAnyLength
from keras_ocrnn.native.function import Function, Pass, Runner, Tensors
from keras_ocrnn.native.tensor import Tensor

_SMALLEST_POWER, _RANGE_DB = 1e-10, 80


@functools.cache
def mel_filters(sample_rate: int, fft_length: int, count: int, low: float, high: float) -> np.ndarray:
    """(bins, count): triangles of equal area, evenly spaced on the scale 2595 log10(1 + f / 700)."""
    corners = np.geomspace(700 + low, 700 + high, count + 2) - 700
    frequencies = np.fft.rfftfreq(fft_length, 1 / sample_rate)
    return np.transpose(
        [np.interp(frequencies, corners[k : k + 3], [0, 2 / (corners[k + 2] - corners[k]), 0]) for k in range(count)]
    )


class _Clips(NamedTuple):
    x: Tensor


class _MelPower(Function[_Clips]):
    """Steps 1 to 4. The gradient is that of the portable path."""

    trained = ("x",)

    def __init__(self, layer: MFCC) -> None:
        self._layer = layer

    def portable(self, given: _Clips) -> Tensors:
        return [self._layer.mel_power(self._layer.prepare(given.x), self._layer.frame_mask(given.x))]

    def forward(self, runner: Runner, given: _Clips, keep: bool) -> Pass:
        from keras_ocrnn.signals.kernels import MEL_POWER

        layer = self._layer
        frames = ops.zeros((ops.shape(given.x)[1] // layer.hop + (not layer.causal), 0), "float32")
        tables = layer.window.astype("float32"), layer.filters.T.astype("float32", order="C")
        settings = layer.hop, layer.padding(layer.frame_length)[0], layer.preemphasis, layer.normalize, layer.causal
        return Pass(runner.run(MEL_POWER, given.x, frames, *tables, *settings, runner.threads()))


class _WholeHops(Function[_Clips]):
    """`(batch, 1)`: how many hops fit into each clip without its padding."""

    trained = ()

    def __init__(self, layer: MFCC) -> None:
        self._layer = layer

    def portable(self, given: _Clips) -> Tensors:
        return [ops.cast(self._layer.extent(given.x)[1] // self._layer.hop, "float32")]

    def forward(self, runner: Runner, given: _Clips, keep: bool) -> Pass:
        from keras_ocrnn.signals.kernels import CLIP_LENGTHS

        return Pass(runner.run(CLIP_LENGTHS, given.x, self._layer.hop))


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class MFCC(TakesAnyLength):
    """From waveforms (batch, samples) to (batch, 1 + samples // hop, coefficients).

    It equals `librosa.feature.mfcc` with `window="hamming"` and `htk=True`, on each clip by itself.
    Zeros at the end of a clip are padding: they change no other frame, and their own frames are masked.

    Args:
        sample_rate: In hertz.
        coefficients: The number that are kept, at most `mels`.
        frame_length: Samples in a frame; a power of two, which TFLite's transform needs.
        hop: Samples between frames.
        mels: The number of triangular filters.
        fmin: Where the first filter begins, in hertz.
        fmax: Where the last ends. Defaults to half the sample rate.
        preemphasis: The k of y[n] = x[n] − k x[n − 1].
        normalize: Whether to take away each clip's mean and scale its peak to 1 first. Defaults to `not causal`.
        causal: Whether each frame depends on its own samples alone, so that a stream computes it once. There are
            then `samples // hop` frames, which end at each `hop`-th sample. A frame's floor is 80 dB below its own
            loudest band, and not the clip's. Any frame of zeros is masked.

    Example:

    ```python
    ko.MFCC(16000)(np.random.normal(size=(4, 16000)))  # (4, 63, 20)
    ```
    """

    def __init__(
        self,
        sample_rate: int,
        coefficients: int = 20,
        frame_length: int = 512,
        hop: int = 256,
        mels: int = 40,
        fmin: float = 0.0,
        fmax: float | None = None,
        preemphasis: float = 0.97,
        normalize: bool | None = None,
        causal: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)  # Powers span more than 16 bits can.
        fmax = sample_rate / 2 if fmax is None else fmax
        if frame_length < 2 or frame_length & (frame_length - 1) or hop < 1:
            raise ValueError(f"Expected a power of two and a positive hop. Received: {frame_length=}, {hop=}")
        if not (1 <= coefficients <= mels and 0 <= fmin < fmax <= sample_rate / 2):
            raise ValueError(
                "Expected 1 ≤ coefficients ≤ mels and 0 ≤ fmin < fmax ≤ sample_rate / 2. "
                f"Received: {coefficients=}, {mels=}, {fmin=}, {fmax=}, {sample_rate=}"
            )
        normalize = not causal if normalize is None else normalize
        if causal and (normalize or hop > frame_length):
            raise ValueError(
                "A causal MFCC cannot normalise a clip, and needs hop ≤ frame_length. "
                f"Received: {normalize=}, {hop=}, {frame_length=}"
            )
        self.causal = causal
        self.sample_rate, self.coefficients, self.frame_length, self.hop = sample_rate, coefficients, frame_length, hop
        self.mels, self.fmin, self.fmax, self.preemphasis, self.normalize = mels, fmin, fmax, preemphasis, normalize
        self.input_spec = keras.InputSpec(ndim=2)
        self.window = np.hamming(frame_length + 1)[:-1]
        self.filters = mel_filters(sample_rate, frame_length, mels, fmin, fmax)
        cosines = np.cos(np.outer(np.arange(mels) + 0.5, np.arange(coefficients)) * np.pi / mels)
        self.cosines = cosines * (10 / math.log(10) / np.linalg.norm(cosines, axis=0))

    def extent(self, x: Any) -> tuple[Any, Any]:
        """The positions 1, 2, ... and that of each clip's last sample that is not zero."""
        position = ops.arange(1, ops.shape(x)[1] + 1, dtype="int32")
        return position, ops.max(ops.where(ops.not_equal(x, 0), position, 0), 1, keepdims=True)

    def padding(self, frame_length: int) -> tuple[int, int]:
        """The zeros before and after a clip that is cut into frames of this length."""
        return (frame_length - self.hop, 0) if self.causal else (frame_length // 2, frame_length // 2)

    def _frames(self, x: Tensor, frame_length: int) -> Tensor:
        return ops.extract_sequences(ops.pad(x, [(0, 0), self.padding(frame_length)]), frame_length, self.hop)

    def frame_mask(self, x: Any) -> Any:
        if self.causal:
            return ops.max(self._frames(ops.abs(x), self.frame_length), -1) > 0
        (hops,) = seam.apply(_WholeHops(self), _Clips(ops.stop_gradient(x)))
        return ops.arange(ops.shape(x)[1] // self.hop + 1, dtype="int32") <= ops.cast(hops, "int32")

    def prepare(self, x: Any) -> Any:
        """Steps 1 and 2."""
        if self.causal:
            return self._emphasized(x)
        position, length = self.extent(x)
        present = position <= length
        if self.normalize:
            x = ops.where(present, x - ops.sum(x, 1, keepdims=True) / ops.cast(ops.maximum(length, 1), x.dtype), 0.0)
            x = x * (1 / (ops.maximum(ops.max(x, 1, keepdims=True), -ops.min(x, 1, keepdims=True)) + 1e-30))
        return ops.where(present, self._emphasized(x), 0.0) if self.preemphasis else x

    def _emphasized(self, x: Tensor) -> Tensor:
        return x - self.preemphasis * ops.pad(x[:, :-1], [(0, 0), (1, 0)])

    def spectrum(self, x: Any, window: np.ndarray) -> tuple[Any, Any, Any]:
        """Step 3: the power, real and imaginary parts of a frame at every `hop`-th sample."""
        real, imaginary = ops.rfft(self._frames(x, len(window)) * ops.convert_to_tensor(window, x.dtype))
        return real * real + imaginary * imaginary, real, imaginary

    def mel_power(self, x: Any, mask: Any) -> Any:
        """Steps 3 and 4, with zeros for the frames of a clip's padding."""
        power = ops.matmul(self.spectrum(x, self.window)[0], self.filters.astype(self.compute_dtype))
        return power if self.causal else power * ops.expand_dims(ops.cast(mask, x.dtype), -1)

    @staticmethod
    def floored_logarithm(power: Tensor, loudest: Tensor) -> Tensor:
        """Step 5."""
        return ops.log(ops.maximum(power, ops.maximum(loudest * 10 ** (-_RANGE_DB / 10), _SMALLEST_POWER)))

    def cepstra(self, power: Any) -> Any:
        """Steps 5 and 6."""
        loudest = ops.max(power, 2 if self.causal else (1, 2), keepdims=True)
        return ops.matmul(self.floored_logarithm(power, loudest), self.cosines.astype(self.compute_dtype))

    def call(self, x: Tensor) -> Tensor:
        (power,) = seam.apply(_MelPower(self), _Clips(ops.cast(x, self.compute_dtype)))
        return self.cepstra(power)

    def compute_mask(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if keras.backend.is_keras_tensor(x):
            return keras.KerasTensor(self.compute_output_shape(x.shape)[:2], "bool")
        return self.frame_mask(ops.convert_to_tensor(x, self.compute_dtype))

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return input_shape[0], input_shape[1] and input_shape[1] // self.hop + (not self.causal), self.coefficients

    def get_config(self) -> dict[str, Any]:
        names = "sample_rate coefficients frame_length hop mels fmin fmax preemphasis normalize causal"
        return super().get_config() | {name: getattr(self, name) for name in names.split()}
