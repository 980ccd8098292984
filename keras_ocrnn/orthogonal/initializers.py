"""Initial values for Ω."""

import functools
import math
import random
from typing import Any

import keras
import numpy as np

from keras_ocrnn.orthogonal.retractions import RETRACTIONS


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class BlockDiagonal(keras.initializers.Initializer):
    """A skew matrix of 2 x 2 blocks `[[0, λ], [-λ, 0]]` that turn by random angles.

    Args:
        retraction: The map under which the angles are uniform: `"cayley"`, `"orthographic"` or
            `"polar"`. `"cayley"` is eq. 2.26 of Zhu's thesis, λ = tan(angle / 2).
        max_angle: The largest angle in radians, at most π/2. Defaults to π/2 for `"cayley"`. The
            others reach 90° only at infinite λ, where a plane cannot learn, and default to 85°.
        seed: An integer that makes the draw repeatable.

    Example:

    ```python
    ko.OrRNN(64, recurrent_initializer=ko.BlockDiagonal("orthographic", max_angle=0.5))
    ```
    """

    def __init__(self, retraction: str = "cayley", max_angle: float | None = None, seed: int | None = None) -> None:
        if retraction not in RETRACTIONS:
            raise ValueError(
                f"Argument `retraction` must be one of {sorted(RETRACTIONS)}. Received: retraction={retraction!r}"
            )
        if max_angle is None:
            max_angle = math.radians(90 if retraction == "cayley" else 85)
        if not 0 <= max_angle <= math.pi / 2:
            raise ValueError(f"Argument `max_angle` must be between 0 and π/2. Received: max_angle={max_angle}")
        self.retraction, self.max_angle, self.seed = retraction, max_angle, seed

    @functools.cached_property
    def _fixed_seed(self) -> int:
        """One for all calls, as in Keras's initializers. `keras.utils.set_random_seed` governs it."""
        return random.getrandbits(64) if self.seed is None else self.seed

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> Any:
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f"`BlockDiagonal` makes square matrices. Received: shape={shape}")
        generator = np.random.default_rng(self._fixed_seed)
        rows = np.arange(0, shape[0] - 1, 2)
        upper = np.zeros(shape)
        upper[rows, rows + 1] = RETRACTIONS[self.retraction].singular_value(
            generator.uniform(0, self.max_angle, len(rows))
        )
        return keras.ops.convert_to_tensor(upper - upper.T, dtype or keras.config.floatx())

    def get_config(self) -> dict[str, Any]:
        return {"retraction": self.retraction, "max_angle": self.max_angle, "seed": self.seed}
