"""The kernels under torch's transformations."""

import functools

import keras
import numpy as np
import pytest
import torch
from helpers import assert_close, gradients, small_model

import keras_ocrnn as ko


@pytest.fixture
def x(rng):
    return torch.from_numpy(rng.normal(size=(4, 6, 3)).astype("float32"))


def test_gradients_for_each_example_by_vmap(x):
    layer = ko.OrRNN(5)
    layer.build(x.shape)
    expected = gradients(layer, lambda f, x: f(x).sum(), x[2:3])
    fixed = [variable.value for variable in layer.non_trainable_variables]
    weights = [variable.value.detach() for variable in layer.trainable_variables]
    gradient = torch.func.grad(lambda weights, x: layer.stateless_call(weights, fixed, x)[0].sum())
    found = torch.func.vmap(gradient, (None, 0))(weights, x[:, None])
    assert_close([by_example[2] for by_example in found], expected[1:], 1e-4)


def test_a_jacobian_in_one_batched_backward_pass(x):
    layer = ko.OrRNN(5)
    jacobians = (torch.autograd.functional.jacobian(layer, x, vectorize=batched) for batched in (True, False))
    assert_close(*jacobians)


def test_the_compiler_leaves_the_kernels_between_its_graphs(x, kernels_used):
    model = small_model("layer")
    found = gradients(torch.compile(model, backend="aot_eager"), lambda f, x: f(x).sum(), x)
    assert "RecurrenceBackward" in kernels_used
    assert_close(found, gradients(model, lambda f, x: f(x).sum(), x))


def test_an_export_holds_no_kernel(x, kernels_used):
    model = keras.Sequential([keras.Input((6, 3)), ko.RotationStack(4, return_sequences=True), ko.ScoRNN(4)])
    exported = torch.export.export(model, (x,)).module()
    assert not kernels_used
    assert_close(exported(2 * x), model(2 * x))


@pytest.mark.parametrize("layer", [lambda: ko.OrRNN(4, stateful=True), lambda: ko.RotationStack(4)])
def test_two_calls_before_one_backward_pass(layer, x, path):
    """Each call overwrites a variable that the gradient of the one before it needs."""
    model = keras.Sequential([keras.Input(batch_shape=x.shape), layer()])
    (model(x).sum() + model(x, training=True).sum()).backward()
    assert all(np.isfinite(weight.value.grad.numpy()).all() for weight in model.trainable_weights)


def test_a_kernel_s_threads_are_torch_s_own(monkeypatch, rng):
    from keras_ocrnn.native import seam, threads

    layer, x = ko.OrRNN(200), rng.normal(size=(32, 50, 3)).astype("float32")
    expected = layer(x)
    monkeypatch.setattr(seam.backend(), "threads", lambda: 2)
    monkeypatch.setattr(threads, "start", None)
    assert_close(layer(x), expected)


@pytest.mark.parametrize("switch", [torch.backends, torch.backends.cuda.matmul])
def test_no_product_with_w_is_left_to_tf32(switch, x, request):
    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, kinds, args=(), kwargs=None):
            if "matmul" in function.__name__:
                types.append(args[0].dtype)
            return function(*args, **kwargs or {})

    layer, types = ko.OrRNN(5), []
    expected = layer(x)
    request.addfinalizer(functools.partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "tf32"
    with ko.use_path("portable"), Products():
        found = layer(x)
    assert_close(found, expected)
    assert len(types) > x.shape[1]
    assert types.count(torch.float32) == 1  # The input's.
