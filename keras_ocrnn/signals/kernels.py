"""The mel power of `MFCC` and the lengths of its clips, compiled by Numba.

A vector holds one number from each of several frames, so the transform is plain arithmetic on vectors.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from keras_ocrnn.native import operation, stages
from keras_ocrnn.native.compiling import routine
from keras_ocrnn.native.frames import Axes, unpack
from keras_ocrnn.native.simd import LANES, at, if_less, largest, load, store, total

_REAL, _IMAGINARY = range(2)


class _Sizes(NamedTuple):
    workers: int
    rows: int
    samples: int
    frames: int
    frame_length: int
    half: int
    bins: int
    mels: int


class _Problem(NamedTuple):
    x: Annotated[np.ndarray, Axes("rows samples")]
    frames: Annotated[np.ndarray, Axes("frames 0")]  # Only its length counts, which a graph may not know yet.
    window: Annotated[np.ndarray, Axes("frame_length")]
    filters: Annotated[np.ndarray, Axes("mels bins")]
    hop: int
    lead: int  # The zeros before a clip.
    preemphasis: float
    normalize: bool
    causal: bool
    threads: int


class _Power(NamedTuple):
    power: Annotated[np.ndarray, Axes("rows frames mels")]


class _Space(NamedTuple):
    twiddles: Annotated[np.ndarray, Axes("2 bins")]  # exp(−2πik / frame_length)
    reversed_bits: Annotated[np.ndarray, Axes("half", "int64")]
    bands: Annotated[np.ndarray, Axes("mels 2", "int64")]  # Where each filter starts and stops.
    samples: Annotated[np.ndarray, Axes(f"workers {LANES} frame_length")]
    spectrum: Annotated[np.ndarray, Axes(f"workers half 2 {LANES}")]
    power: Annotated[np.ndarray, Axes(f"workers bins {LANES}")]
    mel: Annotated[np.ndarray, Axes("workers 16")]


class MelPower(NamedTuple):
    given: _Problem
    results: _Power
    scratch: _Space


def _measure(frame: int, address: int) -> int:
    p = unpack(frame, _Problem)
    (rows, samples), length = p.x.shape, len(p.window)
    sizes = _Sizes(
        workers=stages.thread_count(100 * len(p.frames) * length * rows, min(rows, p.threads)),
        rows=rows,
        samples=samples,
        frames=len(p.frames),
        frame_length=max(2 ** int(math.log2(length + 0.5)), 2),
        half=length // 2,
        bins=length // 2 + 1,
        mels=len(p.filters),
    )
    return operation.report(address, sizes)


@routine
def _length(clip: np.ndarray) -> int:
    """Without the zeros at its end."""
    length = len(clip)
    while length and clip[length - 1] == 0:
        length -= 1
    return length


class _Level(NamedTuple):
    mean: np.float32
    scale: np.float32


@routine
def _level(clip: np.ndarray) -> _Level:
    """What takes away the clip's mean, and scales its peak to 1."""
    highest = lowest = load(at(clip, 0), 0) + clip[0]
    sum_of_all, whole = 0.0, len(clip) // LANES * LANES
    for start in range(0, whole, 256):
        sums = load(at(clip, 0), 0)
        for j in range(start, min(start + 256, whole), LANES):
            values = load(at(clip, j), LANES)
            sums = sums + values
            highest, lowest = if_less(highest, values, values, highest), if_less(values, lowest, values, lowest)
        sum_of_all += total(sums)
    high, low = largest(highest), -largest(0.0 - lowest)
    for value in clip[whole:]:
        sum_of_all, high, low = sum_of_all + value, max(high, value), min(low, value)
    mean = np.float32(sum_of_all / len(clip))
    return _Level(mean, np.float32(1 / (max(high - mean, mean - low) + 1e-30)))


@routine
def _emphasize(clip: np.ndarray, start: int, level: _Level, preemphasis: float, target: np.ndarray) -> None:
    """Steps 1 and 2 for the samples from `start` on, with zeros outside the clip."""
    first, stop = min(max(1 - start, 0), len(target)), min(len(clip) - start, len(target))
    target[:first] = 0
    target[max(stop, 0) :] = 0
    if start <= 0 < start + len(target) and len(clip):
        target[-start] = (clip[0] - level.mean) * level.scale
    if stop > first:
        now, before, inside = clip[start + first :], clip[start + first - 1 :], target[first:stop]
        for j in range(len(inside)):
            inside[j] = ((now[j] - level.mean) - np.float32(preemphasis) * (before[j] - level.mean)) * level.scale


