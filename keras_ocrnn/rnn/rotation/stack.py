"""The deep network of rotation layers."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import initializers, ops, regularizers

from keras_ocrnn.native import seam
from keras_ocrnn.native.automatic_xla import TakesAnyLength
from keras_ocrnn.native.tensor import Shape, Tensor
from keras_ocrnn.orthogonal.parametrization import read
from keras_ocrnn.rnn import arguments, stored
from keras_ocrnn.rnn import sequences as runner
from keras_ocrnn.rnn.arguments import Identifier
from keras_ocrnn.rnn.rotation import network, planes
from keras_ocrnn.rnn.rotation.stack_function import Given, Stack

MAX_DEPTH = 64
# Normalisation hides a kernel's size from the output, so a small one learns fast at first, and slows as it grows.
_KERNEL_SIZE = 0.08


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class RotationStack(TakesAnyLength):
    """A small, fast network for sequences: blocks of `RotationRNN`, batch normalisation and ReLU.

    The input is standardised by its running statistics, so it may come in any units. The network is
    causal: outside training, no output depends on a later step.

    Args:
        units: Positive even integer, the width of every block and of the output.
        depth: The number of blocks.
        return_sequences: Whether to return the output at every step, which is zero at a masked one. Otherwise
            the layer returns its mean over the steps that are not masked.
        dropout: The strength of the noise between blocks. Each unit gets a random gain for a whole sequence, which
            varies as much as if this fraction of the units were dropped.
        time_constant_initializer: As for `RotationRNNCell`. It is asked for `(depth, units / 2)` values.
        angle_initializer: Likewise.
        kernel_regularizer: Regularizer for `kernel`, which holds those of all blocks.
        seed: Random seed for dropout.
        memory: The longest time constant that a plane can learn, in steps.
        **kwargs: The usual layer arguments.

    Call arguments:
        sequences: A tensor `(batch, timesteps, features)`.
        mask: Booleans `(batch, timesteps)`; steps marked `False` are skipped, by the statistics too.
        training: Whether dropout applies, and the batch takes part in the statistics.

    Example:

    ```python
    model = keras.Sequential([keras.Input((None, 6)), ko.RotationStack(44), keras.layers.Dense(10)])
    ```
    """

    def __init__(
        self,
        units: int,
        depth: int = 3,
        return_sequences: bool = False,
        dropout: float = 0.15,
        time_constant_initializer: Identifier = "auto",
        angle_initializer: Identifier = "auto",
        kernel_regularizer: Identifier = None,
        seed: int | None = None,
        memory: float = arguments.DEFAULT_MEMORY,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = arguments.checked_even_units(units)
        self.depth = arguments.checked_integer("depth", depth, 1, MAX_DEPTH)
        self.return_sequences = bool(return_sequences)
        self.dropout = arguments.checked_fraction("dropout", dropout)
        self.memory = arguments.checked_finite_memory(memory)
        self.time_constant_initializer = planes.time_constant_initializer_for(time_constant_initializer)
        self.angle_initializer = planes.angle_initializer_for(angle_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.input_spec = keras.InputSpec(ndim=3)
        self.supports_masking = True
        # Raw input may not survive 16 bits before it is standardised.
        self.autocast = False

    def build(self, sequences_shape: Shape) -> None:
        if len(sequences_shape) != 3 or not sequences_shape[-1]:
            raise ValueError(
                "`RotationStack` expects sequences (batch, timesteps, features), with a known number of features. "
                f"Received: input_shape={sequences_shape}"
            )
        n, depth, self._features = self.units, self.depth, sequences_shape[-1]
        widths = [self._features, *[n] * (depth - 1)]

        def kernels() -> Tensor:
            return ops.concatenate([initializers.GlorotUniform()((width, n)) for width in widths]) * _KERNEL_SIZE

        def origin() -> Tensor:
            return planes.draw_origin(self.time_constant_initializer, self.angle_initializer, (depth, n // 2))

        statistics = np.zeros((3, sum(widths) + n))
        statistics[network.VARIANCE] = 1
        # Files hold the weights in this order. `network.Weights` describes them.
        self.kernel = self._add_weight("kernel", (sum(widths), n), kernels, regularizer=self.kernel_regularizer)
        self.shifts = self._add_weight("shifts", (depth, 3, n), lambda: ops.zeros((depth, 3, n)))
        self.origin = self._add_weight("origin", (depth, 2, n // 2), origin, trainable=False)
        self.statistics = self._add_weight(
            "statistics", statistics.shape, lambda: statistics, trainable=False, aggregation="mean"
        )

    def _add_weight(self, name: str, shape: Shape, initial: Callable[[], Tensor], **options: object) -> keras.Variable:
        # The statistics of raw input need 32 bits under any policy.
        dtype, initializer = arguments.recurrence_dtype(self), arguments.as_initializer(initial)
        return self.add_weight(name=name, shape=shape, initializer=initializer, dtype=dtype, autocast=False, **options)

    def read_weights(self) -> network.Weights:
        """Their values."""
        if not hasattr(self, "statistics"):
            raise ValueError(f"Layer '{self.name}' has no weights yet. Call it on an input, or call `build`, first.")
        weights = self.kernel, self.shifts, self.origin, self.statistics
        return network.Weights(*(read(weight, weight.dtype) for weight in weights))

    def angles(self) -> Tensor:
        """Each plane's angle in radians per step, of shape `(depth, units / 2)`."""
        return network.Network(self.read_weights(), self.memory).planes.angles

    def time_constants(self) -> Tensor:
        """Each unit's time constant in steps, of shape `(depth, units)`. The two of a plane are equal."""
        return network.Network(self.read_weights(), self.memory).planes.time_constants()

    def call(self, sequences: Tensor, mask: Tensor | None = None, training: bool = False) -> Tensor:
        batch = network.Batch(ops.cast(sequences, self.kernel.dtype), runner.as_step_mask(mask))
        runner.check_shapes(runner.Sequences(batch.x, mask=batch.mask), self._features, self.units)
        if training and self.dropout and self.depth > 1:
            batch = batch._replace(dropout_masks=self._random_gains(ops.shape(batch.x)[0]))
        output, statistics = self.run(batch, bool(training))
        if statistics is not None:
            self.statistics.assign(ops.stop_gradient(statistics))
        return ops.cast(output, self.compute_dtype)

    def _random_gains(self, rows: Tensor | int) -> Tensor:
        """Log-normal, with the mean and the variance of a dropout mask. They are more accurate than zeros."""
        log_variance = -math.log1p(-min(self.dropout, 0.999))  # At 1 it would be infinite.
        shape = self.depth - 1, rows, self.units
        logs = keras.random.normal(shape, -log_variance / 2, log_variance**0.5, self.kernel.dtype, self.seed_generator)
        return ops.exp(logs)

    def run(self, batch: network.Batch, training: bool) -> network.Result:
        """Runs the blocks by the fastest path that is safe here. A frozen layer keeps its statistics."""
        stack = Stack(self.memory, self.return_sequences, training, updating=training and self.trainable)
        weights = self.read_weights()
        # On torch, an update would overwrite the statistics that the gradient still needs.
        weights = weights._replace(statistics=ops.copy(weights.statistics))
        output, *statistics = seam.apply(stack, Given(**batch._asdict(), **weights._asdict()))
        return network.Result(output, statistics[0] if stack.updating else None)

    def compute_output_shape(self, sequences_shape: Shape) -> Shape:
        return (*sequences_shape[: 2 if self.return_sequences else 1], self.units)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        return previous_mask if self.return_sequences else None

    def save_own_variables(self, store: stored.Store) -> None:
        super().save_own_variables(store)
        stored.save_extras(self, store)

    def load_own_variables(self, store: stored.Store) -> None:
        stored.check_memory(self, store)
        super().load_own_variables(stored.weights_in(store))
        self.seed_generator.state.assign(store[stored.SEED_STATE])

    def get_config(self) -> dict[str, Any]:
        plain = "units", "depth", "return_sequences", "dropout", "seed", "memory"
        config = super().get_config() | {name: getattr(self, name) for name in plain}
        for name in "time_constant_initializer", "angle_initializer":
            config[name] = initializers.serialize(getattr(self, name))
        return config | {"kernel_regularizer": regularizers.serialize(self.kernel_regularizer)}
