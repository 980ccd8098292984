"""Loops over time for each target.

A loop takes `step(inputs, state) -> (output, state)`, a list of batch-major sequences and a list
of initial states. It returns every output (`None` unless `collect`) and the final states.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from keras_ocrnn.native.tensor import Tensor

LoopBody = Callable[[list[Tensor], list[Tensor]], tuple[Tensor, list[Tensor]]]
Loop = Callable[[LoopBody, list[Tensor], list[Tensor], bool], tuple[Tensor, list[Tensor]]]

_LEVELS = 3


def _swap_batch_and_time(x: Tensor) -> Tensor:
    return tf.transpose(x, [1, 0, *range(2, x.shape.rank)])


def _alike(state: list[Tensor], initial: list[Tensor]) -> list[Tensor]:
    """`state`, with the static shapes that the loop started with."""
    for new, old in zip(state, initial, strict=True):
        new.set_shape(old.shape)
    return state


def tensorflow_loop(
    step: LoopBody, sequences: list[Tensor], state: list[Tensor], collect: bool
) -> tuple[Tensor, list[Tensor]]:
    """A loop for the TensorFlow runtime."""
    sequences = [_swap_batch_and_time(x) for x in sequences]
    length = tf.shape(sequences[0])[0]

    def body(t: Tensor, old: list[Tensor], outputs: Tensor) -> Tensor:
        output, new = step([tf.gather(x, t) for x in sequences], old)
        return t + 1, _alike(new, old), outputs.write(t, output) if collect else outputs

    outputs = tf.TensorArray(state[0].dtype, length) if collect else 0
    _, state, outputs = tf.while_loop(lambda t, *_: t < length, body, (0, state, outputs))
    return _swap_batch_and_time(outputs.stack()) if collect else None, state


def _write(buffer: Tensor, rows: Tensor, start: Tensor) -> Tensor:
    written = keras.ops.slice_update(buffer, start * tf.one_hot(0, buffer.shape.rank, dtype=tf.int32), rows)
    written.set_shape(buffer.shape)
    return written


def c_loop(step: LoopBody, sequences: list[Tensor], state: list[Tensor], collect: bool) -> tuple[Tensor, list[Tensor]]:
    """A loop for C, which writes each output to its buffer in place."""
    sequences = [_swap_batch_and_time(x) for x in sequences]
    length, batch, buffers = tf.shape(sequences[0])[0], tf.shape(sequences[0])[1], []
    if collect:
        output = step([x[0] for x in sequences], state)[0]  # Only its static shape is kept.
        buffers = [tf.zeros([length, batch, *output.shape[1:]], output.dtype)]

    def body(t: Tensor, old: list[Tensor], collected: list[Tensor]) -> Tensor:
        output, new = step([tf.gather(x, t) for x in sequences], old)
        return t + 1, _alike(new, old), [_write(buffer, output[None], t) for buffer in collected]

    _, state, buffers = tf.while_loop(lambda t, *_: t < length, body, (0, state, buffers))
    if not collect:
        return None, state
    return tf.ensure_shape(_swap_batch_and_time(buffers[0]), (None, sequences[0].shape[0], *output.shape[1:])), state


def tflite_loop(
    step: LoopBody, sequences: list[Tensor], state: list[Tensor], collect: bool, unroll: int = 1
) -> tuple[Tensor, list[Tensor]]:
    """A loop of builtin TFLite operators, with `unroll` steps to an iteration.

    WHILE copies each loop variable at each iteration, so one buffer of outputs would cost the
    square of the length. The outputs go through nested loops instead, each of which fills a small
    buffer and hands it up.
    """
    sequences = [_swap_batch_and_time(x) for x in sequences]
    length = tf.shape(sequences[0])[0]

    def advance(t: Tensor, old: list[Tensor], count: int) -> tuple[Tensor, list[Tensor]]:
        rows: list[Tensor]
        if count == 1:
            rows = [[tf.gather(x, t) for x in sequences]]
        else:
            rows = list(zip(*(tf.unstack(tf.gather(x, t + tf.range(count)), count) for x in sequences), strict=True))
        new, outputs = old, []
        for inputs in rows:
            output, new = step(list(inputs), new)
            outputs.append(output)
        return tf.stack(outputs), _alike(new, old)

    def sweep(
        start: Tensor, stop: Tensor, state: list[Tensor], buffers: list[Tensor], count: int, origin: Tensor
    ) -> Tensor:
        """Steps from `start` to `stop`, writing the output of step t to row t - origin of `buffers[0]`."""
        stride = tf.shape(buffers[1])[0] if buffers[1:] else count

        def body(t: Tensor, state: list[Tensor], buffer: list[Tensor]) -> Tensor:
            if buffers[1:]:
                state, (rows,) = sweep(t, tf.minimum(t + stride, stop), state, buffers[1:], count, t)
            else:
                rows, state = advance(t, state, count)
            return t + stride, state, [_write(b, rows, t - origin) for b in buffer]

        return tf.while_loop(lambda t, *_: t < stop, body, (tf.convert_to_tensor(start), state, buffers[:1]))[1:]

    buffers = []
    if collect:
        output = step([x[0] for x in sequences], state)[0]  # Only its static shape is kept.
        fan = tf.cast(tf.cast(length // unroll, tf.float32) ** (1 / _LEVELS), tf.int32) + 1
        sizes = [unroll * fan]
        for _ in range(_LEVELS - 2):
            sizes.insert(0, sizes[0] * fan)
        sizes.insert(0, (length + sizes[0] - 1) // sizes[0] * sizes[0])
        batch = sequences[0].shape[1] or tf.shape(sequences[0])[1]
        buffers = [tf.zeros([size, batch, *output.shape[1:]], output.dtype) for size in sizes]
    whole = length // unroll * unroll
    state, outputs = sweep(0, whole, state, buffers, unroll, 0)
    if unroll > 1:
        state, outputs = sweep(whole, length, state, outputs, 1, 0)
    return _swap_batch_and_time(outputs[0][:length]) if collect else None, state
