"""`network.portable` and its gradient in NumPy, on the kernels."""

from typing import NamedTuple

import numpy as np

from keras_ocrnn.native.simd import empty
from keras_ocrnn.rnn.rotation import kernels, normalization
from keras_ocrnn.rnn.rotation.blocks import ABSENT_2D, ABSENT_3D, NO_MASK, NO_SUMS, Share, Workers, padded_copy, table
from keras_ocrnn.rnn.rotation.kernels import Source, Turn
from keras_ocrnn.rnn.rotation.network import GAIN, NORM_SPEED, OFFSET, PLANES, Batch, Network, take_in
from keras_ocrnn.rnn.rotation.normalization import Moments
from keras_ocrnn.rnn.rotation.planes import BlockMatrix, shift_gradient

# Without a gradient to come, this many numbers go through all blocks together, and stay in the cache.
_GROUP_SIZE = 100_000


class Saved(NamedTuple):
    """What the backward pass needs of the forward one."""

    states: np.ndarray  # (depth, batch, length, units)
    normalizers: np.ndarray  # (3, channels): each channel's mean and inverse deviation, and each value's share in them


class Gradients(NamedTuple):
    x: np.ndarray
    kernel: np.ndarray
    shifts: np.ndarray


class Pass:
    """One batch through one stack."""

    def __init__(self, network: Network, batch: Batch, return_sequences: bool) -> None:
        self.network, self.batch, self.return_sequences = network, batch, return_sequences
        self.rows, self.length, _ = batch.x.shape
        self.mask = NO_MASK if batch.mask is None else batch.mask
        self.live_steps = np.full(self.rows, self.length) if batch.mask is None else batch.mask.sum(1)
        self.workers = Workers(self.rows, self.length, network.features, network.units)
        matrix = network.planes.matrix()
        factors = (
            table(network.units, own, partner, 0) for own, partner in zip(matrix.own, matrix.partner, strict=True)
        )
        self.turns = [Turn(ABSENT_2D, ABSENT_2D, block) for block in factors]

    def _source(self, number: int, values: np.ndarray, mean: np.ndarray, inverse_deviation: np.ndarray) -> Source:
        stage, masks = self.network.stages[number], self.batch.dropout_masks
        dropout = masks[number - 1] if masks is not None and 0 < number < self.network.depth else ABSENT_2D
        reading = table(len(mean), mean, inverse_deviation * stage.gain, stage.offset, stage.slopes)
        return Source(values, self.mask, dropout, reading)

    def _output_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The `y` and the `totals` of `kernels.output`."""
        if self.return_sequences:
            return empty(self.rows, self.length, self.network.units), NO_SUMS
        return ABSENT_3D, np.zeros((self.rows, self.network.units))

    def _per_live_step(self, by_row: np.ndarray) -> np.ndarray:
        return (by_row / np.maximum(self.live_steps, 1)[:, None]).astype("float32")

    def predict(self) -> np.ndarray:
        """The output under the running statistics. Nothing is kept."""
        network, (y, totals) = self.network, self._output_arrays()
        sources = [
            self._source(number, self.batch.x, stage.running.mean, stage.running.inverse_deviation())
            for number, stage in enumerate(network.stages)
        ]
        weights = [padded_copy(network.kernel(block)) for block in range(network.depth)]
        group = max(_GROUP_SIZE // (self.length * network.units), 1)

        def work(share: Share) -> None:
            most = min(group, share.rows.stop - share.rows.start)
            buffer, final = empty(most, self.length, network.units), empty(most, network.units)
            for start in range(share.rows.start, share.rows.stop, group):
                rows = slice(start, min(start + group, share.rows.stop))
                values, states = self.batch.x[rows], buffer[: rows.stop - start]
                for source, turn, kernel in zip(sources, self.turns, weights, strict=False):
                    reading = source.rows(rows)[1:]
                    kernels.forward(values, *reading, *turn, kernel, states, final, NO_SUMS, *share.scratch[:3])
                    values = states
                kernels.output(values, *sources[-1].rows(rows)[1:], y[rows], totals[rows], *share.scratch[:2])

        self.workers.run(work)
        return y if self.return_sequences else self._per_live_step(totals)

    def forward(self, updating: bool) -> tuple[np.ndarray, np.ndarray, Saved]:
        """The output, the new statistics, and what `backward` needs."""
        network, values = self.network, self.batch.x
        statistics = network.weights.statistics.copy()
        saved = Saved(empty(network.depth, self.rows, self.length, network.units), np.zeros_like(statistics))
        count, sequences = max(self.live_steps.sum(), 1), np.count_nonzero(self.live_steps)
        final, sums = empty(self.rows, network.units), np.zeros((2, network.features))
        if updating:
            kernels.input_moments(values, self.mask, sums)

        for number, stage in enumerate(network.stages):
            moments, batch_share, channels = stage.running, 0.0, network.channels(number)
            if updating:
                mean, mean_square = sums / count
                found = Moments(mean, np.maximum(mean_square - mean * mean, 0))
                moments, batch_share, statistics[:, channels] = take_in(stage, found, float(sequences))
            normalizer = saved.normalizers[:, channels]
            normalizer[0], normalizer[1], normalizer[2] = moments.mean, moments.inverse_deviation(), batch_share / count
            source = self._source(number, values, *normalizer[:2])
            if number < network.depth:
                values = saved.states[number]
                sums = self.workers.forward(source, self.turns[number], network.kernel(number), values, final)

        y, totals = self._output_arrays()
        self.workers.run(
            lambda share: kernels.output(
                *source.rows(share.rows), y[share.rows], totals[share.rows], *share.scratch[:2]
            )
        )
        return y if self.return_sequences else self._per_live_step(totals), statistics, saved

    def backward(self, saved: Saved, upstream: np.ndarray) -> Gradients:
        """The gradients, from that for the output."""
        network, n = self.network, self.network.units
        values = [self.batch.x, *saved.states]
        normalizers = [saved.normalizers[:, network.channels(number)] for number in range(len(values))]
        sources = [self._source(number, values[number], *normalizers[number][:2]) for number in range(len(values))]
        for_z, for_x = empty(self.rows, self.length, n), empty(*self.batch.x.shape)
        sums = self._output_backward(sources[-1], upstream, for_z)

        for_kernel, for_shifts = np.empty_like(network.weights.kernel), np.empty_like(network.weights.shifts)
        for_own, for_partner = np.empty((2, network.depth, n), np.float32)
        for block in reversed(range(network.depth)):
            mean, inverse_deviation, weight = normalizers[block + 1]
            speed = NORM_SPEED * network.output_gain(block)
            for_shifts[block, GAIN], for_shifts[block, OFFSET] = sums[1] * inverse_deviation * speed, sums[0] * speed
            scale = inverse_deviation * network.stages[block + 1].gain
            slope, constant = normalization.through_statistics(scale, inverse_deviation, sums, weight)
            found = self.workers.backward(
                sources[block],
                self.turns[block],
                network.kernel(block),
                states=saved.states[block],
                upstream=for_z,
                to_states=table(n, scale, slope, constant - slope * mean),
                for_state=np.zeros((self.rows, n), np.float32),
                for_z=for_z if block else for_x,
            )
            for_kernel[network.channels(block)], sums = found.kernel, found.source_sums
            for_own[block], for_partner[block] = found.matrix.own, found.matrix.partner

        _, inverse_deviation, weight = normalizers[0]
        through = normalization.through_statistics(inverse_deviation, inverse_deviation, sums, weight)
        kernels.input_backward(*sources[0], table(network.features, inverse_deviation, *through), for_x)

        starts = [network.channels(block).start for block in range(network.depth)]
        for_gains = np.add.reduceat(for_kernel * network.weights.kernel, starts)
        for block in range(network.depth):
            for_kernel[network.channels(block)] *= network.gains[block]
        for_matrix = BlockMatrix(for_own, for_partner)
        for_planes = shift_gradient(network.weights.origin, network.planes, network.memory, for_matrix, for_gains)
        for_shifts[:, PLANES] = for_planes.reshape(network.depth, n)
        return Gradients(for_x, for_kernel, for_shifts)

    def _output_backward(self, source: Source, upstream: np.ndarray, for_z: np.ndarray) -> np.ndarray:
        by_step = upstream if self.return_sequences else self._per_live_step(upstream)[:, None]
        sums = self.workers.sums(2, self.network.units)

        def work(share: Share) -> None:
            rows = share.rows
            outputs = for_z[rows], sums[share.number]
            kernels.output_backward(*source.rows(rows), by_step[rows], *outputs, *share.scratch[:2])

        self.workers.run(work)
        return sums.sum(0)
