"""W = R(Ω) B from the Schur form of Ω, compiled by Numba."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from numba.extending import register_jitable

from keras_ocrnn.native import memo, operation, stages
from keras_ocrnn.native.compiling import routine
from keras_ocrnn.native.frames import Axes, unpack
from keras_ocrnn.native.matmul import multiply
from keras_ocrnn.native.simd import LANES, WIDE, copy, padded_width
from keras_ocrnn.native.stages import share
from keras_ocrnn.orthogonal import base_point, retractions, schur
from keras_ocrnn.orthogonal.schur import Square

_LARGEST_SIGMA = 1e30  # Every retraction has long reached its last angle there, and float32 still holds it.
_MOST_REPAIRS = 200
# The words of `_Space.notes`.
_PHASE, _BASE_IS_DENSE, _LARGEST_ENTRY = range(3)
_REFLECT, _TURN, _GATHER, _MULTIPLY = range(4)

for _function in retractions.FORMULAS:
    register_jitable(_function)
_CAYLEY, _POLAR = retractions.Cayley.NUMBER, retractions.Polar.NUMBER


@routine
def angle_and_slope(retraction: int, sigma: float) -> tuple[float, float]:
    """θ(σ) and its derivative."""
    if retraction == _CAYLEY:
        return retractions.cayley_angle(np, sigma), retractions.cayley_slope(np, sigma)
    if retraction == _POLAR:
        return retractions.polar_angle(np, sigma), retractions.polar_slope(np, sigma)
    return retractions.orthographic_angle(np, sigma), retractions.orthographic_slope(np, sigma)


class Sizes(NamedTuple):
    workers: int
    units: int
    rows: int  # How many of W's, from the first, are wanted.
    entries: int
    scales: int
    size: int
    planes: int
    stride: int
    sweep_room: int
    turn_room: int


@routine
def sizes_for(units: int, rows: int, scales: int, threads: int) -> Sizes:
    size, entries = units + units % 2, units * (units - 1) // 2
    return Sizes(
        workers=stages.thread_count(8 * size**3, threads),
        units=units,
        rows=min(rows, units),
        entries=entries,
        scales=1 if scales == 1 else entries,
        size=size,
        planes=size // 2,
        stride=padded_width(-(-size // WIDE) * WIDE),
        sweep_room=2 * size,
        turn_room=size * size,
    )


class _Problem(NamedTuple):
    omega: Annotated[np.ndarray, Axes("entries")]  # The strict upper triangle of Ω, over `scale`.
    scale: Annotated[np.ndarray, Axes("scales")]
    base: Annotated[np.ndarray, Axes("units units", optional=True)]
    signs: Annotated[np.ndarray, Axes("units", optional=True)]  # In place of `base`.
    retraction: int
    rows: int
    matrix_slot: int  # Of `memo`.
    base_slot: int
    threads: int


class Factors(NamedTuple):
    """What the gradient needs."""

    basis: Square  # Rows 2k and 2k + 1 are pₖ and rₖ.
    based: Square  # `basis @ B`
    sigma: Annotated[np.ndarray, Axes("planes", zeroed=False)]


class _Results(NamedTuple):
    matrix: Annotated[np.ndarray, Axes("rows units", zeroed=False)]
    factors: Factors


class _Space(NamedTuple):
    work: schur.Work
    base: Square  # The nearest base point. If it is diagonal, its first row holds the signs.
    settings: Annotated[np.ndarray, Axes("2")]
    notes: Annotated[np.ndarray, Axes("3", "float64")]


class RetractionForward(NamedTuple):
    given: _Problem
    results: _Results
    scratch: _Space


def _measure(frame: int, address: int) -> int:
    p = unpack(frame, _Problem)
    return operation.report(address, sizes_for(max(len(p.base), len(p.signs)), p.rows, len(p.scale), p.threads))


@routine
def _is_diagonal(matrix: np.ndarray) -> bool:
    for i in range(len(matrix)):
        others = -np.int64(matrix[i, i] != 0)
        for j in range(len(matrix)):
            others += matrix[i, j] != 0
        if others:
            return False
    return True


@routine
def _make_orthogonal(base: np.ndarray, gram: np.ndarray, product: np.ndarray) -> None:
    """Newton-Schulz steps to the polar factor, as in `base_point.nearest`. An orthogonal matrix stays as it is."""
    n = len(base)
    for step in range(_MOST_REPAIRS):
        multiply(base.T, base, gram, 0)
        error = squares = 0.0
        for i in range(n):
            squares += gram[i, i]
            gram[i, i] -= 1
            for j in range(n):
                error = max(error, abs(gram[i, j]))
        if step == 0 and error <= base_point.TOLERANCE:
            return
        multiply(base, gram, product, 0)
        # The steps start from singular values of at most 1. One of zero would never grow, so it gets a nudge.
        nudge = 1e-3 if step % base_point.STEPS == base_point.STEPS - 1 and error > 0.5 / n else 0.0
        for i in range(n):
            for j in range(n):
                base[i, j] = base[i, j] - 0.5 * product[i, j] if step else base[i, j] / (math.sqrt(squares) + 1e-30)
            base[i, i] += nudge
        if step and error <= base_point.TOLERANCE:
            return


@routine
def _find_base(p: _Problem, space: _Space) -> None:
    n = max(len(p.base), len(p.signs))
    if _is_diagonal(p.base):
        for j in range(n):
            space.base[0, j] = -1 if (p.signs[j] if len(p.signs) else p.base[j, j]) < 0 else 1
        return
    space.notes[_BASE_IS_DENSE] = True
    keys, values = (p.base.reshape(-1),), (space.base.reshape(-1),)
    if not memo.recall(p.base_slot, keys, values):
        space.base[:] = 0
        for i in range(n):
            copy(p.base[i], space.base[i])
        _make_orthogonal(space.base[:n, :n], space.work.matrix[:n, :n], space.work.vectors[:n, :n])
        memo.remember(p.base_slot, keys, values)


@routine
def _fill_skew(p: _Problem, n: int, matrix: np.ndarray) -> np.float32:
    """Fills in the part of Ω that `schur` reads, over its largest entry. Returns that entry, or NaN."""
    matrix[:] = 0
    largest, check, position, step = np.float32(1e-30), np.float32(0), 0, len(p.scale) > 1
    for i in range(n):
        row = matrix[i, i + 1 : n]
        for j in range(len(row)):
            row[j] = p.omega[position + j] * p.scale[(position + j) * step]
            largest, check = max(largest, abs(row[j])), check + row[j] * np.float32(0)
        position += len(row)
    shrink = np.float32(1) / largest
    for i in range(n):
        row = matrix[i, i + 1 : n]
        for j in range(len(row)):
            row[j] *= shrink
        for j in range(i // LANES * LANES, i):
            matrix[i, j] = -matrix[j, i]
    return largest + check


@routine
def _memo_entry(call: RetractionForward) -> tuple[memo.Vectors, memo.Vectors]:
    p, (matrix, (basis, based, sigma)), space = call
    space.settings[0], space.settings[1] = p.retraction, p.rows
    keys = space.settings, p.omega, p.scale, p.signs, p.base.reshape(-1)
    return keys, (matrix.reshape(-1), basis.reshape(-1), based.reshape(-1), sigma)


def _prepare(frame: int, step: int) -> int:
    call = unpack(frame, RetractionForward)
    p, (matrix, _), space = call
    keys, values = _memo_entry(call)
    if step == 0:
        if memo.recall(p.matrix_slot, keys, values):
            return False
        _find_base(p, space)
        space.notes[_LARGEST_ENTRY] = _fill_skew(p, matrix.shape[1], space.work.matrix)
        if math.isnan(space.notes[_LARGEST_ENTRY]):
            for value in values:
                value[:] = np.nan
            return False
        schur.reduce_to_band(space.work)
    elif space.notes[_PHASE] == _MULTIPLY:
        memo.remember(p.matrix_slot, keys, values)
        return False
    elif space.notes[_PHASE] == _TURN and not schur.is_split(space.work):
        schur.split_into_planes(space.work)
    else:
        space.notes[_PHASE] += 1
    return True


@routine
def _gather(call: RetractionForward, planes: range) -> None:
    """Fills these planes' factors, and puts their rows of `based`, turned by their angles, in `work.matrix`."""
    p, (matrix, (basis, based, sigma)), space = call
    work, n = space.work, matrix.shape[1]
    for row in range(2 * planes.start, 2 * planes.stop):
        sign = np.float32(-1 if row % 2 and work.signed_sigma[row // 2] < 0 else 1)
        source = work.vectors[work.sources[row]]
        basis[row] = based[row] = 0
        for j in range(n):
            basis[row, j] = source[j] * sign
        if not space.notes[_BASE_IS_DENSE]:
            for j in range(n):
                based[row, j] = basis[row, j] * space.base[0, j]
    if space.notes[_BASE_IS_DENSE]:
        mine = slice(2 * planes.start, 2 * planes.stop)
        multiply(basis[mine, :n], space.base, based[mine, :n], 0)
    for k in planes:
        sigma[k] = np.minimum(abs(work.signed_sigma[k]) * space.notes[_LARGEST_ENTRY], _LARGEST_SIGMA)
        angle, _ = angle_and_slope(p.retraction, np.float64(sigma[k]))
        # The rounding error in the rows' lengths would be the modulus of an eigenvalue, and compound at every step.
        first, second, squares = work.vectors[work.sources[2 * k]], work.vectors[work.sources[2 * k + 1]], 0.0
        for j in range(len(basis)):
            squares += np.float64(first[j]) ** 2 + np.float64(second[j]) ** 2
        cos, sin = math.cos(angle) * 2 / squares, math.sin(angle) * 2 / squares
        for j in range(basis.shape[1]):
            work.matrix[2 * k, j] = cos * based[2 * k, j] + sin * based[2 * k + 1, j]
            work.matrix[2 * k + 1, j] = cos * based[2 * k + 1, j] - sin * based[2 * k, j]


def _work(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    call = unpack(frame, RetractionForward)
    _, (matrix, factors), space = call
    work, phase, (rows, n) = space.work, space.notes[_PHASE], matrix.shape
    panels = share(part, parts, -(-len(work.band) // WIDE), False)
    if phase == _REFLECT:
        if part == 0:
            schur.split_into_planes(work)
        for panel in panels:
            schur.reflect_panel(work, panel * WIDE)
    elif phase == _TURN:
        for panel in panels:
            schur.turn_panel(work, panel * WIDE)
    elif phase == _GATHER:
        _gather(call, share(part, parts, len(factors.sigma), False))
    else:
        mine = share(part, parts, rows, False)
        product = work.reflections[mine.start : mine.stop, :n]
        multiply(factors.basis[:, mine.start : mine.stop].T, work.matrix, product, 0)
        for i in mine:
            copy(work.reflections[i, :n], matrix[i])
    return 0


FORWARD = operation.Operation(
    RetractionForward, operation.Sizing(Sizes._fields, _measure), _prepare, _work, parts_per_worker=4
)
