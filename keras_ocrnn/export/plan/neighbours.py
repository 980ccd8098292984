"""The rules for layers that read neighbouring steps: convolutions, pooling, padding and reshapes."""

import dataclasses
import math
from collections.abc import Callable

import tensorflow as tf
from keras import layers

from keras_ocrnn.export.copies import copy_of
from keras_ocrnn.export.frozen.layers import on_all_steps
from keras_ocrnn.export.plan.graph import Signal
from keras_ocrnn.export.plan.rules import Request, built_in
from keras_ocrnn.export.plan.steps import PerStep, Site, Sliding, Step, Windowed, same_padding
from keras_ocrnn.export.plan.tick import Tick, where
from keras_ocrnn.export.plan.timing import Clock, Timing
from keras_ocrnn.native.tensor import Tensor


def _unpadded(layer: layers.Layer, **changes: object) -> Callable[[Tensor], Tensor]:
    valid = copy_of(layer, padding="valid", **changes)
    return lambda steps: type(layer).call(valid, tf.cast(steps, layer.compute_dtype))


def _undilated(layer: layers.Layer) -> Callable[[Tensor], Tensor]:
    """In 1D, with the taps of each output put in a row. TensorFlow's own way computes outputs that a call drops."""
    (size,), (rate,) = layer.kernel_size, layer.dilation_rate
    on_one, on_several = (_unpadded(layer, dilation_rate=(1,), strides=(stride,)) for stride in (1, size))

    def convolve(steps: Tensor) -> Tensor:
        count = steps.shape[1] - (size - 1) * rate
        taps = tf.concat([steps[:, tap * rate : tap * rate + count] for tap in range(size)], 2)
        return (on_one if count == 1 else on_several)(tf.reshape(taps, (-1, count * size, steps.shape[2])))

    return convolve


@built_in(layers.Conv1D, layers.SeparableConv1D, layers.DepthwiseConv1D)
@built_in(layers.Conv2D, layers.SeparableConv2D, layers.DepthwiseConv2D)
def _convolution(request: Request) -> Step | None:
    """In 2D, as on a spectrogram, time is the height."""
    layer = request.layer
    valid = _undilated(layer) if len(layer.dilation_rate) == 1 < layer.dilation_rate[0] else _unpadded(layer)
    if layer.data_format != "channels_last":
        return None
    span, *across = ((size - 1) * rate + 1 for size, rate in zip(layer.kernel_size, layer.dilation_rate, strict=True))
    if across and span == layer.strides[0] == 1:
        return PerStep()

    def padded_across(steps: Tensor) -> Tensor:
        return valid(tf.pad(steps, [(0, 0), (0, 0), same_padding(steps.shape[2], across[0], layer.strides[1]), (0, 0)]))

    padding = {"valid": (0, 0), "causal": (span - 1, 0)}.get(layer.padding, layer.padding)
    return Sliding(padded_across if across and padding == "same" else valid, span, layer.strides[0], padding)


class _Pooling(Sliding):
    """Keras pads with nothing here: the padding is left out of a mean, and never wins a maximum."""

    def apply(self, tick: Tick, steps: Tensor, start: int) -> Signal:
        padded = self._padding(tick.clock.length)[0] > 0
        real = tick.real(start, start + steps.shape[1]) if padded else None
        return Signal(self.function(steps) if real is None else self.without_padding(tick, steps, real))

    def without_padding(self, tick: Tick, steps: Tensor, real: Tensor) -> Tensor:
        raise NotImplementedError


class _MaxPooling(_Pooling):
    def without_padding(self, tick: Tick, steps: Tensor, real: Tensor) -> Tensor:
        return self.function(where(real, steps, _least(steps)))


class _AveragePooling(_Pooling):
    def without_padding(self, tick: Tick, steps: Tensor, real: Tensor) -> Tensor:
        counts = self.function(tf.expand_dims(tf.cast(real, steps.dtype), -1)) * self.span
        return tick.mean_of_real(self.function(steps), tf.maximum(counts, 1), self.span)


