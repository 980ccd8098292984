"""The smallest singular value of zI − W at many points z."""

import numpy as np

_NORMAL = 1e-5  # A departure from normality below this is float32 rounding.
_POINTS = 512  # Solved together; their vectors should stay in the cache.
_BLOCK = 16
_CHECK_EVERY = 6
_TOLERANCE = 1e-5


def _solve_lower(lower: np.ndarray, inverses: np.ndarray, x: np.ndarray) -> None:
    """Solves (z − L) y = x in place, one z to a column, given 1 / (z − diag L) as `inverses`."""
    for start in range(0, len(lower), _BLOCK):
        stop = min(start + _BLOCK, len(lower))
        x[start:stop] += lower[start:stop, :start] @ x[:start]
        for i in range(start, stop):
            x[i] += lower[i, start:i] @ x[start:i]
            x[i] *= inverses[i]


def _real_dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a.view(float), b.view(float)).reshape(-1, 2).sum(1)


class Resolvent:
    """One Schur decomposition W = U T Uᴴ, after which each point costs triangular solves and no SVD."""

    def __init__(self, matrix: np.ndarray) -> None:
        import scipy.linalg

        triangle = scipy.linalg.schur(matrix, output="complex")[0]
        self.eigenvalues = np.diagonal(triangle)
        self.is_normal = bool(np.linalg.norm(np.triu(triangle, 1), 2) <= _NORMAL * np.abs(triangle).max())
        self._adjoint, self._reversed = np.ascontiguousarray(triangle.conj().T), triangle[::-1, ::-1].copy()

    def smallest_singular_value(self, points: np.ndarray) -> np.ndarray:
        # W is real, so a point and its conjugate have the same value.
        z, places = np.unique(np.round(points.real + 1j * np.abs(points.imag), 13), return_inverse=True)
        with np.errstate(all="ignore"):  # At an eigenvalue the resolvent overflows, and the answer is 0.
            values = [self._at(z[start : start + _POINTS]) for start in range(0, len(z), _POINTS)]
        return np.concatenate(values)[places].reshape(points.shape)

    def _at(self, z: np.ndarray) -> np.ndarray:
        if self.is_normal:
            return np.abs(z - self.eigenvalues[:, None]).min(axis=0)
        # Lanczos's method for the largest eigenvalue of (z − T)⁻¹ (z − T)⁻ᴴ, at all points at once.
        n, inverses = len(self.eigenvalues), 1 / (z - self.eigenvalues[:, None])
        # The start leans towards the nearest eigenvalues, where it would end for a normal matrix.
        q = np.abs(inverses) ** 2 * np.exp(2j * np.pi * np.random.default_rng(0).random((n, 1)))
        q /= np.sqrt(_real_dot(q, q))
        previous, beta = np.zeros_like(q), np.zeros(len(z))
        largest, open_points, coefficients = np.zeros(len(z)), np.arange(len(z)), np.zeros((0, 2, len(z)))
        for size in range(1, 2 * n + _CHECK_EVERY):
            v = q.copy()
            _solve_lower(self._adjoint, inverses.conj(), v)
            v = v[::-1].copy()
            _solve_lower(self._reversed, inverses[::-1], v)
            v = v[::-1] - beta * previous
            alpha = _real_dot(q, v)
            v -= alpha * q
            beta = np.sqrt(_real_dot(v, v))
            previous, q = q, v * (1 / np.maximum(beta, 1e-300))
            coefficients = np.concatenate([coefficients, [[alpha, beta]]])
            if size % _CHECK_EVERY:
                continue
            finite, i = np.isfinite(coefficients).all(axis=(0, 1)), np.arange(size)
            tridiagonal = np.zeros((len(open_points), size, size))
            tridiagonal[:, i, i], tridiagonal[:, i[1:], i[:-1]] = coefficients[:, 0].T, coefficients[:-1, 1].T
            tridiagonal[~finite] = 0
            estimate = np.where(finite, np.linalg.eigvalsh(tridiagonal)[:, -1], np.inf)
            going = finite & (estimate > largest[open_points] * (1 + _TOLERANCE))
            largest[open_points] = estimate
            if not going.any():
                break
            open_points, beta, coefficients = open_points[going], beta[going], coefficients[..., going]
            q, previous, inverses = (np.ascontiguousarray(array[:, going]) for array in (q, previous, inverses))
        return largest**-0.5
