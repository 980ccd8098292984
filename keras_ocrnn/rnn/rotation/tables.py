"""What the kernels need of the weights and the statistics, and the gradients back from it, compiled by Numba.

This is the arithmetic of `planes.py` and `normalization.py`, one number at a time. In NumPy it would take
longer than a small batch does.
"""

import math
from typing import NamedTuple

import numpy as np

from keras_ocrnn.native.compiling import routine
from keras_ocrnn.rnn.rotation import kernels, network, normalization, planes
from keras_ocrnn.rnn.rotation.kernels import GAIN, OWN, PARTNER
from keras_ocrnn.rnn.rotation.normalization import RESOLUTION, SMALLEST_VARIANCE, USUAL_BATCH


class Block(NamedTuple):
    """One block's weights."""

    kernel: np.ndarray  # (width, units)
    shifts: np.ndarray  # (2, units / 2)
    origin: np.ndarray  # (2, units / 2)
    memory: float


class _Plane(NamedTuple):
    retention: float
    gain: float
    cos: float
    sin: float
    retention_slope: float  # The derivative of the retention for its shift.
    angle_slope: float


@routine
def _plane(block: Block, k: int) -> _Plane:
    first_logit = block.origin[planes.TIME, k]
    logit = np.float64(first_logit) + block.shifts[planes.TIME, k] * planes.TIME_SPEED
    angle_speed = min(math.exp(-first_logit) * planes.FULL_SPEED_TIME_CONSTANT, 1.0) * planes.ANGLE_SPEED
    angle = np.float64(block.origin[planes.ANGLE, k]) + block.shifts[planes.ANGLE, k] * angle_speed
    own_rate = np.logaddexp(0.0, -logit)
    decay_rate = own_rate + 1 / block.memory
    retention = math.exp(-decay_rate)
    slope = -retention * math.expm1(-own_rate) * planes.TIME_SPEED
    gain = math.sqrt(-math.expm1(-2 * decay_rate))
    return _Plane(retention, gain, math.cos(angle), math.sin(angle), slope, angle_speed)


