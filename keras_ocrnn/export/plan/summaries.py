"""The rules for layers that reduce a sequence to its mean, its maximum or its last step."""

import tensorflow as tf
from keras import layers

from keras_ocrnn.export.plan.graph import Signal, StackMean
from keras_ocrnn.export.plan.rules import Request, built_in
from keras_ocrnn.export.plan.steps import Site, Step, Windowed
from keras_ocrnn.export.plan.tick import Tick, where
from keras_ocrnn.export.plan.timing import Clock
from keras_ocrnn.native.tensor import Tensor


class _Reduction(Windowed):
    """Has an output from the first step on, over as much of the window as has arrived."""

    def _steps_needed(self, site: Site, clock: Clock) -> int:
        self._size(site, clock)
        return 1

    def advance(self, site: Site, tick: Tick, inputs: list[Signal]) -> list[Signal]:
        reduced = self.reduce(tick, site.sequence(inputs), earlier=self._size(site, tick.clock) - tick.count)
        if isinstance(site.frozen, layers.GlobalAveragePooling2D | layers.GlobalMaxPooling2D):
            return site.call.invoke(site.frozen, [Signal(tf.expand_dims(reduced, 1))])  # It reduces the width too.
        keeps_time_axis = len(site.call.outputs[0].shape) == len(site.call.inputs[0].shape)
        return [Signal(tf.expand_dims(reduced, 1) if keeps_time_axis else reduced)]

    def reduce(self, tick: Tick, signal: Signal, earlier: int) -> Tensor:
        raise NotImplementedError


class Mean(_Reduction):
    """It adds up the whole window at each call, because a running sum would gather rounding without end."""

    def __init__(self, heeds_mask: bool = True) -> None:
        super().__init__()
        self._heeds_mask = heeds_mask

    def reduce(self, tick: Tick, signal: Signal, earlier: int) -> Tensor:
        slots = earlier + tick.count
        if signal.mask is None or not self._heeds_mask:
            values, count = tick.zeroed(signal.values), tick.real_count(slots)
        else:
            real = tick.real(0, tick.count)
            live = signal.mask if real is None else tf.logical_and(signal.mask, real)
            flags = tick.recall("mask", tf.cast(live, signal.values.dtype), earlier)
            values, count = where(live, signal.values), tf.maximum(tf.reduce_sum(flags, 1, keepdims=True), 1)
        mean = tf.reduce_mean(tick.recall("window", values, earlier), 1)
        return mean if count is None else tick.mean_of_real(mean, count, slots)


class Max(_Reduction):
    def reduce(self, tick: Tick, signal: Signal, earlier: int) -> Tensor:
        window = tick.recall("window", signal.values, earlier)
        # The newest step stands in for those that have not come.
        return tf.reduce_max(where(tick.real(-earlier, tick.count), window, window[:, -1:]), 1)


class Last(_Reduction):
    needs_window = False

    def _size(self, site: Site, clock: Clock) -> int:
        return 1

    def reduce(self, tick: Tick, signal: Signal, earlier: int) -> Tensor:
        return tf.squeeze(tick.recall("window", signal.values, earlier), 1)


@built_in(layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D, StackMean)
@built_in(layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D)
def _global_pooling(request: Request) -> Step | None:
    if getattr(request.layer, "data_format", None) == "channels_first":
        return None
    return Max() if isinstance(request.layer, layers.GlobalMaxPooling1D | layers.GlobalMaxPooling2D) else Mean()
