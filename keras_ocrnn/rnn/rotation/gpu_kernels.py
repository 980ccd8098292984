"""A stack's normalisations and rotations on a GPU, and their gradients, in Triton.

Values are `(channels, steps)`, with the batch's sequences one after the other. All but a block's product works on
each channel or plane alone, so one program takes one of them through the whole batch. An absent array is `None`.
"""

import triton
import triton.language as tl

from keras_ocrnn.rnn.rotation import network, normalization, planes

_CHUNK = tl.constexpr(2048)
_TIME_SPEED, _ANGLE_SPEED = tl.constexpr(planes.TIME_SPEED), tl.constexpr(planes.ANGLE_SPEED)
_FULL_SPEED_TIME_CONSTANT = tl.constexpr(planes.FULL_SPEED_TIME_CONSTANT)
_GAIN, _OFFSET, _NORM_SPEED = tl.constexpr(network.GAIN), tl.constexpr(network.OFFSET), tl.constexpr(network.NORM_SPEED)
_RESOLUTION, _SMALLEST_VARIANCE = tl.constexpr(normalization.RESOLUTION), tl.constexpr(normalization.SMALLEST_VARIANCE)
_USUAL_BATCH = tl.constexpr(normalization.USUAL_BATCH)
_jit = triton.jit(do_not_specialize=["steps", "length"])


@triton.jit
def _live(mask: tl.tensor, at: tl.tensor, steps: int) -> tl.tensor:
    inside = (at >= 0) & (at < steps)
    return inside if mask is None else inside & (tl.load(mask + at, inside, 0) != 0)


