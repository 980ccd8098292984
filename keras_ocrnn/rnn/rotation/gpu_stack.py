"""`Stack` on a GPU. Stage 0 reads the input, and stage s + 1 the states of block s."""

import itertools
from typing import NamedTuple

from keras import ops

from keras_ocrnn.native.function import Pass, Runner, Trace
from keras_ocrnn.native.seam import exact_matmul
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import gpu_kernels, network, normalization
from keras_ocrnn.rnn.rotation.stack_function import Given, Stack

_WARPS = 8


class _Stage(NamedTuple):
    """What a stage leaves for the gradient. The arrays of values are `(channels, steps)`."""

    products: Tensor  # What the block before it turned. In stage 0 it is the input.
    values: Tensor
    reading: Tensor
    output: Tensor


class _Parts:
    """What each kernel takes of the stack's tensors."""

    def __init__(self, given: Given) -> None:
        self.given = given
        self.rows, self.length, self.features = given.x.shape
        self.depth, _, self.units = given.shifts.shape
        self.sizes = {"steps": self.rows * self.length, "length": self.length, "num_warps": _WARPS}

    def channels(self, stage: int) -> slice:
        return network.channels(self.features, self.units, stage)

    def activation(self, stage: int) -> list[Tensor | None]:
        """The stage's shifts and its dropout."""
        masks = self.given.dropout_masks
        dropout = masks[stage - 1] if masks is not None and 0 < stage < self.depth else None
        return [self.given.shifts[stage - 1] if stage else None, dropout]

    def settings(self, stage: int) -> dict[str, float]:
        return self.sizes | {"size": network.OUTPUT_GAIN if stage == self.depth else 1.0, "first_block": stage == 1}

    def planes(self, block: int) -> list[Tensor | None]:
        return [self.given.mask, self.given.origin[block], self.given.shifts[block]]

    def live_steps(self) -> Tensor | int:
        """Of each sequence, to divide by."""
        mask = self.given.mask
        return self.length if mask is None else ops.maximum(ops.sum(ops.cast(mask, "float32"), 1, keepdims=True), 1)


class GpuStack(Stack):
    def forward(self, runner: Runner, given: Given, keep: bool) -> Pass:
        parts, stages, statistics = _Parts(given), list[_Stage](), []
        counts_sequences = self.updating and given.mask is not None
        live_sequences = ops.any(given.mask, 1).sum().reshape(1) if counts_sequences else None
        products = values = given.x.reshape(-1, parts.features).T
        for stage in range(parts.depth + 1):
            if stage:
                products = exact_matmul(given.kernel[parts.channels(stage - 1)].T, stages[-1].output)
                inputs = [products, *parts.planes(stage - 1)]
                (values,) = runner.launch(
                    gpu_kernels.rotate, parts.units // 2, inputs, [products.shape], memory=self.memory, **parts.sizes
                )
            output, updated, reading = runner.launch(
                gpu_kernels.normalize,
                len(values),
                [
                    values,
                    given.mask,
                    live_sequences,
                    given.statistics[:, parts.channels(stage)],
                    *parts.activation(stage),
                ],
                [values.shape, (3, len(values)), (3, len(values))],
                updating=self.updating,
                **(normalization.STATES if stage else normalization.INPUT)._asdict(),
                **parts.settings(stage),
            )
            stages.append(_Stage(products, values, reading, output))
            statistics.append(updated)
        if self.return_sequences:
            output = ops.copy(output.T.reshape(parts.rows, parts.length, parts.units))
        else:
            output = output.reshape(parts.units, parts.rows, parts.length).sum(2).T / parts.live_steps()
        outputs = [output, ops.concatenate(statistics, 1)] if self.updating else [output]
        return Pass(outputs, [array for stage in stages for array in stage])

    def backward(self, runner: Runner, trace: Trace[Given]) -> dict[str, Tensor]:
        given, parts = trace.given, _Parts(trace.given)
        stages = [_Stage(*arrays) for arrays in itertools.batched(trace.saved, len(_Stage._fields), strict=True)]
        upstream = trace.upstream[0]
        if self.return_sequences:
            for_output = upstream.reshape(-1, parts.units).T
        else:
            by_step = (upstream / parts.live_steps()).T[:, :, None]
            for_output = ops.broadcast_to(by_step, (parts.units, parts.rows, parts.length))

        def through_normalization(stage: int, for_output: Tensor) -> list[Tensor]:
            values, reading = stages[stage].values, stages[stage].reading
            inputs = [values, given.mask, reading, *parts.activation(stage), for_output]
            shapes = [values.shape, (2, len(values))]
            return runner.launch(gpu_kernels.normalize_backward, len(values), inputs, shapes, **parts.settings(stage))

        for_kernels, for_shifts = list[Tensor](), list[Tensor]()
        for block in reversed(range(parts.depth)):
            for_states, for_activation = through_normalization(block + 1, for_output)
            products, states = stages[block + 1].products, stages[block + 1].values
            for_products, for_planes = runner.launch(
                gpu_kernels.rotate_backward,
                parts.units // 2,
                [products, *parts.planes(block), states, for_states],
                [products.shape, (1, parts.units)],
                memory=self.memory,
                **parts.sizes,
            )
            for_shifts = [for_planes, for_activation, *for_shifts]
            for_kernels = [exact_matmul(stages[block].output, for_products.T), *for_kernels]
            if block or "x" in trace.wanted:
                for_output = exact_matmul(given.kernel[parts.channels(block)], for_products)
        return {
            "x": through_normalization(0, for_output)[0].T.reshape(given.x.shape) if "x" in trace.wanted else None,
            "kernel": ops.concatenate(for_kernels),
            "shifts": ops.concatenate(for_shifts).reshape(given.shifts.shape),
        }
