"""Forward-mode derivatives and second ones, which the kernels leave to the portable path."""

import keras
import pytest
from helpers import array, assert_close, lively, make, stirred
from keras import ops

import keras_ocrnn as ko

BACKEND = keras.config.backend()
LAYERS = {
    "layer": lambda: make("layer", 4, activation="tanh", **lively(4)),
    "wrapped": lambda: make("wrapped", 4, "sco", activation="tanh", memory="lossless", **lively(4)),
    "rotations": lambda: ko.RotationRNN(4),
    "stack": lambda: ko.RotationStack(4, 1),
    "mfcc": lambda: keras.Sequential([keras.layers.Flatten(), ko.MFCC(8000, 2, 8, 4, mels=2)]),
}


def as_function(layer, rng):
    """The layer as a function of its input and its trained weights, a point, and a direction."""
    x = rng.normal(size=(2, 4, 3)).astype("float32")
    layer.build(x.shape)
    point = [ops.convert_to_tensor(array(value), "float32") for value in (x, *stirred(layer).trainable_weights)]
    fixed = [variable.value for variable in layer.non_trainable_variables]
    direction = [ops.convert_to_tensor(rng.normal(size=value.shape), "float32") for value in point]
    return lambda x, *weights: layer.stateless_call(list(weights), fixed, x)[0], point, direction


def forward_mode(function, point, direction):
    if BACKEND == "jax":
        import jax

        return jax.jit(lambda: jax.jvp(function, point, direction)[1])()
    if BACKEND == "torch":
        from torch.autograd import forward_ad

        with forward_ad.dual_level():
            duals = map(forward_ad.make_dual, point, direction, strict=True)
            return forward_ad.unpack_dual(function(*duals)).tangent
    import tensorflow as tf

    with tf.autodiff.ForwardAccumulator(point, direction) as accumulator:
        y = function(*point)
    return accumulator.jvp(y)


def gradient(function):
    """For every argument, by the backend's own reverse mode, in a way that can be differentiated again."""

    def on_torch(*point):
        import torch

        point = [value if value.requires_grad else value.clone().requires_grad_() for value in point]
        return torch.autograd.grad(function(*point), point, create_graph=True)

    def on_tensorflow(*point):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(point)
            value = function(*point)
        return [tf.convert_to_tensor(found) for found in tape.gradient(value, point)]

    def on_jax(*point):
        import jax

        return jax.jit(jax.grad(function, range(len(point))))(*point)

    return {"tensorflow": on_tensorflow, "jax": on_jax, "torch": on_torch}[BACKEND]


def central_difference(function, point, direction, step):
    ahead, behind = (
        keras.tree.flatten(function(*(value + sign * step * d for value, d in zip(point, direction, strict=True))))
        for sign in (1, -1)
    )
    return [(array(a) - array(b)) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


@pytest.mark.parametrize("name", LAYERS)
def test_forward_mode_matches_finite_differences(name, path, rng):
    function, point, direction = as_function(LAYERS[name](), rng)
    assert_close([forward_mode(function, point, direction)], central_difference(function, point, direction, 2e-4), 5e-3)


@pytest.mark.parametrize("name", ["layer", "wrapped", "rotations"])
def test_second_derivatives_match_finite_differences(name, path, rng):
    function, point, direction = as_function(LAYERS[name](), rng)
    first = gradient(lambda *point: ops.sum(function(*point) ** 2))

    def along_direction(*point):
        return sum(ops.sum(found * d) for found, d in zip(first(*point), direction, strict=True))

    assert_close(list(gradient(along_direction)(*point)), central_difference(first, point, direction, 5e-4), 5e-3)
