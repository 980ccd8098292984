"""Batch normalisation that also works for small batches. It takes tensors or NumPy arrays.

In training the batch is pooled with the running statistics, which count as a few more sequences. With the
batch's own statistics alone, a batch of one would lose each sequence's level and size, which are often the answer.
"""

from typing import NamedTuple

import numpy as np

from keras_ocrnn.native.tensor import Tensor, library_for

# A channel whose deviation is a smaller share of its mean has only rounding to offer.
_RESOLUTION = 1e-6
_SMALLEST_VARIANCE = 1e-30
# A batch with fewer sequences, such as the last of an epoch, moves the running statistics less.
_USUAL_BATCH = 16


class Moments(NamedTuple):
    """One of each for each channel."""

    mean: Tensor
    variance: Tensor

    def blend(self, other: "Moments", share: Tensor) -> "Moments":
        """The moments of a mixture in which `other` has this share."""
        gap = other.mean - self.mean
        variance = (self.variance + share * gap * gap) * (1 - share) + other.variance * share
        return Moments(self.mean + share * gap, variance)

    def inverse_deviation(self) -> Tensor:
        """Zero for a constant channel. A fixed epsilon would mute a signal in volts."""
        library = library_for(self.variance)
        floor = (self.mean * _RESOLUTION) ** 2 + _SMALLEST_VARIANCE
        return library.where(self.variance <= floor, 0, 1 / library.sqrt(library.maximum(self.variance, floor)))


class Rule(NamedTuple):
    """How one normalisation trusts and follows the batches."""

    prior_sequences: float  # How many sequences the running statistics count as.
    rate: float  # The share of each batch in the running statistics, once there have been enough.

    def batch_share(self, sequences: Tensor, batches_seen: Tensor) -> Tensor:
        """The share of a batch with this many live sequences in the statistics that normalise it."""
        prior = self.prior_sequences * library_for(batches_seen).minimum(batches_seen, 1)
        return sequences / library_for(batches_seen).maximum(sequences + prior, 1)

    def running_share(self, sequences: Tensor, batches_seen: Tensor) -> Tensor:
        """Its share in the new running statistics. The first batches count equally, so nothing has to warm up."""
        library = library_for(batches_seen)
        steady = self.rate * library.minimum(sequences / _USUAL_BATCH, 1)
        return library.maximum(1 / (batches_seen + 1), steady) * library.minimum(sequences, 1)


# The input does not change as the weights do, so its statistics can be those of many batches.
INPUT = Rule(prior_sequences=100, rate=0.01)
STATES = Rule(prior_sequences=4, rate=0.1)


class Gradient(NamedTuple):
    """For `z = (v - mean) * scale + offset`, the gradient for v is `g * scale + (v - mean) * slope + constant`."""

    slope: np.ndarray
    constant: np.ndarray


def through_statistics(scale: np.ndarray, inverse_deviation: np.ndarray, sums: np.ndarray, weight: float) -> Gradient:
    """The part of the gradient that goes through the batch's moments.

    Args:
        scale: The factor on `v - mean`.
        inverse_deviation: Its part that comes from the variance.
        sums: The sums over the batch of g, the gradient for z, and of `g * (v - mean)`.
        weight: The share of each value in the moments.
    """
    return Gradient(-weight * scale * inverse_deviation**2 * sums[1], -weight * scale * sums[0])
