"""The real Schur form of a skew matrix, compiled by Numba.

Ω = Σ σₖ (pₖ rₖᵀ − rₖ pₖᵀ) for orthonormal pₖ, rₖ. LAPACK has no routine for skew matrices, and
the symmetric one on ΩᵀΩ squares the condition number. Reflections and rotations applied to Ω
itself give a basis that is orthogonal in float32 however large Ω grows.

Reflections first reduce Ω to a band, and rotations then split the band into planes. Both are recorded, and are
applied to the basis one panel of columns at a time. A panel stays in the cache, and threads share the panels.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from keras_ocrnn.native.compiling import routine
from keras_ocrnn.native.frames import Axes
from keras_ocrnn.native.simd import LANES, WIDE, at, load, load_wide, store, store_wide, total

_NEGLIGIBLE = 1e-9  # Of Ω's largest entry.
_MOST_SWEEPS = 30  # For each row. About one is usual.
# The words of `Work.progress`. The rows of the band before `_UNSPLIT` are not yet planes.
_UNSPLIT, _PLANES, _NULLS, _SWEEPS, _RECORDED_SWEEPS = range(5)
# The rows of `Work.pending`: a reflection, its image, and the two parts of the next one's image.
_VECTOR, _IMAGE, _NEXT_IMAGE, _MIRRORED, _ZEROS = range(5)

Square = Annotated[np.ndarray, Axes("size stride", zeroed=False)]


class Work(NamedTuple):
    """`size` is even, so an odd Ω gets a row and a column of zeros. A row has room for whole panels."""

    matrix: Square  # Ω over its largest entry. It is overwritten.
    reflections: Square  # Row k is the v of the k-th reflection, I − v vᵀ.
    vectors: Square  # In the end its rows are the pₖ and rₖ, in the order that `sources` gives.
    pending: Annotated[np.ndarray, Axes("5 stride")]
    overlaps: Annotated[np.ndarray, Axes("planes")]  # The product of the v of reflections 2k and 2k + 1.
    band: Annotated[np.ndarray, Axes("size", "float64")]  # The diagonal above the main one.
    sweeps: Annotated[np.ndarray, Axes("sweep_room 2", "int64", zeroed=False)]  # The first and last row of each.
    turns: Annotated[np.ndarray, Axes("turn_room 2", zeroed=False)]  # The cosine and sine of each of their rotations.
    sources: Annotated[np.ndarray, Axes("size", "int64")]  # The rows of `vectors` that are p₀, r₀, p₁, ...
    signed_sigma: Annotated[np.ndarray, Axes("planes", "float64")]  # Where it is negative, so is the rₖ.
    progress: Annotated[np.ndarray, Axes("5", "int64")]


@routine
def _dot(first: np.ndarray, second: np.ndarray) -> float:
    """In float64, with four sums so that the additions overlap."""
    a = b = c = d = 0.0
    for j in range(len(first) // 4):
        a += np.float64(first[4 * j]) * second[4 * j]
        b += np.float64(first[4 * j + 1]) * second[4 * j + 1]
        c += np.float64(first[4 * j + 2]) * second[4 * j + 2]
        d += np.float64(first[4 * j + 3]) * second[4 * j + 3]
    for j in range(len(first) // 4 * 4, len(first)):
        a += np.float64(first[j]) * second[j]
    return a + b + c + d


@routine
def _next_reflection(work: Work, k: int) -> None:
    """Finds the reflection that clears row k past the band. The one before it is not yet applied to the matrix."""
    work.reflections[k] = 0
    rest = slice(k + 1, len(work.band))
    row, entries = work.reflections[k, rest], work.matrix[k, rest]
    v, u = work.pending[_VECTOR, k:], work.pending[_IMAGE, k:]
    for j in range(len(row)):
        row[j] = entries[j] + u[0] * v[j + 1] - v[0] * u[j + 1]
    head, tail_squares = np.float64(row[0]), _dot(row[1:], row[1:])
    work.band[k], scale = head, 0.0
    if tail_squares >= _NEGLIGIBLE**2:
        work.band[k] = -math.copysign(math.sqrt(head**2 + tail_squares), head)
        scale = math.sqrt(2 / ((head - work.band[k]) ** 2 + tail_squares))
    for j in range(len(row)):
        row[j] *= scale
    row[0] = (head - work.band[k]) * scale


@routine
def _reflect_rest(work: Work, k: int) -> None:
    """Applies the pending reflection to the rows after k, and in the same pass finds the next one's image.

    With the image u = vᵀ a, a reflection adds uᵀ vᵀ − v u to the matrix a. Of each row, only the vectors from the
    diagonal on are kept. One that is past the diagonal also stands for its mirror image.
    """
    matrix, pending, following, size = work.matrix, work.pending, work.reflections[k], len(work.band)
    pending[_NEXT_IMAGE] = 0
    for i in range((k + 1) // 2 * 2, size, 2):
        own, below, first = np.uintp(i), np.uintp(i + 1), i // LANES * LANES
        v_upper, u_upper, next_upper = pending[_VECTOR, own], pending[_IMAGE, own], following[own]
        v_lower, u_lower, next_lower = pending[_VECTOR, below], pending[_IMAGE, below], following[below]
        mirrored_upper = mirrored_lower = load(at(following, 0), 0)
        for j in range(first, size, LANES):
            v, u = load(at(pending, _VECTOR, j), LANES), load(at(pending, _IMAGE, j), LANES)
            upper = load(at(matrix, i, j), LANES) + v * u_upper - u * v_upper
            lower = load(at(matrix, i + 1, j), LANES) + v * u_lower - u * v_lower
            store(at(matrix, i, j), LANES, upper)
            store(at(matrix, i + 1, j), LANES, lower)
            image = at(pending, _NEXT_IMAGE, j)
            store(image, LANES, load(image, LANES) + (upper * next_upper + lower * next_lower))
            weights = load(at(following, j) if j > first else at(pending, _ZEROS, 0), LANES)
            mirrored_upper, mirrored_lower = mirrored_upper + upper * weights, mirrored_lower + lower * weights
        pending[_MIRRORED, own], pending[_MIRRORED, below] = total(mirrored_upper), total(mirrored_lower)
    for j in range(size):
        pending[_VECTOR, j] = following[j]
    for j in range(size):
        pending[_IMAGE, j] = (pending[_NEXT_IMAGE, j] - pending[_MIRRORED, j]) if j > k else np.float32(0)


@routine
def reduce_to_band(work: Work) -> None:
    """Householder's method."""
    size = len(work.band)
    for k in range(size - 1):
        _next_reflection(work, k)
        _reflect_rest(work, k)
    work.reflections[size - 1] = 0
    for k in range(0, size, 2):
        work.overlaps[k // 2] = _dot(work.reflections[k, k:size], work.reflections[k + 1, k:size])
    work.progress[_UNSPLIT] = size


@routine
def _sweep(band: np.ndarray, low: int, high: int, turns: np.ndarray) -> None:
    """One implicit QR step on rows `low` to `high`. It records a rotation of rows k and k + 2 for each k."""
    # Wilkinson's shift, from the corner of the matrix's square.
    last, coupling = band[high - 1] ** 2, band[high - 1] * band[high - 2]
    half = (band[high - 2] ** 2 + (band[high - 3] ** 2 if high - 3 >= low else 0.0) - last) / 2
    shift = last - coupling**2 / (half + math.copysign(math.sqrt(half**2 + coupling**2), half))
    x, y = band[low] ** 2 - shift, -band[low] * band[low + 1]
    for k in range(low, high - 1):
        # The rotation makes y, the entry outside the band, vanish. The root and the quotient run side by side.
        square = x * x + y * y
        length = math.sqrt(square)
        cos, sin = (x / square * length, y / square * length) if square > 1e-300 else (1.0, 0.0)
        if k > low:
            band[k - 1] = length
        band[k], band[k + 1] = cos * band[k] - sin * band[k + 1], sin * band[k] + cos * band[k + 1]
        if k + 2 < high:
            x, y = band[k], sin * band[k + 2]
            band[k + 2] *= cos
        turns[k - low, 0], turns[k - low, 1] = cos, sin


@routine
def is_split(work: Work) -> bool:
    return work.progress[_UNSPLIT] == 0


@routine
def split_into_planes(work: Work) -> None:
    """Takes planes off the end of the band, until it `is_split` or there is no room to record more rotations."""
    band, progress, recorded_turns = work.band, work.progress, 0
    progress[_RECORDED_SWEEPS] = 0
    while not is_split(work):
        low = high = progress[_UNSPLIT] - 1
        while low > 0 and abs(band[low - 1]) > _NEGLIGIBLE:
            low -= 1
        if high - low >= 2:
            sweep = progress[_RECORDED_SWEEPS]
            if sweep == len(work.sweeps) or recorded_turns + high - low > len(work.turns):
                return
            _sweep(band, low, high, work.turns[recorded_turns:])
            work.sweeps[sweep, 0], work.sweeps[sweep, 1] = low, high
            recorded_turns += high - low - 1
            progress[_RECORDED_SWEEPS] += 1
            progress[_SWEEPS] += 1
            if progress[_SWEEPS] > _MOST_SWEEPS * len(band):
                work.signed_sigma[:], progress[_UNSPLIT] = np.nan, 0
            continue
        if high == low:  # Null vectors pair up, from the back, as planes with σ = 0.
            progress[_NULLS] += 1
            work.sources[len(band) - progress[_NULLS]] = low
        else:
            plane = progress[_PLANES]
            work.signed_sigma[plane], work.sources[2 * plane], work.sources[2 * plane + 1] = band[low], low, high
            progress[_PLANES] += 1
        progress[_UNSPLIT] = low


@routine
def reflect_panel(work: Work, column: int) -> None:
    """Fills `WIDE` columns of `vectors` with the reflections' product. A pass applies two and measures the next two."""
    vectors, reflections, size = work.vectors, work.reflections, len(work.band)
    for i in range(size):
        vectors[i, column : column + WIDE] = 0
        if column <= i < column + WIDE:
            vectors[i, i] = 1
    along_first, along_second = load_wide(at(reflections, 0, column)), load_wide(at(reflections, 1, column))
    for k in range(0, size, 2):
        along_second = along_second - along_first * work.overlaps[k // 2]
        first, second, following = reflections[k], reflections[k + 1], min(k + 2, size - 2)
        third, fourth = reflections[following], reflections[following + 1]
        along_third = along_fourth = along_first * 0.0
        for i in range(np.uintp(k + 1), np.uintp(size)):
            row = load_wide(at(vectors, i, column)) - along_first * first[i] - along_second * second[i]
            store_wide(at(vectors, i, column), row)
            along_third, along_fourth = along_third + row * third[i], along_fourth + row * fourth[i]
        along_first, along_second = along_third, along_fourth


@routine
def turn_panel(work: Work, column: int) -> None:
    """Applies the recorded rotations to `WIDE` columns. The two rows that a sweep is working on stay in registers."""
    vectors, start = work.vectors, 0
    for low, high in work.sweeps[: work.progress[_RECORDED_SWEEPS]]:
        upper, middle = load_wide(at(vectors, low, column)), load_wide(at(vectors, low + 1, column))
        for k in range(low, high - 1):
            turn = at(work.turns, start + k - low, 0)
            cos, sin, lower = turn[0], turn[1], load_wide(at(vectors, k + 2, column))
            store_wide(at(vectors, k, column), upper * cos + lower * sin)
            upper, middle = middle, lower * cos - upper * sin
        store_wide(at(vectors, high - 1, column), upper)
        store_wide(at(vectors, high, column), middle)
        start += high - low - 1