@routine
def _transform(spectrum: np.ndarray, twiddles: np.ndarray) -> None:
    """The complex Fourier transform in place, of points in bit-reversed order."""
    count, gap = len(spectrum), 1
    while gap < count:
        for k in range(gap):
            cos, sin = twiddles[_REAL, k * count // gap], twiddles[_IMAGINARY, k * count // gap]
            for i in range(k, count, 2 * gap):
                real, imaginary = load(at(spectrum, i + gap, 0, 0), LANES), load(at(spectrum, i + gap, 1, 0), LANES)
                turned = real * cos - imaginary * sin, real * sin + imaginary * cos
                for part in range(2):
                    own = load(at(spectrum, i, part, 0), LANES)
                    store(at(spectrum, i, part, 0), LANES, own + turned[part])
                    store(at(spectrum, i + gap, part, 0), LANES, own - turned[part])
        gap *= 2


@routine
def _real_power(spectrum: np.ndarray, twiddles: np.ndarray, power: np.ndarray) -> None:
    """The power of real frames, from the transform of their even samples plus i times their odd ones."""
    count = len(spectrum)
    for k in range(count + 1):
        own, other = k & (count - 1), (count - k) & (count - 1)
        a, b = load(at(spectrum, own, _REAL, 0), LANES), load(at(spectrum, own, _IMAGINARY, 0), LANES)
        c, d = load(at(spectrum, other, _REAL, 0), LANES), load(at(spectrum, other, _IMAGINARY, 0), LANES)
        cos, sin = twiddles[_REAL, k], twiddles[_IMAGINARY, k]
        real, imaginary = a + c + (b + d) * cos + (a - c) * sin, b - d + (b + d) * sin - (a - c) * cos
        store(at(power, k, 0), LANES, (real * real + imaginary * imaginary) * 0.25)


@routine
def _frames(call: MelPower, clip: np.ndarray, level: _Level, first: int, target: np.ndarray, part: int) -> None:
    """Fills `target` with the mel power of up to `LANES` frames, from the one with this number."""
    p, _, space = call
    spectrum, power = space.spectrum[part], space.power[part]
    samples = space.samples[part]
    for lane in range(len(target)):
        _emphasize(clip, (first + lane) * p.hop - p.lead, level, p.preemphasis, samples[lane])
    for i, place in enumerate(space.reversed_bits):
        for half in range(2):
            for lane in range(LANES):
                spectrum[place, half, lane] = samples[lane, 2 * i + half] * p.window[2 * i + half]
    _transform(spectrum, space.twiddles)
    _real_power(spectrum, space.twiddles, power)
    mel = space.mel[part]
    for m in range(len(p.filters)):
        sums = load(at(mel, 0), 0)
        for k in range(space.bands[m, 0], space.bands[m, 1]):
            sums = sums + load(at(power, k, 0), LANES) * p.filters[m, k]
        store(at(mel, 0), LANES, sums)
        for lane in range(len(target)):
            target[lane, m] = mel[lane]


def _prepare(frame: int, step: int) -> int:
    p, _, space = unpack(frame, MelPower)
    if step == 0:
        half = len(space.reversed_bits)
        for k in range(half + 1):
            space.twiddles[_REAL, k] = math.cos(math.pi * k / half)
            space.twiddles[_IMAGINARY, k] = -math.sin(math.pi * k / half)
        for i in range(1, half):
            space.reversed_bits[i] = space.reversed_bits[i // 2] // 2 + i % 2 * (half // 2)
        for m, weights in enumerate(p.filters):
            space.bands[m, 0], space.bands[m, 1] = len(weights) - _length(weights[::-1]), _length(weights)
    return step == 0


def _work(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    call = unpack(frame, MelPower)
    p, (power,), _ = call
    for b in stages.share(part, parts, len(p.x), False):
        clip = p.x[b, : p.x.shape[1] if p.causal else _length(p.x[b])]
        level = _level(clip) if p.normalize and len(clip) else _Level(np.float32(0), np.float32(1))
        live = power[b, : len(clip) // p.hop + 1]
        for first in range(0, len(live), LANES):
            _frames(call, clip, level, first, live[first : first + LANES], thread)
    return 0


MEL_POWER = operation.Operation(MelPower, operation.Sizing(_Sizes._fields, _measure), _prepare, _work, 4)


class _Clips(NamedTuple):
    x: Annotated[np.ndarray, Axes("rows samples")]
    hop: int


class _Counts(NamedTuple):
    hops: Annotated[np.ndarray, Axes("rows 1")]  # The whole hops in each clip. float32 holds up to 2²⁴ of them.


class _Nothing(NamedTuple):
    pass


class ClipLengths(NamedTuple):
    given: _Clips
    results: _Counts
    scratch: _Nothing


def _measure_clips(frame: int, address: int) -> int:
    return operation.report(address, (1, *unpack(frame, _Clips).x.shape))


def _count_hops(frame: int, step: int) -> int:
    p, (hops,), _ = unpack(frame, ClipLengths)
    for b in range(len(p.x)):
        hops[b, 0] = _length(p.x[b]) // p.hop
    return False


CLIP_LENGTHS = operation.Operation(
    ClipLengths, operation.Sizing(("workers", "rows", "samples"), _measure_clips), _count_hops
)
