"""Measures of a recurrence. A `source` is a real square matrix, or a cell, layer or model with one cell."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_ocrnn import orthogonal
from keras_ocrnn.diagnostics.resolvent import Resolvent
from keras_ocrnn.rnn.rotation.stack import RotationStack
from keras_ocrnn.rnn.traversal import find_cells

MAX_GRID = 2000
_ON_THE_CIRCLE = 1 + 1e-5  # The moduli that float32 rounding gives an orthogonal matrix.


def as_matrix(source: Any) -> np.ndarray:
    """W in float64."""
    if isinstance(source, keras.Layer):
        cells = find_cells(source)
        if len(cells) != 1:
            raise ValueError(
                f"Expected one built orthogonal cell in '{source.name}', and found {len(cells)}. "
                "Choose among `ko.find_cells(model)`."
            )
        source = cells[0].recurrent_matrix()
    matrix = keras.ops.convert_to_numpy(source) if keras.ops.is_tensor(source) else np.asarray(source)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size or matrix.dtype.kind not in "iuf":
        raise ValueError(f"Expected a real square matrix. Received: shape={matrix.shape}, dtype={matrix.dtype}")
    if not np.isfinite(matrix).all():
        raise ValueError("The recurrent matrix holds NaN or infinity: training has diverged.")
    return matrix.astype(np.float64)


def orthogonality_error(source: Any) -> float:
    """‖WᵀW − I‖_F."""
    return orthogonal.orthogonality_error(as_matrix(source))


def spectrum(source: Any) -> np.ndarray:
    """The eigenvalues of W."""
    return np.linalg.eigvals(as_matrix(source)).astype(complex)


@dataclass(frozen=True)
class Pseudospectrum:
    """`sigma[i, j]` is the smallest singular value of zI − W at z = `real[j]` + i `imaginary[i]`.

    The ε-pseudospectrum, the eigenvalues of all matrices within ε of W, is where `sigma <= ε`.
    """

    real: np.ndarray
    imaginary: np.ndarray
    sigma: np.ndarray
    eigenvalues: np.ndarray


def pseudospectrum(source: Any, grid: int = 200, radius: float | None = None) -> Pseudospectrum:
    """The pseudospectra of W on a square of `grid` x `grid` points that reaches `radius` from 0.

    The default radius leaves a margin around the unit circle and the eigenvalues.
    """
    if not isinstance(grid, int) or not 2 <= grid <= MAX_GRID:
        raise ValueError(f"Argument `grid` must be an integer from 2 to {MAX_GRID}. Received: grid={grid!r}")
    if radius is not None and not 0 < radius < np.inf:
        raise ValueError(f"Argument `radius` must be positive. Received: radius={radius}")
    resolvent = Resolvent(as_matrix(source))
    axis = np.linspace(-1, 1, grid) * (radius or 1.3 * max(1, np.abs(resolvent.eigenvalues).max()))
    return Pseudospectrum(
        axis, axis, resolvent.smallest_singular_value(axis + 1j * axis[:, None]), resolvent.eigenvalues
    )


def kreiss_constant(source: Any) -> float:
    """The supremum of (|z| − 1) ‖(zI − W)⁻¹‖ over |z| > 1, found by a search that zooms in on a grid.

    Some power of W has at least this norm. It is 1 for an orthogonal matrix, and infinite if an
    eigenvalue lies outside the unit circle.
    """
    resolvent = Resolvent(as_matrix(source))
    if np.abs(resolvent.eigenvalues).max() > _ON_THE_CIRCLE:
        return np.inf
    if resolvent.is_normal:
        return 1.0
    # Distances from the circle, as logarithms. Peaks near the circle are narrow, and lie at eigenvalues.
    logs, angles = np.linspace(-3, 2, 21), np.concatenate([np.linspace(0, np.pi, 64), np.angle(resolvent.eigenvalues)])
    best, window = 1.0, np.linspace(-1, 1, 9)
    for zoom in range(6):
        distances = 10 ** np.maximum(logs, -3)[:, None]
        values = distances / resolvent.smallest_singular_value((1 + distances) * np.exp(1j * angles))
        i, j = np.unravel_index(values.argmax(), values.shape)
        best, logs, angles = (
            max(best, values[i, j]),
            logs[i] + 0.25 * window / 3**zoom,
            angles[j] + 0.05 * window / 3**zoom,
        )
    return float(best)


def summary(source: Any) -> dict[str, float]:
    """The orthogonality error, the least and greatest modulus of an eigenvalue, and the Kreiss constant."""
    matrix = as_matrix(source)
    moduli = np.abs(spectrum(matrix))
    return {
        "orthogonality_error": orthogonality_error(matrix),
        "smallest_modulus": float(moduli.min()),
        "spectral_radius": float(moduli.max()),
        "kreiss_constant": kreiss_constant(matrix),
    }


def time_scales(stack: RotationStack) -> dict[str, float]:
    """The shortest, the median and the longest time constant of each block, in steps."""
    by_block = np.percentile(keras.ops.convert_to_numpy(stack.time_constants()), [0, 50, 100], axis=1).T
    return {
        f"block_{block}_{name}_time_constant": float(value)
        for block, values in enumerate(by_block)
        for name, value in zip(("shortest", "median", "longest"), values, strict=True)
    }
