"""What frozen layers need to know of the runtime that they are written for."""

import functools
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.frozen.loops import Loop, c_loop, tensorflow_loop, tflite_loop
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation.cell import RotationRNNCell
from keras_ocrnn.rnn.rotation.stack import RotationStack

# A minimum with this number changes nothing, and the converter neither removes it nor folds anything across it.
FENCE = np.float32(3.21e38)
_CACHED_WEIGHTS, _MAX_UNROLL = 2**17, 16


def needing_a_new_fence(x: Tensor) -> Tensor:
    """The same values, of which `Target.fence` forgets where they came from."""
    return tf.stop_gradient(x)


def _follows_a_fence(x: Tensor) -> bool:
    waiting, seen = [x.op] if tf.is_symbolic_tensor(x) else [], set()
    while waiting:
        op = waiting.pop()
        if op.type == "Minimum" and np.all(tf.get_static_value(op.inputs[1]) == FENCE):
            return True
        if op not in seen and op.type not in ("StopGradient", "Shape"):
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return False


class Target(NamedTuple):
    """What is being written.

    Attributes:
        is_tflite: Whether it goes through TFLite's converter, as C does too.
        quantize: The mode.
        streaming: Whether the file holds nothing but a streaming call.
        integer_io: Whether inputs and outputs are quantised.
        is_c: Whether it becomes C.
    """

    is_tflite: bool
    quantize: str | None = None
    streaming: bool = False
    integer_io: bool = False
    is_c: bool = False

    @property
    def can_divide(self) -> bool:
        """An integer TFLite file cannot."""
        return self.is_c or self.quantize != "int8"

    @property
    def plain_loop(self) -> Loop:
        """One that takes a step per round."""
        return c_loop if self.is_c else tflite_loop if self.is_tflite else tensorflow_loop

    def fence(self, x: Tensor) -> Tensor:
        """Marks a tensor that is about to meet learned weights. `lite.fences` reads and removes the marks.

        Only what follows a fence is quantised, so a front end or a normalisation ahead of it stays exact. A tensor
        that follows one already gets none, so that the converter may fold one layer's gains into the next.
        """
        if not self.is_tflite or x.dtype != tf.float32 or tf.executing_eagerly() or _follows_a_fence(x):
            return x
        return tf.minimum(x, FENCE)

    def loop(self, cell: keras.Layer) -> Loop:
        """The loop over whole sequences."""
        # A loop of rotations is over chunks of steps already, and unrolling it would double the file.
        if not self.is_tflite or self.quantize or self.streaming or isinstance(cell, RotationRNNCell | RotationStack):
            return self.plain_loop
        # LiteRT keeps a copy of the weights per unrolled step, and they should fit the cache together.
        unroll = int(np.clip(_CACHED_WEIGHTS // max(cell.count_params(), 1), 1, _MAX_UNROLL))
        return functools.partial(tflite_loop, unroll=unroll)
