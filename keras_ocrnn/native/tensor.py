"""Names for values whose classes Keras does not publish."""

from typing import Any, TypeAlias

# A tensor of the backend in use. The backends' classes share no base.
Tensor: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]
