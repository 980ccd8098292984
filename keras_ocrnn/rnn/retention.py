"""The share of its past that a unit keeps at each step, from a learned number."""

import dataclasses
import math

import numpy as np
import scipy.special
from keras import ops

from keras_ocrnn.native.tensor import Tensor


def sigmoid(logits: Tensor) -> Tensor:
    """For a tensor or a NumPy array."""
    return scipy.special.expit(logits) if isinstance(logits, np.ndarray) else ops.sigmoid(logits)


@dataclasses.dataclass(frozen=True)
class Retention:
    """`retention = exp(-1 / memory) * sigmoid(logit)`, so no logit gives a time constant above `memory`."""

    memory: float

    def __call__(self, logits: Tensor) -> Tensor:
        return sigmoid(logits) * math.exp(-1 / self.memory)

    def decay_rates(self, logits: Tensor) -> Tensor:
        """`-log(retention)`, which is 1 / time constant, without the rounding of a number so near to 1."""
        return ops.softplus(-logits) + 1 / self.memory

    @staticmethod
    def logits(time_constants: Tensor) -> Tensor:
        """Those that give these time constants, before `memory` adds its own forgetting."""
        library = np if isinstance(time_constants, np.ndarray) else ops
        return -library.log(library.expm1(1 / time_constants))
