"""Rounding W so that the error does not compound over time.

Two things keep it small. W starts block-diagonal and its 2 x 2 blocks stay far larger than its
other entries, so they are taken out and applied at higher precision, which leaves a much finer
grid for the rest. Then the rest is rounded with W's eigenbasis in mind: entry (i, j) of the error
feeds mode i into mode j at every step, and those contributions cancel or fade after about
1 / |1 − λᵢ conj(λⱼ)| steps.
Only the few entries near the diagonal add up, and n² choices of rounding can zero them.
"""

import numpy as np

_HORIZON = 1000  # Time steps over which the error is weighed.


def split(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """W as `(own, partner, rest)`: `h @ W = h * own + swap_pairs(h) * partner + h @ rest`."""
    columns = np.arange(len(matrix))
    partners = np.minimum(columns ^ 1, len(matrix) - 1)
    own = matrix[columns, columns]
    partner = np.where(partners == columns, 0, matrix[partners, columns])
    rest = matrix - np.diag(own)
    rest[partners, columns] -= partner
    return own, partner, rest


def to_int8_grid(rest: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`rest`, a part of W = `matrix`, moved to where 8-bit quantisation per column leaves it alone."""
    n = len(matrix)
    step = np.maximum(np.abs(rest).max(axis=0), 1e-12) / 127
    eigenvalues, modes = np.linalg.eig(matrix.astype(np.float64))
    modes = np.linalg.qr(modes)[0].astype(np.complex64)  # Equal eigenvalues need not get orthogonal vectors.
    distance = np.abs(1 - eigenvalues[:, None] * eigenvalues.conj())
    weight = (1 / (distance**2 + (2 / _HORIZON) ** 2)).astype(np.float32)
    share = np.abs(modes) ** 2
    curvature = share @ weight @ share.T

    def cost_and_gradient(levels: np.ndarray) -> tuple[float, np.ndarray]:
        error = levels * step - rest
        gradient = (modes @ (weight * (modes.conj().T @ error @ modes)) @ modes.conj().T).real
        return float(np.vdot(error, gradient)), gradient

    levels = np.round(rest / step)
    free = np.abs(levels) < 127  # The largest entry of a column sets its step.
    cost, gradient = cost_and_gradient(levels)
    count = n
    for _ in range(min(300, 10**10 // n**3)):  # Some seconds at most.
        # Move the `count` entries that gain most by one level each; fewer if they interfere.
        move = -np.sign(gradient)
        gain = (step * (2 * np.abs(gradient) - step * curvature) * (free & (np.abs(levels + move) <= 127))).ravel()
        best = np.argpartition(-gain, count - 1)[:count]
        best = best[gain[best] > 0]
        trial = levels.copy()
        trial.flat[best] += move.flat[best]
        trial_cost, trial_gradient = cost_and_gradient(trial)
        if trial_cost < cost:
            levels, cost, gradient, count = trial, trial_cost, trial_gradient, min(count + 1 + count // 4, n)
        elif count > 1:
            count //= 2
        else:
            break
    return levels * step
