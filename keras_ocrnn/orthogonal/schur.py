"""The tuned retraction: the real Schur form of a skew matrix, and the gradient through it.

Ω = Σ σₖ (pₖ rₖᵀ − rₖ pₖᵀ) for orthonormal pₖ, rₖ. LAPACK has no routine for skew matrices, and
the symmetric one on ΩᵀΩ squares the condition number. Reflections and rotations applied to Ω
itself give a basis that is orthogonal in float32 however large Ω grows.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from keras_ocrnn.native import threads
from keras_ocrnn.native.matmul import matmul
from keras_ocrnn.native.simd import LANES, at, inline, kernel, load, padded, reads, store, writes
from keras_ocrnn.orthogonal.retractions import Retraction

_NEGLIGIBLE = 1e-9  # Of Ω's largest entry.


@inline
def _tridiagonalize(a: np.ndarray, n: int, above: np.ndarray, q: np.ndarray, work: np.ndarray) -> None:
    """Householder's method: `q.T @ a @ q` gets the superdiagonal `above`. Overwrites `a`."""
    stride = a.shape[1]
    for k in range(n - 1):
        rest = 0.0
        for j in range(k + 2, n):
            rest += np.float64(a[k, j]) ** 2
        head = np.float64(a[k, k + 1])
        if rest < _NEGLIGIBLE**2:
            above[k] = head
            a[k, k + 1] = 0  # Marks the reflection as skipped.
            continue
        above[k] = -math.copysign(math.sqrt(head**2 + rest), head)
        # Row k becomes v, scaled so that the reflection is I − v vᵀ.
        scale = math.sqrt(2 / ((head - above[k]) ** 2 + rest))
        first = (k + 1) // LANES * LANES
        for j in range(first, n):
            a[k, j] = 0.0 if j <= k else (head - above[k] if j == k + 1 else a[k, j]) * scale
        # With u = vᵀ a, the reflected matrix is a + uᵀ vᵀ − v u.
        rows, columns = n - k - 1, n - first
        matmul(1, columns, rows, at(a, k, k + 1), 0, 1, at(a, k + 1, first), stride, at(work, 0, first), 0, False)
        for j in range(first, n, LANES):
            v = load(at(a, k, j), LANES)
            store(at(work, 1, j), LANES, v * -1.0)
            store(at(work, 2, j), LANES, v)
            store(at(work, 3, j), LANES, load(at(work, 0, j), LANES))
        matmul(
            rows,
            columns,
            2,
            at(work, 0, k + 1),
            1,
            stride,
            at(work, 2, first),
            stride,
            at(a, k + 1, first),
            stride,
            True,
        )
    for k in range(n):
        q[k, k] = 1
    for k in range(n - 2, -1, -1):
        if a[k, k + 1] != 0:
            first = (k + 1) // LANES * LANES
            rows, columns = n - k - 1, n - first
            matmul(1, columns, rows, at(a, k, k + 1), 0, 1, at(q, k + 1, first), stride, at(work, 0, first), 0, False)
            for j in range(first, n, LANES):
                store(at(work, 0, j), LANES, load(at(work, 0, j), LANES) * -1.0)
            matmul(rows, columns, 1, at(a, k, k + 1), 1, 0, at(work, 0, first), 0, at(q, k + 1, first), stride, True)


@inline
def _sweep(e: np.ndarray, low: int, high: int, basis: np.ndarray, n: int) -> None:
    """One implicit QR step on rows `low` to `high` of the skew matrix with superdiagonal `e`."""
    # Wilkinson's shift, from the corner of its square.
    last, coupling = e[high - 1] ** 2, e[high - 1] * e[high - 2]
    half = (e[high - 2] ** 2 + (e[high - 3] ** 2 if high - 3 >= low else 0.0) - last) / 2
    shift = last - coupling**2 / (half + math.copysign(math.sqrt(half**2 + coupling**2), half))
    x, y = e[low] ** 2 - shift, -e[low] * e[low + 1]
    for k in range(low, high - 1):
        # Rotate rows k and k + 2 so that y, the entry outside the band, vanishes.
        length = math.sqrt(x * x + y * y)
        c, s = (x / length, y / length) if length > 0 else (1.0, 0.0)
        if k > low:
            e[k - 1] = length
        e[k], e[k + 1] = c * e[k] - s * e[k + 1], s * e[k] + c * e[k + 1]
        if k + 2 < high:
            x, y = e[k], s * e[k + 2]
            e[k + 2] *= c
        for j in range(0, n, LANES):
            upper, lower = load(at(basis, k, j), LANES), load(at(basis, k + 2, j), LANES)
            store(at(basis, k, j), LANES, upper * c + lower * s)
            store(at(basis, k + 2, j), LANES, lower * c - upper * s)


