"""From a skew matrix to an orthogonal one."""

import numpy as np


def orthogonality_error(matrix: np.ndarray) -> float:
    """‖WᵀW − I‖_F, in float64."""
    matrix = np.asarray(matrix, np.float64)
    return float(np.linalg.norm(matrix.T @ matrix - np.eye(len(matrix))))
