"""The rotations over whole sequences in a fixed number of products: the portable path.

Within a chunk, every state is a weighted sum of the chunk's inputs. The states at the chunks' ends obey
the same recurrence with longer steps, so they are found in the same way, and then added to the next chunks.
"""

from keras import ops

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation.planes import Planes

# A power of two, so that the angle of a whole chunk has no rounding error.
_CHUNK = 16
# An unknown length is divided this often. What is left, one step in 65,536, is a single chunk.
_LEVELS = 4


def _after(planes: Planes, steps: Tensor) -> Planes:
    """The effect of several steps, for each number in `steps`."""
    steps = ops.expand_dims(ops.cast(steps, planes.angles.dtype), -1)
    return Planes(planes.decay_rates * steps, planes.angles * steps)


def _within_chunks(planes: Planes, chunks: Tensor) -> Tensor:
    """The states of `(chunks, steps, units)`, each chunk starting from zero."""
    count, length, units = ops.shape(chunks)
    times = ops.arange(length)
    lags = times[None, :] - times[:, None]
    decay_rates, angles = _after(planes, ops.maximum(lags, 0))
    sizes = ops.where(lags[..., None] >= 0, ops.exp(-decay_rates), 0)
    cos, sin = sizes * ops.cos(angles), sizes * ops.sin(angles)
    # One matrix for each plane, from (step, part) of the input to (step, part) of the state.
    weights = ops.stack([ops.stack([cos, sin], 2), ops.stack([-sin, cos], 2)], 1)
    weights = ops.transpose(ops.reshape(weights, (2 * length, 2 * length, units // 2)), (2, 0, 1))
    by_plane = ops.transpose(ops.reshape(chunks, (count, length, units // 2, 2)), (2, 0, 1, 3))
    states = ops.matmul(ops.reshape(by_plane, (units // 2, count, 2 * length)), weights)
    states = ops.transpose(ops.reshape(states, (units // 2, count, length, 2)), (1, 2, 0, 3))
    return ops.reshape(states, (count, length, units))


def _from_zero(planes: Planes, inputs: Tensor, levels: int = _LEVELS) -> Tensor:
    rows, length, units = ops.shape(inputs)
    if not levels or (isinstance(length, int) and length <= _CHUNK):
        return _within_chunks(planes, inputs)
    count = (length + _CHUNK - 1) // _CHUNK
    padded = ops.pad(inputs, [(0, 0), (0, count * _CHUNK - length), (0, 0)])
    local = _within_chunks(planes, ops.reshape(padded, (rows * count, _CHUNK, units)))
    local = ops.reshape(local, (rows, count, _CHUNK, units))

    # Bringing the angle back within a half turn keeps the rounding of its multiples small.
    turned = planes.angles * _CHUNK
    per_chunk = Planes(planes.decay_rates * _CHUNK, ops.arctan2(ops.sin(turned), ops.cos(turned)))
    ends = _from_zero(per_chunk, local[:, :, -1], levels - 1)
    starts = ops.pad(ends, [(0, 0), (1, 0), (0, 0)])[:, :-1, None]
    states = local + starts @ _after(planes, ops.arange(1, _CHUNK + 1)).matrix()
    return ops.reshape(ops.reshape(states, (rows, count * _CHUNK, units))[:, :length], (rows, length, units))


def _steps_at(sequences: Tensor, times: Tensor) -> Tensor:
    """`sequences[b, times[b, t]]`, as a gather of whole rows."""
    rows, length, units = ops.shape(sequences)
    return ops.take(ops.reshape(sequences, (rows * length, units)), times + ops.arange(rows)[:, None] * length, axis=0)


def all_states(
    planes: Planes,
    inputs: Tensor,
    initial_state: Tensor | None = None,
    mask: Tensor | None = None,
    state_dropout_mask: Tensor | None = None,
) -> Tensor:
    """`h[t] = h[t - 1] @ planes.matrix() + inputs[t]` for every t. A masked step keeps the state as it is."""
    if mask is not None:
        # With the live steps moved to the front, every step is the same again.
        length = ops.shape(inputs)[1]
        order = ops.argsort(ops.arange(length) + ops.cast(ops.logical_not(mask), "int32") * length, axis=1)
        packed = _steps_at(ops.where(mask[..., None], inputs, 0), order)
        states = all_states(planes, packed, initial_state, None, state_dropout_mask)
        before = ops.zeros_like(states[:, :1]) if initial_state is None else initial_state[:, None]
        return _steps_at(ops.concatenate([before, states], 1), ops.cumsum(ops.cast(mask, "int32"), 1))

    summed = inputs
    if initial_state is not None:
        summed = ops.concatenate([inputs[:, :1] + (initial_state @ planes.matrix())[:, None], inputs[:, 1:]], 1)
    states = _from_zero(planes, summed)
    # A dropped plane keeps nothing of its past.
    return states if state_dropout_mask is None else ops.where(state_dropout_mask[:, None] > 0, states, inputs)
