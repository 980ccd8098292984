"""The generative model, and stacks of it."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ocrnn.hope.layers import HOPEDense, add_projection, positive_integer
from keras_ocrnn.hope.mixtures import MIXTURES, VonMisesFisher
from keras_ocrnn.hope.penalty import OrthogonalPenalty

_WORTH_COMPILING = 5e7  # Rows times components.
_MIN_NOISE = 1e-6  # As a share of the projected data's mean square length.


def threshold_for(scores: Any, active: float) -> float:
    """The ε above which the share `active` of `scores` lies."""
    if not 0 < active <= 1:
        raise ValueError(f"Argument `active` must be above 0 and at most 1. Received: active={active!r}")
    return float(np.quantile(ops.convert_to_numpy(scores), 1 - active))


def _sample(x: Any, size: int) -> np.ndarray:
    """Up to `size` rows that are not blank: at random from an array, else from the first batches."""
    if hasattr(x, "shape"):
        array = np.asarray(x)
        x = (array[rows] for rows in np.array_split(np.random.default_rng(0).permutation(len(x)), len(x) // size + 1))
    found: list[np.ndarray] = []
    for batch in x:
        rows = np.asarray(batch[0] if isinstance(batch, tuple) else batch, "float32")
        if rows.ndim != 2 or not np.isfinite(rows).all():
            raise ValueError(f"HOPE takes finite numbers of shape (samples, features). Received shape {rows.shape}.")
        found.append(rows[rows.any(1)])
        if sum(map(len, found)) >= size:
            break
    return np.concatenate(found)[:size] if found else np.zeros((0, 0))


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class HOPE(keras.Model):
    """A mixture in a learned subspace, with Gaussian noise outside it, fitted by `fit(x)`.

    Calling it gives the features max(0, log(π_k f_k(z)) − ε), where z is `x @ projection` over its
    typical length. The likelihood of the von Mises-Fisher mixture reads the direction of z alone, and
    the features are affine in z, so the two agree best on inputs of equal length.

    Args:
        components: The number of mixture components, and of features.
        projection_dim: The dimension of the subspace, at most the size of the input.
        mixture: `"vmf"` for von Mises-Fisher, or `"gaussian"` with diagonal covariances.
        active: The share of features above zero on the training data, from which `fit` sets ε.
        penalty: The weight β of the `OrthogonalPenalty`, against the mean log-likelihood.

    Example:

    ```python
    hope = ko.HOPE(400, 20)
    hope.fit(x, epochs=5)  # x: (samples, 36)
    features, scores = hope.predict(x), hope.log_likelihood(x)  # (samples, 400), (samples,)
    ```
    """

    def __init__(
        self,
        components: int,
        projection_dim: int,
        mixture: str = "vmf",
        active: float = 0.1,
        penalty: float = 1.0,
        **kwargs: Any,
    ) -> None:
        # Differences of log-likelihoods near 1e5 need float32 under any global policy.
        super().__init__(**{"dtype": "float32"} | kwargs)
        if mixture not in MIXTURES:
            raise ValueError(f"Argument `mixture` must be one of {list(MIXTURES)}. Received: mixture={mixture!r}")
        threshold_for(np.zeros(1), active)
        self.components = positive_integer("components", components)
        self.projection_dim = positive_integer("projection_dim", projection_dim)
        self.kind, self.active, self.penalty = mixture, active, OrthogonalPenalty(penalty)
        self.mixture = MIXTURES[mixture](self.components, self.projection_dim, dtype=self.dtype_policy, name="mixture")

    def build(self, input_shape: Any) -> None:
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})
        self.projection = add_projection(self, (input_shape[-1],), keras.initializers.Orthogonal(), self.penalty)

        def scalar(name: str, value: str) -> Any:
            return self.add_weight((), value, trainable=False, aggregation="mean", name=name)

        self.length, self.threshold = scalar("length", "ones"), scalar("threshold", "zeros")
        self.noise_variance = scalar("noise_variance", "zeros")  # Zero until the first `fit`.

    def _scores(self, x: Any) -> Any:
        return self.mixture(ops.matmul(x, self.projection) / self.length)

    def call(self, x: Any) -> Any:
        return ops.relu(self._scores(x) - self.threshold)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape[:-1], self.components)

    def _split(self, x: Any) -> tuple[Any, Any]:
        """log p(z), and the square length of the residual."""
        z = ops.matmul(x, self.projection)
        residual = x - ops.matmul(z, ops.transpose(self.projection))
        inside = ops.logsumexp(self.mixture(self.mixture.onto_support(z / self.length)), -1)
        if self.kind == "gaussian":
            inside = inside - self.projection_dim * ops.log(self.length)
        return inside, ops.sum(residual * residual, -1)

    def _noise_term(self, squares: Any, variance: Any) -> Any:
        spare = self.projection.shape[0] - self.projection_dim
        return -(spare * ops.log(variance * (2 * math.pi)) + squares / variance) / 2 if spare else 0.0

    def _variance(self, mean_square: Any) -> Any:
        spare = self.projection.shape[0] - self.projection_dim
        return mean_square / max(spare, 1) + _MIN_NOISE * ops.square(self.length)

    def _fitted(self) -> bool:
        return self.built and float(self.noise_variance.numpy()) != 0

    def log_likelihood(self, x: Any, batch_size: int = 4096) -> np.ndarray:
        """log p(z) + log p(residual) for each row of the array `x`."""
        if not self._fitted():
            raise ValueError("This HOPE model has no likelihood yet. Call `fit` first.")
        parts = []
        for start in range(0, max(len(x), 1), batch_size):
            inside, squares = self._split(ops.convert_to_tensor(x[start : start + batch_size], self.compute_dtype))
            parts.append(ops.convert_to_numpy(inside + self._noise_term(squares, self.noise_variance)))
        return np.concatenate(parts)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        """The mean negative log-likelihood, plus the penalty. Blank rows have no direction, and are left out."""
        x = ops.cast(x, self.compute_dtype)
        weights = ops.cast(ops.any(ops.not_equal(x, 0), -1) | (self.kind == "gaussian"), x.dtype)
        if sample_weight is not None:
            weights = weights * ops.cast(sample_weight, x.dtype)
        weights = weights / (ops.sum(weights) + 1e-12)
        inside, squares = self._split(x)
        variance = self.noise_variance
        if training:  # Algorithm 1 takes σ² from each batch. What is kept is an average over the last ones.
            variance = ops.stop_gradient(self._variance(ops.sum(weights * squares)))
            self.noise_variance.assign_add(0.05 * ops.sum(weights) * (variance - self.noise_variance))
        return self.penalty(self.projection) - ops.sum(weights * (inside + self._noise_term(squares, variance)))

    def _start(self, sample: np.ndarray) -> None:
        """The principal subspace and k-means in it, from which gradient ascent has far less to do."""
        from sklearn.cluster import kmeans_plusplus
        from sklearn.metrics import pairwise_distances_argmin
        from sklearn.utils.extmath import randomized_svd

        needed = 2 * max(self.components, self.projection_dim)
        if len(sample) < needed:
            raise ValueError(f"HOPE needs at least {needed} rows that are not all zero. Received {len(sample)}.")
        if not self.built:
            self.build((None, sample.shape[1]))
        u = randomized_svd(sample, self.projection_dim, random_state=0)[2].T
        z = sample @ u
        length = np.sqrt(np.mean(np.sum(z**2, 1)))
        self.projection.assign(u)
        self.length.assign(length)
        self.noise_variance.assign(self._variance(np.mean(np.sum((sample - z @ u.T) ** 2, 1))))
        z = ops.convert_to_numpy(self.mixture.onto_support(z / length))
        centres = kmeans_plusplus(z, self.components, random_state=0)[0]
        nearest = pairwise_distances_argmin(z, centres)
        totals = np.zeros_like(centres)
        np.add.at(totals, nearest, z)
        centres = (totals + centres) / (np.bincount(nearest, minlength=len(centres))[:, None] + 1)
        self.mixture.start_at(centres, z - centres[nearest])

    def fit(self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """Maximises the likelihood of `x`, then sets the threshold. The arguments are those of `keras.Model.fit`.

        Unless the model was compiled, it trains with Adam at a falling rate. Arrays go in batches of 512.
        """
        sample = _sample(x, max(4096, 8 * self.components, 2 * self.projection_dim))
        if not self._fitted():
            self._start(sample)
        if not self.compiled:
            rate = keras.optimizers.schedules.InverseTimeDecay(0.01, 200, 1)
            # XLA halves a step, and its compiling costs as much as some thousands of them. Without it, JAX runs
            # operation by operation.
            large = not hasattr(x, "shape") or len(x) * self.components > _WORTH_COMPILING
            with_xla = large or keras.config.backend() == "jax"
            self.compile(keras.optimizers.Adam(rate), jit_compile=with_xla, steps_per_execution=32 if large else 1)
        history = super().fit(x, y, batch_size or (512 if hasattr(x, "shape") else None), *args, **kwargs)
        if not np.isfinite(history.history["loss"][-1:]).all():
            raise ValueError("The loss is not finite: `x` holds NaN or infinity, or the learning rate is too high.")
        self.threshold.assign(threshold_for(self._scores(sample), self.active))
        return history

    def to_hope_dense(self) -> HOPEDense:
        """A new, built `HOPEDense` layer that gives the same features, to go on training with labels."""
        if not isinstance(self.mixture, VonMisesFisher):
            raise ValueError('Only `mixture="vmf"` converts to a layer: a Gaussian\'s features are quadratic.')
        if not self._fitted():
            raise ValueError("This HOPE model has nothing to convert yet. Call `fit` first.")
        mu, bias = self.mixture.affine()
        layer = HOPEDense(self.components, self.projection_dim, dtype=self.dtype_policy)
        layer.build((None, self.projection.shape[0]))
        layer.set_weights([self.projection, mu / self.length, bias - self.threshold])
        return layer

    def to_dense(self) -> keras.layers.Dense:
        """A new, built `Dense` layer that gives the same features."""
        return self.to_hope_dense().to_dense()

    def get_config(self) -> dict[str, Any]:
        return keras.Layer.get_config(self) | {
            "components": self.components,
            "projection_dim": self.projection_dim,
            "mixture": self.kind,
            "active": self.active,
            "penalty": self.penalty.weight,
        }


def stack(models: Sequence[HOPE], x: Any, **options: Any) -> keras.Sequential:
    """Fits each model to the features of the one before, and returns them in a row.

    Each von Mises-Fisher model gets its input at length 1, from a `UnitNormalization` layer.

    Args:
        models: `HOPE` models, first to last.
        x: An array (samples, features).
        **options: For each model's `fit`.
    """
    x = np.asarray(x, "float32")
    layers = [keras.Input(x.shape[1:])]
    for model in models:
        layers += [keras.layers.UnitNormalization()] * (model.kind == "vmf")
        model.fit(keras.Sequential(layers).predict(x, 1024, verbose=0) if layers[1:] else x, **options)
        layers.append(model)
    return keras.Sequential(layers)