@kernel(reads(1), types.intp, writes(2), writes(1, types.float64), writes(2), writes(2))
def _decompose(
    upper: np.ndarray, n: int, basis: np.ndarray, sigma: np.ndarray, a: np.ndarray, work: np.ndarray
) -> None:
    """Fills rows 2k and 2k + 1 of `basis` with pₖ and rₖ, and `sigma` with σₖ ≥ 0."""
    largest, total = 1e-30, 0.0
    for entry in upper:
        largest = max(largest, abs(np.float64(entry)))
        total += entry
    if not math.isfinite(total):
        sigma.fill(np.nan)
        return
    position, shrink = 0, 1 / largest
    for i in range(n):
        for j in range(i + 1, n):
            a[i, j] = upper[position] * shrink
            a[j, i] = -a[i, j]
            position += 1
    e = np.zeros(n)
    _tridiagonalize(a, n, e, basis, work)
    for i in range(n):
        for j in range(n):
            a[i, j] = basis[j, i]

    # Split planes off the end of the band. Null vectors pair up, from the back, as planes with σ = 0.
    high, planes, nulls, sweeps = n - 1, 0, 0, 0
    basis.fill(0)
    while high >= 0:
        low = high
        while low > 0 and abs(e[low - 1]) > _NEGLIGIBLE:
            low -= 1
        if high - low >= 2:
            _sweep(e, low, high, a, n)
            sweeps += 1
            if sweeps > 30 * n:
                raise ArithmeticError("The Schur decomposition of the recurrent weights did not converge.")
            continue
        if high == low:
            nulls += 1
            for j in range(n):
                basis[len(basis) - nulls, j] = a[low, j]
        else:
            sigma[planes] = abs(e[low]) * largest
            sign = np.float32(math.copysign(1, e[low]))
            for j in range(n):
                basis[2 * planes, j], basis[2 * planes + 1, j] = a[low, j], a[high, j] * sign
            planes += 1
        high = low - 1


@kernel(reads(2), reads(1, types.float64), writes(2), writes(2))
def _rotate(basis: np.ndarray, angle: np.ndarray, rotated: np.ndarray, rotation: np.ndarray) -> None:
    """Fills `rotation` with the matrix that turns each plane by its angle.

    The rounding error in the rows' lengths is divided out. It would otherwise be the modulus of an
    eigenvalue, and compound at every time step.
    """
    for k in range(len(angle)):
        length, count = 0.0, 0
        for row in range(2 * k, 2 * k + 2):
            square = 0.0
            for j in range(len(basis)):
                square += np.float64(basis[row, j]) ** 2
            length, count = length + square, count + (square > 0)
        c, s = math.cos(angle[k]) * count / length, math.sin(angle[k]) * count / length
        for j in range(len(basis)):
            p, r = basis[2 * k, j], basis[2 * k + 1, j]
            rotated[2 * k, j], rotated[2 * k + 1, j] = c * p + s * r, c * r - s * p
    size, stride = basis.shape
    matmul(size, size, size, at(basis, 0, 0), 1, stride, at(rotated, 0, 0), stride, at(rotation, 0, 0), stride, False)


