"""The mixtures that model the projected data."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ocrnn.hope.bessel import log_vmf_normalizer

MAX_CONCENTRATION = 1e5  # Repeated points would drive a component's likelihood to infinity.


def unit(x: Any) -> Any:
    """`x` at length 1 along its last axis. Zero stays zero, with a finite gradient."""
    return ops.multiply(x, ops.rsqrt(ops.sum(ops.square(x), -1, keepdims=True) + 1e-24))


def concentration_for(resultant: Any, dimension: int) -> Any:
    """About the most likely κ for unit vectors whose mean has this length."""
    resultant = np.clip(resultant, 1e-6, 1 - 1e-6)
    return np.minimum(resultant * (dimension - resultant**2) / (1 - resultant**2), MAX_CONCENTRATION)


class Mixture(keras.Layer):
    """Maps points z to log(π_k f_k(z)) for each component k."""

    def __init__(self, components: int, dimension: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dimension = dimension
        self.logits = self.add_weight((components,), "zeros", name="logits")
        self.means = self.add_weight((dimension, components), "random_normal", name="means")
        self.built = True

    def onto_support(self, z: Any) -> Any:
        """The points where the density is read."""
        return z

    def start_at(self, centres: np.ndarray, offsets: np.ndarray) -> None:
        """Starts from k-means's centres, and each point's offset from its own."""
        raise NotImplementedError


class VonMisesFisher(Mixture):
    """μ_k is stored as a direction and the logarithm of its length, so that one learning rate suits any κ."""

    def __init__(self, components: int, dimension: int, **kwargs: Any) -> None:
        super().__init__(components, dimension, **kwargs)
        self.log_concentrations = self.add_weight((components,), "ones", name="log_concentrations")

    def onto_support(self, z: Any) -> Any:
        return unit(z)

    def start_at(self, centres: np.ndarray, offsets: np.ndarray) -> None:
        self.means.assign(ops.transpose(unit(centres)))
        resultant = np.sqrt(max(1 - np.mean(np.sum(offsets**2, 1)), 0))
        self.log_concentrations.assign(np.full(len(centres), np.log(concentration_for(resultant, self.dimension))))

    def affine(self) -> tuple[Any, Any]:
        """The μ_k as columns, and log π_k + log C_M(|μ_k|)."""
        kappa = ops.exp(ops.minimum(self.log_concentrations, math.log(MAX_CONCENTRATION)))
        mu = ops.transpose(unit(ops.transpose(self.means))) * kappa
        return mu, ops.log_softmax(self.logits) + log_vmf_normalizer(kappa, self.dimension)

    def call(self, z: Any) -> Any:
        mu, bias = self.affine()
        return ops.matmul(z, mu) + bias


class Gaussian(Mixture):
    """With a diagonal covariance for each component."""

    def __init__(self, components: int, dimension: int, **kwargs: Any) -> None:
        super().__init__(components, dimension, **kwargs)
        self.log_precisions = self.add_weight((dimension, components), "zeros", name="log_precisions")

    def start_at(self, centres: np.ndarray, offsets: np.ndarray) -> None:
        self.means.assign(centres.T)
        variances = np.mean(offsets**2, 0)[:, None] + 1 / MAX_CONCENTRATION
        self.log_precisions.assign(np.broadcast_to(-np.log(variances), centres.T.shape))

    def call(self, z: Any) -> Any:
        log_precisions = ops.minimum(self.log_precisions, math.log(MAX_CONCENTRATION))
        precisions = ops.exp(log_precisions)
        slopes = precisions * self.means
        constant = ops.sum(log_precisions - slopes * self.means - math.log(2 * math.pi), 0) / 2
        terms = ops.matmul(ops.concatenate([z, z * z], -1), ops.concatenate([slopes, -precisions / 2], 0))
        return terms + (constant + ops.log_softmax(self.logits))


MIXTURES = {"vmf": VonMisesFisher, "gaussian": Gaussian}
