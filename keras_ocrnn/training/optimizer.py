"""One optimiser for the recurrent matrices and one for everything else."""

from typing import Any

import keras
from keras import ops

from keras_ocrnn.orthogonal.parametrization import is_recurrent_weight

_NAMES = r"(.*/)?omega(_q|_sigma)?"


class _RecurrentWeights(keras.optimizers.OptimizerMap):
    """Routes by what a weight is, since a user's own may have any name."""

    def __call__(self, variable: keras.Variable) -> keras.Optimizer:
        return self[_NAMES] if is_recurrent_weight(variable) else self.default_optimizer


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class SplitOptimizer(keras.optimizers.MultiOptimizer):
    """A `MultiOptimizer` that global clipping and loss scaling can treat as one optimiser.

    `learning_rate` is the main one's. Setting it scales the recurrent one's by the same factor.

    Args:
        main: The optimiser for most weights.
        recurrent: The optimiser for the weights that W is made of.
        loss_scale_factor: As for any optimiser. Defaults to `main`'s.
        name: The optimiser's name.
        by_name: Whether `recurrent` takes every weight that has the name of one of W's. Format 1 did, and
            the state that it saved is laid out accordingly.
    """

    def __init__(
        self,
        main: keras.Optimizer,
        recurrent: keras.Optimizer,
        loss_scale_factor: float | None = None,
        name: str | None = None,
        by_name: bool = False,
    ) -> None:
        routes = (keras.optimizers.OptimizerMap if by_name else _RecurrentWeights)(main, {_NAMES: recurrent})
        super().__init__(routes, loss_scale_factor or main.loss_scale_factor, name)
        self.by_name = by_name

    @property
    def recurrent(self) -> Any:
        return self.optimizers[0]

    @property
    def main(self) -> Any:
        return self.optimizers[1]

    @property
    def learning_rate(self) -> Any:
        return self.main.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        before = float(self.main.learning_rate)
        self.main.learning_rate = value
        if before and isinstance(self.recurrent.learning_rate, keras.Variable):  # A schedule is left to run.
            self.recurrent.learning_rate = self.recurrent.learning_rate * self.main.learning_rate / before

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if self.main.global_clipnorm:
            # The norm is that of all the gradients. The main optimiser's own clipping then does nothing.
            limit = self.main.global_clipnorm * (self.loss_scale_factor or 1)
            norm = ops.sqrt(sum(ops.sum(ops.square(g)) for g in grads if g is not None))
            grads = [g if g is None else ops.multiply(g, limit / ops.maximum(norm, limit)) for g in grads]
        super().apply(grads, trainable_variables)

    def get_config(self) -> dict[str, Any]:
        parts = {name: keras.optimizers.serialize(getattr(self, name)) for name in ("main", "recurrent")}
        return parts | {"loss_scale_factor": self.loss_scale_factor, "name": self.name, "by_name": self.by_name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> SplitOptimizer:
        parts = {name: keras.optimizers.deserialize(config[name], custom_objects) for name in ("main", "recurrent")}
        return cls(**config | parts | {"by_name": config.get("by_name", True)})