def _least(steps: Tensor) -> Tensor:
    """A filler that loses every maximum over time. Minus infinity would leave an integer file no range."""
    return -tf.reduce_max(-steps, 1, keepdims=True)


@built_in(layers.MaxPooling1D, layers.AveragePooling1D)
def _pooling(request: Request) -> Step | None:
    layer = request.layer
    if layer.data_format != "channels_last":
        return None
    kind = _MaxPooling if isinstance(layer, layers.MaxPooling1D) else _AveragePooling
    return kind(_unpadded(layer), layer.pool_size[0], layer.strides[0], (0, 0) if layer.padding == "valid" else "same")


@built_in(layers.MaxPooling2D, layers.AveragePooling2D)
def _pooling_in_2d(request: Request) -> Step | None:
    layer = request.layer
    if layer.data_format != "channels_last" or layer.padding != "valid":
        return None
    return Sliding(_unpadded(layer), layer.pool_size[0], layer.strides[0])


@dataclasses.dataclass
class _ZeroPadding(Step):
    """Moves the clock, and leaves the zeros to the empty history of whatever reads the sequence."""

    before: int
    after: int
    reads_padding = True

    def timing(self, site: Site, clock: Clock) -> list[Timing]:
        added = self.before + self.after
        window = None if clock.window is None else clock.window + added
        return [Clock(clock.period, clock.lag - self.before, clock.length + added, window, zeros_before=True)]

    def advance(self, site: Site, tick: Tick, inputs: list[Signal]) -> list[Signal]:
        return [Signal(tick.zeroed(inputs[0].values))]


@built_in(layers.ZeroPadding1D)
def _zero_padding(request: Request) -> Step | None:
    return _ZeroPadding(*request.layer.padding) if request.layer.data_format == "channels_last" else None


@built_in(layers.Cropping1D)
def _cropping(request: Request) -> Step:
    """A step is known not to be among the last few only once that many have followed."""
    before, after = request.layer.cropping
    return Sliding(lambda steps: steps[:, : steps.shape[1] - after], span=after + 1, padding=(-before, 0))


@built_in(layers.UpSampling1D)
def _upsampling(request: Request) -> Step:
    size = request.layer.size

    def repeat(steps: Tensor) -> Tensor:
        return tf.reshape(tf.concat([steps] * size, 2), (-1, steps.shape[1] * size, steps.shape[2]))

    return Sliding(repeat, span=1, yields=size)


class _Regrouping(Sliding):
    """A reshape. Its layer may spell out one length, so the reference is its function too."""

    def reference(self, site: Site, clock: Clock, time: int, inputs: list[Signal]) -> list[Signal]:
        return [Signal(self.function(inputs[0].values))]


@built_in(layers.Reshape, layers.Flatten)
def reshape(request: Request) -> Step | None:
    """For any layer that gives each row of the batch another shape."""
    before, after = request.call.inputs[0].shape, request.call.outputs[0].shape
    if None in (*before[2:], *after[2:]):
        return None
    if len(after) == 2 and (before[1] or isinstance(request.layer, layers.Flatten)):
        if getattr(request.layer, "data_format", None) == "channels_first":
            return Windowed()
        return Windowed(lambda steps: tf.reshape(steps, (-1, math.prod(steps.shape[1:]))))
    old_width, new_width = (math.prod(size or 1 for size in shape[2:]) for shape in (before, after))
    steps, yields = (math.lcm(old_width, new_width) // width for width in (old_width, new_width))

    def regroup(x: Tensor) -> Tensor:
        return tf.reshape(x, (-1, x.shape[1] // steps * yields, *after[2:]))

    return _Regrouping(regroup, span=steps, stride=steps, yields=yields)


class _Distributed(PerStep):
    def reference(self, site: Site, clock: Clock, time: int, inputs: list[Signal]) -> list[Signal]:
        """Keras calls the inner layer once per step, which on a long stream takes minutes."""
        signal = site.sequence(inputs)
        return [Signal(on_all_steps(site.call.layer, signal.values, mask=signal.mask))]


@built_in(layers.TimeDistributed)
def _time_distributed(request: Request) -> Step:
    return _Distributed()
