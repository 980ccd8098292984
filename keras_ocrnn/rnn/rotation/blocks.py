"""Runs one block's kernels over a batch: their tables, their scratch space and their threads."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_ocrnn.native import threads
from keras_ocrnn.native.simd import padded
from keras_ocrnn.rnn.rotation import kernels
from keras_ocrnn.rnn.rotation.kernels import CHUNK, Source, Turn
from keras_ocrnn.rnn.rotation.planes import BlockMatrix

NO_MASK = np.empty((0, 0), bool)
ABSENT_2D, ABSENT_3D = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)
NO_SUMS = np.empty((0, 0))


def table(width: int, *rows: np.ndarray | float) -> np.ndarray:
    """These rows, padded for the kernels. A number fills its row."""
    result = padded(len(rows), width)
    for number, row in enumerate(rows):
        result[number, :width] = row
    return result


def padded_copy(matrix: np.ndarray) -> np.ndarray:
    result = padded(*matrix.shape)
    result[:, : matrix.shape[1]] = matrix
    return result


class Gradients(NamedTuple):
    """What a block's backward pass adds up over the batch."""

    kernel: np.ndarray
    matrix: BlockMatrix
    bias: np.ndarray
    source_sums: np.ndarray  # The `sums` of `normalization.through_statistics`.


class Share(NamedTuple):
    """One thread's part of the batch."""

    number: int
    rows: slice
    scratch: np.ndarray  # (4, CHUNK, width), padded


class Workers:
    """The threads for batches of one shape."""

    def __init__(self, batch: int, length: int, features: int, units: int) -> None:
        self.units = units
        parts = threads.count(2 * batch * length * max(units, 48) * max(units, features, 48), batch)
        edges = [batch * part // parts for part in range(parts + 1)]
        scratch = padded(parts, 4, CHUNK, max(features, units))
        self._shares = [Share(i, slice(*ends), scratch[i]) for i, ends in enumerate(itertools.pairwise(edges))]

    def run(self, work: Callable[[Share], None]) -> None:
        threads.run(lambda part: work(self._shares[part]), len(self._shares))

    def sums(self, *shape: int) -> np.ndarray:
        """Zeros of this shape for each thread."""
        return np.zeros((len(self._shares), *shape))

    def forward(
        self, source: Source, turn: Turn, kernel: np.ndarray, states: np.ndarray, final: np.ndarray
    ) -> np.ndarray:
        """Fills `states` and `final`, and returns the sums of the live states and of their squares."""
        weights, moments = padded_copy(kernel), self.sums(2, self.units)

        def work(share: Share) -> None:
            rows = share.rows
            outputs = states[rows], final[rows], moments[share.number]
            kernels.forward(*source.rows(rows), *turn.rows(rows), weights, *outputs, *share.scratch[:3])

        self.run(work)
        return moments.sum(0)

    def backward(
        self,
        source: Source,
        turn: Turn,
        kernel: np.ndarray,
        *,
        states: np.ndarray,
        upstream: np.ndarray,
        to_states: np.ndarray,
        for_state: np.ndarray,
        for_z: np.ndarray,
    ) -> Gradients:
        """Fills `for_z` and changes `for_state`. `kernels.backward` describes the arrays."""
        width, n = kernel.shape
        transposed, for_kernel = padded_copy(kernel.T), padded(len(self._shares), width, n)
        for_factors, source_sums = self.sums(3, n), self.sums(2, width)

        def work(share: Share) -> None:
            rows = share.rows
            given = transposed, states[rows], upstream[rows], to_states
            sums = for_kernel[share.number], for_factors[share.number], source_sums[share.number]
            outputs = for_state[rows], for_z[rows], *sums
            kernels.backward(*source.rows(rows), *turn.rows(rows), *given, *outputs, *share.scratch)

        self.run(work)
        for_own, for_partner, for_bias = for_factors.sum(0).astype("float32")
        return Gradients(for_kernel[..., :n].sum(0), BlockMatrix(for_own, for_partner), for_bias, source_sums.sum(0))
