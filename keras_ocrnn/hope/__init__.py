"""Hybrid Orthogonal Projection and Estimation: supervised layers, the generative model and patch features."""

from keras_ocrnn.hope import baselines
from keras_ocrnn.hope.bessel import log_vmf_normalizer
from keras_ocrnn.hope.generative import stack
from keras_ocrnn.hope.patches import sample_patches

__all__ = ["baselines", "log_vmf_normalizer", "sample_patches", "stack"]