@inline
def _divide_differences(
    g: np.ndarray, sigma: np.ndarray, angle: np.ndarray, slope: np.ndarray, start: int, stop: int
) -> None:
    """The Daleckii-Krein formula on 2 x 2 blocks, in place, for the planes from `start` to `stop`.

    A block is a rotation part plus a reflection part, each one complex number. They are multiplied
    by the conjugate divided differences of exp(iθ) at (σᵢ, σⱼ) and at (σᵢ, −σⱼ).
    """
    w = np.empty(len(sigma), np.complex128)
    for i in range(len(sigma)):
        w[i] = complex(math.cos(angle[i]), -math.sin(angle[i]))
    for i in range(start, stop):
        for j in range(len(sigma)):
            gap, total = sigma[i] - sigma[j], sigma[i] + sigma[j]
            alike = (w[i] - w[j]) * complex(0, 1 / gap) if abs(gap) > 1e-8 * (1 + total) else w[i] * slope[i]
            opposed = (w[i] - w[j].conjugate()) * complex(0, 1 / total) if total > 1e-8 else w[i] * slope[i]
            a, b, c, d = g[2 * i, 2 * j], g[2 * i, 2 * j + 1], g[2 * i + 1, 2 * j], g[2 * i + 1, 2 * j + 1]
            turn, flip = alike * complex(a + d, b - c) * 0.5, opposed * complex(a - d, -b - c) * 0.5
            g[2 * i, 2 * j], g[2 * i, 2 * j + 1] = turn.real + flip.real, turn.imag - flip.imag
            g[2 * i + 1, 2 * j], g[2 * i + 1, 2 * j + 1] = -turn.imag - flip.imag, turn.real - flip.real


@kernel(reads(2), writes(3), *[reads(1, types.float64)] * 3, types.intp, types.intp, writes(2))
def _pull_back(
    basis: np.ndarray,
    work: np.ndarray,
    sigma: np.ndarray,
    angle: np.ndarray,
    slope: np.ndarray,
    start: int,
    stop: int,
    share: np.ndarray,
) -> None:
    """Some planes' share of the gradient for Ω. `work` holds the one for R(Ω), `basis.T`, and two scratch matrices."""
    (size, stride), top, rows = basis.shape, 2 * start, 2 * (stop - start)
    mine, first, second = at(basis, top, 0), at(work, 2, top, 0), at(work, 3, top, 0)
    matmul(rows, size, size, mine, stride, 1, at(work, 0, 0, 0), stride, first, stride, False)
    matmul(rows, size, size, first, stride, 1, at(work, 1, 0, 0), stride, second, stride, False)
    _divide_differences(work[3], sigma, angle, slope, start, stop)
    matmul(rows, size, size, second, stride, 1, at(basis, 0, 0), stride, first, stride, False)
    matmul(size, size, rows, mine, 1, stride, first, stride, at(share, 0, 0), stride, False)


@kernel(reads(3), types.intp, writes(1))
def _fold(shares: np.ndarray, n: int, upper: np.ndarray) -> None:
    """Adds the strict upper triangle of `g - g.T` for each share g."""
    for g in shares:
        position = 0
        for i in range(n):
            for j in range(i + 1, n):
                upper[position] += g[i, j] - g[j, i]
                position += 1


class Factors(NamedTuple):
    """R(Ω), and what its gradient needs."""

    rotation: np.ndarray
    basis: np.ndarray
    sigma: np.ndarray
    angle: np.ndarray


def factorize(upper: np.ndarray, n: int, retraction: Retraction) -> Factors:
    """R(Ω), where `upper` is the strict upper triangle of the n x n matrix Ω."""
    size = n + n % 2
    basis, scratch, sigma = padded(size, size), padded(2 * size + 4, size), np.zeros(size // 2)
    _decompose(upper, n, basis, sigma, scratch[:size], scratch[size:])
    angle = retraction.angle(np, sigma)
    _rotate(basis, angle, scratch[:size], scratch[size:])
    return Factors(scratch[size : size + n, :n], basis, sigma, angle)


def gradient(upstream: np.ndarray, factors: Factors, retraction: Retraction) -> np.ndarray:
    """The gradient for Ω's upper triangle, given the gradient for R(Ω)."""
    n, basis = len(upstream), factors.basis
    size, planes, slope = len(basis), len(factors.sigma), retraction.slope(np, factors.sigma)
    parts = threads.count(8 * size**3, min(planes, 8))
    work = padded(4 + parts, size, size)
    work[0, :n, :n] = upstream
    work[1, :, :size] = basis[:, :size].T

    def share(i: int) -> None:
        _pull_back(
            basis,
            work,
            factors.sigma,
            factors.angle,
            slope,
            planes * i // parts,
            planes * (i + 1) // parts,
            work[4 + i],
        )

    threads.run(share, parts)
    upper = np.zeros(n * (n - 1) // 2, np.float32)
    _fold(work[4:], n, upper)
    return upper
