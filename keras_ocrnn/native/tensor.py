"""Names for values whose classes Keras does not publish, and the functions that go with each kind."""

from types import ModuleType
from typing import Any, TypeAlias

import keras
import numpy as np

# A tensor of the backend in use. The backends' classes share no base.
Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]


def library_for(value: Tensor) -> ModuleType:
    """NumPy for its arrays and `keras.ops` for tensors, so that the kernels and the portable path share a formula."""
    return np if isinstance(value, np.ndarray) else keras.ops