@triton.jit
def _activation(
    shifts: tl.tensor, size: tl.constexpr, first_block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This channel's gain, offset, and slope below zero. The input has no shifts."""
    channel, channels = tl.program_id(0), tl.num_programs(0)
    if shifts is None:
        gain, offset, slope = 1.0, 0.0, 1.0
    else:
        gain = (1 + tl.load(shifts + _GAIN * channels + channel) * _NORM_SPEED) * size
        offset = tl.load(shifts + _OFFSET * channels + channel) * _NORM_SPEED * size
        slope = -(channel // 2 % 2).to(tl.float32) if first_block else 0.0
    return gain, offset, slope


@triton.jit
def _dropout_gains(dropout: tl.tensor, at: tl.tensor, live: tl.tensor, length: int) -> tl.tensor:
    return (
        1.0 if dropout is None else tl.load(dropout + at // length * tl.num_programs(0) + tl.program_id(0), live, 0.0)
    )


@triton.jit
def _blend(
    mean: tl.tensor, variance: tl.tensor, other_mean: tl.tensor, other_variance: tl.tensor, share: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    gap = other_mean - mean
    return mean + share * gap, (variance + share * gap * gap) * (1 - share) + other_variance * share


@_jit
def normalize(
    values: tl.tensor,
    mask: tl.tensor,
    live_sequences: tl.tensor,  # Their number, if there is a mask.
    statistics: tl.tensor,  # (3, channels)
    shifts: tl.tensor,  # (3, channels): the block's.
    dropout: tl.tensor,  # (batch, channels)
    output: tl.tensor,  # Zero at masked steps.
    updated: tl.tensor,
    reading: tl.tensor,  # (3, channels): the mean, the inverse deviation, and each value's share in them.
    steps: int,
    length: int,
    size: tl.constexpr,
    first_block: tl.constexpr,
    updating: tl.constexpr,
    prior_sequences: tl.constexpr,
    rate: tl.constexpr,
) -> None:
    channel, channels = tl.program_id(0), tl.num_programs(0)
    start = channel.to(tl.int64) * steps
    mean, variance = tl.load(statistics + channel), tl.load(statistics + channels + channel)
    weight = 0.0
    if updating:
        sums, squares = tl.zeros((_CHUNK,), tl.float64), tl.zeros((_CHUNK,), tl.float64)
        counts = tl.zeros((_CHUNK,), tl.int32)
        for first in tl.range(0, steps, _CHUNK, num_stages=3):
            at = first + tl.arange(0, _CHUNK)
            live = _live(mask, at, steps)
            precise = tl.load(values + start + at, live, 0.0).to(tl.float64)
            sums, squares, counts = sums + precise, squares + precise * precise, counts + live.to(tl.int32)
        count = tl.maximum(tl.sum(counts), 1).to(tl.float64)
        precise_mean = tl.sum(sums) / count
        batch_mean = precise_mean.to(tl.float32)
        batch_variance = tl.maximum(tl.sum(squares) / count - precise_mean * precise_mean, 0.0).to(tl.float32)

        # These are the two shares of `normalization.Rule`.
        sequences = tl.cast(steps // length if mask is None else tl.load(live_sequences), tl.float32)
        seen, counted = tl.load(statistics + 2 * channels + channel), tl.minimum(sequences, 1.0)
        batch_share = sequences / tl.maximum(sequences + prior_sequences * tl.minimum(seen, 1.0), 1.0)
        running_share = tl.maximum(1 / (seen + 1), rate * tl.minimum(sequences / _USUAL_BATCH, 1.0)) * counted
        running_mean, running_variance = _blend(mean, variance, batch_mean, batch_variance, running_share)
        tl.store(updated + channel, running_mean)
        tl.store(updated + channels + channel, running_variance)
        tl.store(updated + 2 * channels + channel, seen + counted)
        mean, variance = _blend(mean, variance, batch_mean, batch_variance, batch_share)
        weight = batch_share / count.to(tl.float32)
    is_constant = variance <= (mean * _RESOLUTION) * (mean * _RESOLUTION) + _SMALLEST_VARIANCE
    inverse_deviation = tl.where(is_constant, 0.0, 1 / tl.sqrt_rn(variance))
    tl.store(reading + channel, mean)
    tl.store(reading + channels + channel, inverse_deviation)
    tl.store(reading + 2 * channels + channel, weight)

    gain, offset, slope = _activation(shifts, size, first_block)
    for first in tl.range(0, steps, _CHUNK, num_stages=3):
        at = first + tl.arange(0, _CHUNK)
        live = _live(mask, at, steps)
        z = (tl.load(values + start + at, live, 0.0) - mean) * (inverse_deviation * gain) + offset
        activated = tl.where(z > 0, z, z * slope) * _dropout_gains(dropout, at, live, length)
        tl.store(output + start + at, tl.where(live, activated, 0.0), at < steps)


@_jit
def normalize_backward(
    values: tl.tensor,
    mask: tl.tensor,
    reading: tl.tensor,
    shifts: tl.tensor,
    dropout: tl.tensor,
    for_output: tl.tensor,
    for_values: tl.tensor,
    for_shifts: tl.tensor,  # (2, channels): for those of the gain and the offset.
    steps: int,
    length: int,
    size: tl.constexpr,
    first_block: tl.constexpr,
) -> None:
    """The first pass adds up what goes through the statistics, and the second subtracts it."""
    channel, channels = tl.program_id(0), tl.num_programs(0)
    start = channel.to(tl.int64) * steps
    mean, inverse_deviation = tl.load(reading + channel), tl.load(reading + channels + channel)
    weight = tl.load(reading + 2 * channels + channel)
    gain, offset, slope = _activation(shifts, size, first_block)
    for_offset, for_gain = 0.0, 0.0
    for last_pass in tl.static_range(2):
        plain, weighted = tl.zeros((_CHUNK,), tl.float32), tl.zeros((_CHUNK,), tl.float32)
        for first in tl.range(0, steps, _CHUNK, num_stages=3):
            at = first + tl.arange(0, _CHUNK)
            live = _live(mask, at, steps)
            centred = tl.load(values + start + at, live, 0.0) - mean
            for_z = tl.load(for_output + start + at, live, 0.0) * _dropout_gains(dropout, at, live, length)
            for_z = tl.where(centred * (inverse_deviation * gain) + offset > 0, for_z, for_z * slope)
            if last_pass:
                direct = for_z - weight * (for_offset + centred * inverse_deviation * for_gain)
                tl.store(for_values + start + at, tl.where(live, direct * (inverse_deviation * gain), 0.0), at < steps)
            else:
                plain, weighted = plain + for_z, weighted + for_z * centred
        if not last_pass:
            for_offset, for_gain = tl.sum(plain), tl.sum(weighted) * inverse_deviation
    tl.store(for_shifts + channel, for_gain * size * _NORM_SPEED)
    tl.store(for_shifts + channels + channel, for_offset * size * _NORM_SPEED)


@triton.jit
def _plane(
    origin: tl.tensor, shifts: tl.tensor, memory: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This plane's retention and angle in float64, each followed by its derivative for its shift."""
    plane, count = tl.program_id(0), tl.num_programs(0)
    first_logit, first_angle = tl.load(origin + plane).to(tl.float64), tl.load(origin + count + plane).to(tl.float64)
    kept = 1 / (1 + tl.exp(-first_logit - tl.load(shifts + plane) * _TIME_SPEED))
    retention = kept * tl.exp(tl.full((), -1 / memory, tl.float64))
    angle_speed = tl.minimum(tl.exp(-first_logit) * _FULL_SPEED_TIME_CONSTANT, 1.0) * _ANGLE_SPEED
    angle = first_angle + tl.load(shifts + count + plane) * angle_speed
    return retention, retention * (1 - kept) * _TIME_SPEED, angle, angle_speed


@triton.jit
def _apply(
    cos: tl.tensor, sin: tl.tensor, x: tl.tensor, y: tl.tensor, own_x: tl.tensor, own_y: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`(cos + i sin) (x + i y) + own`. A factor of zero begins a sequence, and not even a NaN gets past it."""
    begins = (cos == 0) & (sin == 0)
    return tl.where(begins, own_x, cos * x - sin * y + own_x), tl.where(begins, own_y, cos * y + sin * x + own_y)


@triton.jit
def _compose(
    cos: tl.tensor,
    sin: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    next_cos: tl.tensor,
    next_sin: tl.tensor,
    next_x: tl.tensor,
    next_y: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Two steps as one."""
    x, y = _apply(next_cos, next_sin, x, y, next_x, next_y)
    return next_cos * cos - next_sin * sin, next_cos * sin + next_sin * cos, x, y


@triton.jit
def _scan(
    cos: tl.tensor,
    sin: tl.tensor,
    live: tl.tensor,
    begins: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    last_x: tl.tensor,
    last_y: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A chunk's states from its inputs and the state before it, and then its last state."""
    cos, sin = tl.where(begins, 0.0, tl.where(live, cos, 1.0)), tl.where(live & ~begins, sin, 0.0)
    cos, sin, x, y = tl.associative_scan((cos, sin, x, y), 0, _compose)
    x, y = _apply(cos, sin, last_x, last_y, x, y)
    is_last = tl.arange(0, _CHUNK) == _CHUNK - 1
    return x, y, tl.sum(tl.where(is_last, x, 0.0)), tl.sum(tl.where(is_last, y, 0.0))


@_jit
def rotate(
    products: tl.tensor,  # Zero at masked steps.
    mask: tl.tensor,
    origin: tl.tensor,  # (2, planes)
    shifts: tl.tensor,  # Likewise.
    states: tl.tensor,
    steps: int,
    length: int,
    memory: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * 2 * steps
    retention, _, angle, _ = _plane(origin, shifts, memory)
    cos, sin = (retention * tl.cos(angle)).to(tl.float32), (retention * tl.sin(angle)).to(tl.float32)
    gain = tl.sqrt(1 - retention * retention).to(tl.float32)
    last_x, last_y = 0.0, 0.0
    for first in tl.range(0, steps, _CHUNK, num_stages=3):
        at = first + tl.arange(0, _CHUNK)
        x, y = tl.load(products + start + at, at < steps, 0.0), tl.load(products + start + steps + at, at < steps, 0.0)
        live = _live(mask, at, steps)
        x, y, last_x, last_y = _scan(cos, sin, live, at % length == 0, x * gain, y * gain, last_x, last_y)
        tl.store(states + start + at, x, at < steps)
        tl.store(states + start + steps + at, y, at < steps)


@_jit
def rotate_backward(
    products: tl.tensor,
    mask: tl.tensor,
    origin: tl.tensor,
    shifts: tl.tensor,
    states: tl.tensor,
    for_states: tl.tensor,
    for_products: tl.tensor,
    for_shifts: tl.tensor,
    steps: int,
    length: int,
    memory: tl.constexpr,
) -> None:
    """The gradient for the states obeys the same recurrence, backwards and with the opposite angle."""
    start = tl.program_id(0).to(tl.int64) * 2 * steps
    retention, retention_slope, angle, angle_slope = _plane(origin, shifts, memory)
    cos, sin = (retention * tl.cos(angle)).to(tl.float32), (retention * tl.sin(angle)).to(tl.float32)
    gain = tl.sqrt(1 - retention * retention)
    last_x, last_y = 0.0, 0.0
    for_cos, for_sin = tl.zeros((_CHUNK,), tl.float32), tl.zeros((_CHUNK,), tl.float32)
    for_gain = tl.zeros((_CHUNK,), tl.float32)
    for done in tl.range(0, steps, _CHUNK, num_stages=2):
        at = steps - 1 - done - tl.arange(0, _CHUNK)
        real, imaginary, live = start + at, start + steps + at, _live(mask, at, steps)
        x, y = tl.load(for_states + real, at >= 0, 0.0), tl.load(for_states + imaginary, at >= 0, 0.0)
        ends = (at + 1) % length == 0
        x, y, last_x, last_y = _scan(cos, -sin, _live(mask, at + 1, steps), ends, x, y, last_x, last_y)
        x, y = tl.where(live, x, 0.0), tl.where(live, y, 0.0)
        tl.store(for_products + real, x * gain.to(tl.float32), at >= 0)
        tl.store(for_products + imaginary, y * gain.to(tl.float32), at >= 0)
        for_gain += x * tl.load(products + real, at >= 0, 0.0) + y * tl.load(products + imaginary, at >= 0, 0.0)
        follows = (at > 0) & (at % length != 0)
        before_x, before_y = tl.load(states + real - 1, follows, 0.0), tl.load(states + imaginary - 1, follows, 0.0)
        for_cos, for_sin = for_cos + x * before_x + y * before_y, for_sin + y * before_x - x * before_y
    along, across = tl.sum(for_cos.to(tl.float64)), tl.sum(for_sin.to(tl.float64))
    for_retention = along * tl.cos(angle) + across * tl.sin(angle) - tl.sum(for_gain.to(tl.float64)) * retention / gain
    for_angle = (across * tl.cos(angle) - along * tl.sin(angle)) * retention
    tl.store(for_shifts + tl.program_id(0), (for_retention * retention_slope).to(tl.float32))
    tl.store(for_shifts + tl.num_programs(0) + tl.program_id(0), (for_angle * angle_slope).to(tl.float32))
