"""The gradient for Ω from that for W, by the Daleckii-Krein formula in the Schur basis, compiled by Numba."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from keras_ocrnn.native import operation
from keras_ocrnn.native.compiling import routine
from keras_ocrnn.native.frames import Axes, unpack
from keras_ocrnn.native.matmul import multiply
from keras_ocrnn.native.simd import transpose
from keras_ocrnn.native.stages import share
from keras_ocrnn.orthogonal.matrix_kernel import Factors, Sizes, angle_and_slope, sizes_for
from keras_ocrnn.orthogonal.schur import Square

_TRANSPOSE, _INTO_BASIS_RIGHT, _INTO_BASIS_LEFT, _DIVIDE, _OUT_OF_BASIS_RIGHT, _OUT_OF_BASIS_LEFT = range(6)
_LINE = 16  # Numbers in a cache line. Threads write columns in bands this wide.
_BAND = 48  # Rows of the result's triangle that are computed together.
# The rows of `_Space.planes`.
_COS, _SIN, _SLOPE = range(3)


class _Problem(NamedTuple):
    upstream: Annotated[np.ndarray, Axes("rows units")]
    factors: Factors
    scale: Annotated[np.ndarray, Axes("scales")]
    retraction: int
    threads: int


class _Results(NamedTuple):
    omega: Annotated[np.ndarray, Axes("entries", zeroed=False)]


class _Space(NamedTuple):
    """Each step reads one of the matrices and fills the other."""

    first: Square
    second: Square
    planes: Annotated[np.ndarray, Axes("3 planes", "float64")]


class RetractionBackward(NamedTuple):
    given: _Problem
    results: _Results
    scratch: _Space


def _measure(frame: int, address: int) -> int:
    p = unpack(frame, _Problem)
    return operation.report(address, sizes_for(p.upstream.shape[1], len(p.upstream), len(p.scale), p.threads))


def _prepare(frame: int, step: int) -> int:
    p, _, space = unpack(frame, RetractionBackward)
    if step == 0:
        for k in range(len(p.factors.sigma)):
            angle, space.planes[_SLOPE, k] = angle_and_slope(p.retraction, np.float64(p.factors.sigma[k]))
            space.planes[_COS, k], space.planes[_SIN, k] = math.cos(angle), math.sin(angle)
    return step <= _OUT_OF_BASIS_LEFT


@routine
def _turn_and_flip(g: np.ndarray, i: int, j: int) -> tuple[complex, complex]:
    """A 2 x 2 block is a rotation part plus a reflection part, each one complex number."""
    a, b, c, d = g[2 * i, 2 * j], g[2 * i, 2 * j + 1], g[2 * i + 1, 2 * j], g[2 * i + 1, 2 * j + 1]
    return complex(0.5 * (a + d), 0.5 * (b - c)), complex(0.5 * (a - d), -0.5 * (b + c))


@routine
def _put_block(g: np.ndarray, i: int, j: int, turn: complex, flip: complex) -> None:
    g[2 * i, 2 * j], g[2 * i, 2 * j + 1] = turn.real + flip.real, turn.imag - flip.imag
    g[2 * i + 1, 2 * j], g[2 * i + 1, 2 * j + 1] = -turn.imag - flip.imag, turn.real - flip.real


@routine
def _divide_differences(g: np.ndarray, sigma: np.ndarray, planes: np.ndarray, i: int, j: int, skew: np.ndarray) -> None:
    """Fills blocks (i, j) and (j, i) of `d - d.T`, where d is the formula applied to `g`.

    A block's two parts are multiplied by the conjugate divided differences of exp(iθ) at (σᵢ, σⱼ) and at (σᵢ, −σⱼ).
    """
    own, other = complex(planes[_COS, i], -planes[_SIN, i]), complex(planes[_COS, j], -planes[_SIN, j])
    gap, total, slope = np.float64(sigma[i]) - sigma[j], np.float64(sigma[i]) + sigma[j], own * planes[_SLOPE, i]
    alike = (own - other) * complex(0, 1 / gap) if abs(gap) > 1e-8 * (1 + total) else slope
    opposed = (own - other.conjugate()) * complex(0, 1 / total) if total > 1e-8 else slope
    (turn, flip), (mirrored_turn, mirrored_flip) = _turn_and_flip(g, i, j), _turn_and_flip(g, j, i)
    turn = alike * turn - (alike * mirrored_turn).conjugate()
    flip = opposed * flip - opposed.conjugate() * mirrored_flip
    _put_block(skew, i, j, turn, flip)
    _put_block(skew, j, i, -turn.conjugate(), -flip)


@routine
def _upper_rows(call: RetractionBackward, top: int) -> None:
    """A band of the result, from the gradient in `first`, whose rows are still in the basis."""
    p, found, space = call
    n, step = p.upstream.shape[1], len(p.scale) > 1
    bottom = min(top + _BAND, n)
    multiply(p.factors.basis[:, top:bottom].T, space.first[:, top:], space.second[top:bottom, top:n], 0)
    for i in range(top, bottom):
        position, row = i * (2 * n - i - 1) // 2, space.second[i, i + 1 : n]
        for j in range(len(row)):
            found.omega[position + j] = row[j] * p.scale[(position + j) * step]


def _work(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    call = unpack(frame, RetractionBackward)
    (upstream, (basis, based, sigma), _, _, _), _, (first, second, planes) = call
    (rows, n), size = upstream.shape, len(basis)
    mine = share(part, parts, rows if step == _INTO_BASIS_RIGHT else size, False)
    band = slice(mine.start, mine.stop)
    if step == _TRANSPOSE:
        first[band, size:] = 0
        transpose(based[:, band], first[band])
    elif step == _INTO_BASIS_RIGHT:
        multiply(upstream[band], first, second[band, :size], 0)
    elif step == _INTO_BASIS_LEFT:
        multiply(basis[band, :rows], second, first[band, :size], 0)
    elif step == _DIVIDE:
        for top in range(part * _LINE // 2, len(sigma), parts * _LINE // 2):
            for j in range(top, len(sigma)):
                for i in range(top, min(top + _LINE // 2, j + 1)):
                    _divide_differences(first, sigma, planes, i, j, second)
    elif step == _OUT_OF_BASIS_RIGHT:
        multiply(second[band, :size], basis, first[band, :n], 0)
    else:
        for top in range(part * _BAND, n, parts * _BAND):
            _upper_rows(call, top)
    return 0


BACKWARD = operation.Operation(
    RetractionBackward, operation.Sizing(Sizes._fields, _measure), _prepare, _work, parts_per_worker=2
)
