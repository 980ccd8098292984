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
# The rows of `Work.pending`: two reflections in a row, and what each makes of the matrix.
_VECTOR, _IMAGE, _NEXT_VECTOR, _NEXT_IMAGE = range(4)

Square = Annotated[np.ndarray, Axes("size stride", zeroed=False)]


class Work(NamedTuple):
    """`size` is even, so an odd Ω gets a row and a column of zeros. A row has room for whole panels."""

    matrix: Square  # Ω over its largest entry. It is overwritten.
    reflections: Square  # Row k is the v of the k-th reflection, I − v vᵀ.
    vectors: Square  # In the end its rows are the pₖ and rₖ, in the order that `sources` gives.
    pending: Annotated[np.ndarray, Axes("4 stride")]
    band: Annotated[np.ndarray, Axes("size", "float64")]  # The diagonal above the main one.
    sweeps: Annotated[np.ndarray, Axes("sweep_room 2", "int64", zeroed=False)]  # The first and last row of each.
    turns: Annotated[np.ndarray, Axes("turn_room 2", zeroed=False)]  # The cosine and sine of each of their rotations.
    sources: Annotated[np.ndarray, Axes("size", "int64")]  # The rows of `vectors` that are p₀, r₀, p₁, ...
    signed_sigma: Annotated[np.ndarray, Axes("planes", "float64")]  # Where it is negative, so is the rₖ.
    progress: Annotated[np.ndarray, Axes("5", "int64")]


@routine
def _next_reflection(work: Work, k: int) -> None:
    """Finds the reflection that clears row k past the band. The one before it is not yet applied to the matrix."""
    row, pending, size = work.reflections[k], work.pending, len(work.band)
    row[:] = 0
    for j in range(k + 1, size):
        row[j] = work.matrix[k, j] + pending[_IMAGE, k] * pending[_VECTOR, j] - pending[_VECTOR, k] * pending[_IMAGE, j]
    head, rest = np.float64(row[k + 1]), 0.0
    for j in range(k + 2, size):
        rest += np.float64(row[j]) ** 2
    work.band[k], scale = head, 0.0
    if rest >= _NEGLIGIBLE**2:
        work.band[k] = -math.copysign(math.sqrt(head**2 + rest), head)
        scale = math.sqrt(2 / ((head - work.band[k]) ** 2 + rest))
    for j in range(k + 2, size):
        row[j] *= scale
    row[k + 1] = (head - work.band[k]) * scale
    for j in range(size):
        pending[_NEXT_VECTOR, j], pending[_NEXT_IMAGE, j] = row[j], 0


@routine
def _reflect_two_rows(matrix: np.ndarray, pending: np.ndarray, i: int) -> None:
    """With u = vᵀ a, a reflection adds uᵀ vᵀ − v u to the matrix a. The same pass adds up the next reflection's u.

    Only the vectors from the diagonal on are kept. Each past the diagonal also stands for its mirror image.
    """
    first = i // LANES * LANES
    v_upper, u_upper, next_upper = pending[_VECTOR, i], pending[_IMAGE, i], pending[_NEXT_VECTOR, i]
    v_lower, u_lower, next_lower = pending[_VECTOR, i + 1], pending[_IMAGE, i + 1], pending[_NEXT_VECTOR, i + 1]
    mirrored_upper = mirrored_lower = load(at(pending, 0, 0), LANES) * 0.0
    for j in range(first, len(matrix), LANES):
        v, u = load(at(pending, _VECTOR, j), LANES), load(at(pending, _IMAGE, j), LANES)
        upper = load(at(matrix, i, j), LANES) + v * u_upper - u * v_upper
        lower = load(at(matrix, i + 1, j), LANES) + v * u_lower - u * v_lower
        store(at(matrix, i, j), LANES, upper)
        store(at(matrix, i + 1, j), LANES, lower)
        image = at(pending, _NEXT_IMAGE, j)
        store(image, LANES, load(image, LANES) + upper * next_upper + lower * next_lower)
        if j > first:
            following = load(at(pending, _NEXT_VECTOR, j), LANES)
            mirrored_upper, mirrored_lower = mirrored_upper + upper * following, mirrored_lower + lower * following
    # These wait in the dead part of the matrix: a number written now would stall the next read of its vector.
    matrix[i, matrix.shape[1] - 1], matrix[i + 1, matrix.shape[1] - 1] = total(mirrored_upper), total(mirrored_lower)


@routine
def reduce_to_band(work: Work) -> None:
    """Householder's method."""
    matrix, pending, size = work.matrix, work.pending, len(work.band)
    for k in range(size - 1):
        _next_reflection(work, k)
        for i in range((k + 1) // 2 * 2, size, 2):
            _reflect_two_rows(matrix, pending, i)
        for j in range(size):
            pending[_VECTOR, j] = pending[_NEXT_VECTOR, j]
            pending[_IMAGE, j] = 0
        for j in range(k + 1, size):
            pending[_IMAGE, j] = pending[_NEXT_IMAGE, j] - matrix[j, matrix.shape[1] - 1]
    work.reflections[size - 1] = 0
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
    """Fills `WIDE` columns of `vectors` with the reflections' product. One pass applies one and measures the next."""
    vectors, reflections, size = work.vectors, work.reflections, len(work.band)
    for i in range(size):
        vectors[i, column : column + WIDE] = 0
        if column <= i < column + WIDE:
            vectors[i, i] = 1
    along = load_wide(at(reflections, 0, column))
    for k in range(size - 1):
        along_next = along * 0.0
        for i in range(k + 1, size):
            row = load_wide(at(vectors, i, column)) - along * reflections[k, i]
            store_wide(at(vectors, i, column), row)
            along_next = along_next + row * reflections[k + 1, i]
        along = along_next


@routine
def turn_panel(work: Work, column: int) -> None:
    """Applies the recorded rotations to `WIDE` columns. The even rows never meet the odd ones."""
    vectors, turns = work.vectors, work.turns
    for parity in range(2):
        start = 0
        for sweep in range(work.progress[_RECORDED_SWEEPS]):
            low, high = work.sweeps[sweep, 0], work.sweeps[sweep, 1]
            k = low + (low + parity) % 2
            upper = load_wide(at(vectors, k, column))
            while k < high - 1:
                cos, sin = turns[start + k - low, 0], turns[start + k - low, 1]
                lower = load_wide(at(vectors, k + 2, column))
                store_wide(at(vectors, k, column), upper * cos + lower * sin)
                upper, k = upper * -sin + lower * cos, k + 2
            store_wide(at(vectors, k, column), upper)
            start += high - low - 1
