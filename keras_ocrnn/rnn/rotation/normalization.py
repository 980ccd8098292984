"""Batch normalisation that also works for small batches.

In training the batch is pooled with the running statistics, which count as a few more sequences. With the
batch's own statistics alone, a batch of one would lose each sequence's level and size, which are often the answer.
"""

from typing import NamedTuple

from keras import ops

from keras_ocrnn.native.tensor import Tensor

# A channel whose deviation is a smaller share of its mean has only rounding to offer.
RESOLUTION = 1e-6
SMALLEST_VARIANCE = 1e-30
# A batch with fewer sequences, such as the last of an epoch, moves the running statistics less.
USUAL_BATCH = 16


class Moments(NamedTuple):
    """One of each for each channel."""

    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, values: Tensor, mask: Tensor | None) -> Moments:
        """Those of the live steps of `(batch, length, channels)`."""
        count = ops.shape(values)[0] * ops.shape(values)[1] if mask is None else ops.sum(ops.cast(mask, "int32"))
        count = ops.maximum(ops.cast(count, values.dtype), 1)

        def mean(terms: Tensor) -> Tensor:
            return ops.sum(zero_where_masked(terms, mask), (0, 1)) / count

        # The second pass removes the first one's rounding, which for raw signals can exceed their deviation.
        rough = ops.stop_gradient(mean(values))
        centred = values - rough
        correction = mean(centred)
        return cls(rough + correction, mean(ops.square(centred)) - ops.square(correction))

    def blend(self, other: Moments, share: Tensor) -> Moments:
        """The moments of a mixture in which `other` has this share."""
        gap = other.mean - self.mean
        variance = (self.variance + share * gap * gap) * (1 - share) + other.variance * share
        return Moments(self.mean + share * gap, variance)

    def inverse_deviation(self) -> Tensor:
        """Zero for a constant channel. The usual epsilon would mute a signal in volts."""
        constant = self.variance <= ops.square(self.mean * RESOLUTION) + SMALLEST_VARIANCE
        return ops.where(constant, 0, ops.rsqrt(ops.where(constant, 1, self.variance)))


def zero_where_masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else ops.where(ops.expand_dims(mask, -1), values, 0)


class Rule(NamedTuple):
    """How one normalisation trusts and follows the batches."""

    prior_sequences: float  # How many sequences the running statistics count as.
    rate: float  # The share of each batch in the running statistics, once there have been enough.

    def batch_share(self, sequences: Tensor, batches_seen: Tensor) -> Tensor:
        """The share of a batch with this many live sequences in the statistics that normalise it."""
        return sequences / ops.maximum(sequences + self.prior_sequences * ops.minimum(batches_seen, 1), 1)

    def running_share(self, sequences: Tensor, batches_seen: Tensor) -> Tensor:
        """Its share in the new running statistics. The first batches count equally, so nothing has to warm up."""
        steady = self.rate * ops.minimum(sequences / USUAL_BATCH, 1)
        return ops.maximum(1 / (batches_seen + 1), steady) * ops.minimum(sequences, 1)


# The input does not change as the weights do, so its statistics can be those of many batches.
INPUT = Rule(prior_sequences=100.0, rate=0.01)
STATES = Rule(prior_sequences=4.0, rate=0.1)
