"""Names for values whose classes Keras does not publish."""

from typing import Any

# A tensor of the backend in use. The backends' classes share no base.
type Tensor = Any
type Shape = tuple[int | None, ...]
