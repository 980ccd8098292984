"""`OCRNNModel`."""

import numbers
from typing import Any

import keras
import numpy as np

from keras_ocrnn.rnn.traversal import find_cells
from keras_ocrnn.training.optimizer import SplitOptimizer


def _graph_of(layers: Any) -> tuple[Any, Any]:
    model = keras.Sequential(list(layers)) if isinstance(layers, list | tuple) else layers
    if not getattr(model, "inputs", None):
        raise ValueError(
            "`OCRNNModel` takes `inputs` and `outputs`, a functional or Sequential model, or a list of "
            f"layers. The last two must begin with a `keras.Input`. Received: {layers!r}"
        )
    if isinstance(model, keras.Sequential):
        return model.inputs[0], model.outputs[0] if len(model.outputs) == 1 else model.outputs
    return model.input, model.output


class _LogOrthogonality(keras.callbacks.Callback):
    def on_train_begin(self, logs: Any = None) -> None:
        self.model.forget_step()  # A checkpoint is about to be loaded, perhaps.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        errors = [cell.orthogonality_error() for cell in find_cells(self.model)]
        if errors:
            logs["orthogonality_error"] = float(np.max(errors))


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class OCRNNModel(keras.Model):
    """A functional model with a training step made for orthogonal layers.

    Beyond what `keras.Model` does, it can give the recurrent matrices their own optimiser; it moves
    the base point of each orRNN and pdRNN so that they can reach any rotation; `fit` logs the
    largest ‖WᵀW − I‖_F as `orthogonality_error` after each epoch; and it trains under
    `MultiWorkerMirroredStrategy`.

    Args:
        *args: `inputs, outputs` as for `keras.Model`; or a functional or Sequential model, whose
            layers are then shared; or a list of layers that begins with a `keras.Input`.

    Example:

    ```python
    model = ko.OCRNNModel([keras.Input((None, 3)), ko.OrRNN(64), keras.layers.Dense(1)])
    model.compile("adam", "mse", recurrent_optimizer=keras.optimizers.RMSprop(5e-4))
    model.fit(x, y)
    ```
    """

    train_function: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if keras.config.backend() != "tensorflow":
            raise ValueError("`OCRNNModel` needs Keras's TensorFlow backend. On others, use `keras.Model`.")
        if "outputs" not in kwargs and len(args) < 2:
            args = _graph_of(args[0] if args else None)
        super().__init__(*args, **kwargs)
        self.rebase_every: int | None = None
        self.forget_step()

    def compile(
        self,
        optimizer: Any = "rmsprop",
        *args: Any,
        recurrent_optimizer: Any = None,
        rebase_every: int | None = 100,
        **kwargs: Any,
    ) -> None:
        """Configures training. The other arguments are those of `keras.Model.compile`.

        Args:
            optimizer: The optimiser for all weights but those that `recurrent_optimizer` takes.
            recurrent_optimizer: An optimiser for Ω, and for Q and Σ under `update="coordinate"`.
                Ω is stored scaled, so that equal learning rates already suit it.
            rebase_every: The number of steps between moves of the base point, or `None` for no
                moves. There are none under an optimiser with `use_ema`, whose average would mix
                weights from different base points.
        """
        if rebase_every is not None and not (isinstance(rebase_every, numbers.Integral) and rebase_every > 0):
            raise ValueError(
                f"Argument `rebase_every` must be a positive integer or None. Received: rebase_every={rebase_every!r}"
            )
        optimizer, recurrent = keras.optimizers.get(optimizer), keras.optimizers.get(recurrent_optimizer)
        scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        main = optimizer.inner_optimizer if scaled else optimizer
        if recurrent is not None and recurrent is not main:
            split = SplitOptimizer(main, recurrent)
            settings = {name: getattr(optimizer, name) for name in ("initial_scale", "dynamic_growth_steps") if scaled}
            optimizer = keras.optimizers.LossScaleOptimizer(split, **settings) if scaled else split
        super().compile(optimizer, *args, **kwargs)
        averaged = any(getattr(one, "use_ema", False) for one in (main, recurrent, *getattr(main, "optimizers", ())))
        self.rebase_every = None if averaged else rebase_every
        self.forget_step()

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        return config and config | {"rebase_every": self.rebase_every}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def forget_step(self) -> None:
        """Makes the next training step read its number from the optimiser."""
        self._step: int | None = None

    def make_train_function(self, force: bool = False) -> Any:
        if self.train_function is None or force:
            super().make_train_function(force)
            inner = self.train_function
            cells = [cell for cell in find_cells(self) if cell.can_rebase and cell.trainable]

            # The move is rare and its count is kept in Python, so the traced step is Keras's own.
            def train_function(iterator: Any) -> Any:
                before = int(self.optimizer.iterations.numpy()) if self._step is None else self._step
                logs = inner(iterator)
                self._step = before + 1 if self.steps_per_execution == 1 else int(self.optimizer.iterations.numpy())
                if self.rebase_every and self._step // self.rebase_every > before // self.rebase_every:
                    for cell in cells:
                        cell.rebase()
                return logs

            self.train_function = train_function
        return self.train_function

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: Any = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = callbacks.callbacks
        callbacks = [_LogOrthogonality(), *keras.tree.flatten(callbacks or [])]
        return super().fit(x, y, batch_size, epochs, verbose, callbacks, *args, **kwargs)

    fit.__doc__ = keras.Model.fit.__doc__

    def train_step(self, data: Any) -> Any:
        return self._reducible(super().train_step(data))

    def test_step(self, data: Any) -> Any:
        return self._reducible(super().test_step(data))

    def _reducible(self, logs: Any) -> Any:
        """Across workers, Keras averages each log over a first axis that scalars lack."""
        import tensorflow as tf

        strategy = self.distribute_strategy
        if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) or strategy.num_replicas_in_sync == len(
            strategy.extended.worker_devices
        ):
            return logs
        return keras.tree.map_structure(lambda value: keras.ops.expand_dims(value, 0), logs)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Builds from one replica's batch. Keras averages over replicas, which fails across workers.

        The method is not public; tests/test_distributed.py guards it.
        """
        if iterator is not None and self.distribute_strategy.num_replicas_in_sync > 1:
            for *_, batches in iterator:
                data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
                break
            iterator = None
        super()._maybe_symbolic_build(iterator, data_batch)