@routine
def fill_block(block: Block, factors: np.ndarray, weights: np.ndarray, transposed: bool) -> None:
    """Fills the two arrays of a `Turn`, but for the bias."""
    width, n = block.kernel.shape
    for j in range(0, n, 2):
        plane = _plane(block, j // 2)
        factors[OWN, j] = factors[OWN, j + 1] = plane.retention * plane.cos
        factors[PARTNER, j], factors[PARTNER, j + 1] = -plane.retention * plane.sin, plane.retention * plane.sin
        factors[GAIN, j] = factors[GAIN, j + 1] = plane.gain
    for i in range(width):
        for j in range(n):
            weights[(j, i) if transposed else (i, j)] = block.kernel[i, j] * factors[GAIN, j]


@routine
def block_gradients(
    block: Block, for_weights: np.ndarray, for_factors: np.ndarray, for_kernel: np.ndarray, for_shifts: np.ndarray
) -> None:
    """Fills the last two arrays from the `Sums` of all threads, which have the thread as their first axis."""
    width, n = block.kernel.shape
    for j in range(0, n, 2):
        plane = _plane(block, j // 2)
        for_gain = for_real = for_imaginary = 0.0
        for part in range(len(for_factors)):
            for_real += for_factors[part, OWN, j] + for_factors[part, OWN, j + 1]
            for_imaginary += for_factors[part, PARTNER, j + 1] - for_factors[part, PARTNER, j]
        for i in range(width):
            for unit in range(j, j + 2):
                total = 0.0
                for part in range(len(for_weights)):
                    total += for_weights[part, i, unit]
                for_kernel[i, unit] = total * plane.gain
                for_gain += total * block.kernel[i, unit]
        for_retention = for_real * plane.cos + for_imaginary * plane.sin - for_gain * plane.retention / plane.gain
        for_angle = (for_imaginary * plane.cos - for_real * plane.sin) * plane.retention
        for_shifts[planes.TIME, j // 2] = for_retention * plane.retention_slope
        for_shifts[planes.ANGLE, j // 2] = for_angle * plane.angle_slope


@routine
def _blend(mean: float, variance: float, other_mean: float, other_variance: float, share: float) -> tuple[float, float]:
    gap = other_mean - mean
    return mean + share * gap, (variance + share * gap * gap) * (1 - share) + other_variance * share


class Seen(NamedTuple):
    """What a batch brings to the statistics. One with no sequences changes nothing."""

    sequences: int
    steps: int
    moments: np.ndarray  # (threads, 2, width): the sums of the values and of their squares


@routine
def normalize(
    rule: normalization.Rule, running: np.ndarray, seen: Seen, reading: np.ndarray, updated: np.ndarray
) -> None:
    """Fills a stage's `reading` as for a gain of 1 and no ReLU, and its `updated` columns of the statistics."""
    batches_seen, count = running[network.BATCHES_SEEN, 0], max(seen.steps, 1)
    batch_share = seen.sequences / max(seen.sequences + rule.prior_sequences * min(batches_seen, 1), 1)
    running_share = max(1 / (batches_seen + 1), rule.rate * min(seen.sequences / USUAL_BATCH, 1))
    for j in range(running.shape[1]):
        mean, variance = np.float64(running[network.MEAN, j]), np.float64(running[network.VARIANCE, j])
        if seen.sequences:
            batch_mean = seen.moments[:, 0, j].sum() / count
            batch_variance = max(seen.moments[:, 1, j].sum() / count - batch_mean**2, 0.0)
            updated[network.MEAN, j], updated[network.VARIANCE, j] = _blend(
                mean, variance, batch_mean, batch_variance, running_share
            )
            updated[network.BATCHES_SEEN, j] = batches_seen + 1
            mean, variance = _blend(mean, variance, batch_mean, batch_variance, batch_share)
        constant = variance <= (mean * RESOLUTION) ** 2 + SMALLEST_VARIANCE
        reading[kernels.SCALE, j] = reading[kernels.INVERSE_DEVIATION, j] = 0 if constant else 1 / math.sqrt(variance)
        reading[kernels.MEAN, j], reading[kernels.SLOPE, j] = mean, 1
        reading[kernels.WEIGHT, j] = batch_share / count


@routine
def add_activation(shifts: np.ndarray, block: int, reading: np.ndarray) -> None:
    """Gives the `reading` of a block's states its learned gain and offset, and its ReLU."""
    size = network.OUTPUT_GAIN if block == len(shifts) - 1 else 1.0
    for j in range(shifts.shape[2]):
        reading[kernels.SCALE, j] *= (1 + shifts[block, network.GAIN, j] * network.NORM_SPEED) * size
        reading[kernels.OFFSET, j] = shifts[block, network.OFFSET, j] * network.NORM_SPEED * size
        reading[kernels.SLOPE, j] = -(j // 2 % 2) if block == 0 else 0


@routine
def activation_gradients(block: int, reading: np.ndarray, for_reading: np.ndarray, for_shifts: np.ndarray) -> None:
    """The gradients for the shifts that `add_activation` reads, from all threads' sums of `read_backward`."""
    speed = network.NORM_SPEED * (network.OUTPUT_GAIN if block == len(for_shifts) - 1 else 1.0)
    for j in range(for_shifts.shape[2]):
        inverse_deviation = reading[kernels.INVERSE_DEVIATION, j]
        for_shifts[block, network.GAIN, j] = for_reading[:, 1, j].sum() * inverse_deviation * speed
        for_shifts[block, network.OFFSET, j] = for_reading[:, 0, j].sum() * speed


@routine
def through_statistics(reading: np.ndarray, for_reading: np.ndarray, to_values: np.ndarray) -> None:
    """Fills `to_values`, in which each value also answers for its share in the mean and in the variance."""
    for j in range(for_reading.shape[2]):
        scale = np.float64(reading[kernels.SCALE, j])
        factor = -reading[kernels.WEIGHT, j] * scale
        from_value = factor * np.float64(reading[kernels.INVERSE_DEVIATION, j]) ** 2 * for_reading[:, 1, j].sum()
        to_values[kernels.FROM_GRADIENT, j], to_values[kernels.FROM_VALUE, j] = scale, from_value
        to_values[kernels.CONSTANT, j] = factor * for_reading[:, 0, j].sum() - from_value * reading[kernels.MEAN, j]
