"""The GPU kernels against NumPy and the portable path.

Without a GPU, Triton's interpreter runs them on torch's CPU tensors.
"""

import keras
import numpy as np
import pytest
from helpers import array, assert_close, gradients, lively, on_both_paths, orthogonality_error, stirred
from keras import ops

import keras_ocrnn as ko
from keras_ocrnn.native import seam

BACKEND = keras.config.backend()
HAS_GPU = seam.backend().device_for([ops.ones(1)]) == "cuda"
if not HAS_GPU and BACKEND != "torch":
    pytest.skip("Needs a GPU under JAX or torch, or Triton's interpreter.", allow_module_level=True)
triton = pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="Needs a GPU.")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Each Triton kernel, whenever it is launched or put into a graph."""
    from keras_ocrnn.rnn.rotation import gpu_kernels

    backend, kernels = seam.backend(), []
    device_for, launch = backend.device_for, backend.launch
    monkeypatch.setattr(backend, "launch", lambda kernel, *a, **k: kernels.append(kernel) or launch(kernel, *a, **k))
    if not HAS_GPU:
        monkeypatch.setattr(backend, "device_for", lambda tensors: device_for(tensors) and "cuda")
        monkeypatch.setattr(backend, "has_triton", lambda: True)
        monkeypatch.setattr(gpu_kernels, "_CHUNK", triton.language.constexpr(16))
    return kernels


@pytest.fixture
def exact_products():
    """The portable path leaves the products of the input to JAX's default, which on a GPU is TF32."""
    if BACKEND != "jax":
        yield
        return
    import jax

    with jax.default_matmul_precision("highest"):
        yield


def check_paths_agree(layer, x, tolerance, **call):
    layer(x)
    weights, seeds = stirred(layer, 0.03).get_weights(), getattr(layer, "cell", layer).seed_generator

    def results():
        layer.set_weights(weights)
        seeds.state.assign([1, 2])
        found = gradients(layer, lambda f, x: ops.sum(ops.sin(f(x, **call))), x)
        return [*found, layer(x, **call), *layer.get_weights()]

    assert_close(*on_both_paths(results), tolerance)


def mask_for(x, rng):
    """One sequence is all masked."""
    return rng.random(x.shape[:2]) < np.where(np.arange(len(x)) == 1, 0, 0.7)[:, None]


@pytest.mark.parametrize(
    ("units", "options", "masked", "started"),
    [
        (1, {}, False, False),
        (20, {"use_bias": False}, True, True),
        (37, {"memory": "lossless", "return_sequences": True}, False, True),
        (128, {"activation": "tanh", "return_sequences": True, "zero_output_for_mask": True}, True, False),
        (171, {"return_sequences": True, "go_backwards": True, "recurrent_dropout": 0.2, "seed": 1}, True, True),
        (300, {"memory": "lossless", "activation": "relu"}, False, False),
    ],
)
def test_the_recurrence_equals_the_portable_one(units, options, masked, started, launches, exact_products, rng):
    x = rng.normal(size=(3, 40 if HAS_GPU else 6, 2)).astype("float32")
    initial = rng.normal(size=(3, units)).astype("float32") if started else None
    layer, mask = ko.OrRNN(units, **options, **lively(units)), mask_for(x, rng) if masked else None
    check_paths_agree(layer, x, 5e-4, mask=mask, initial_state=initial, training=True)
    assert {kernel.__name__ for kernel in launches} == {"forward", "backward"}


@pytest.mark.parametrize(
    ("sequences", "masked", "training"), [(False, False, True), (True, True, True), (False, True, False)]
)
def test_the_stack_equals_the_portable_one(sequences, masked, training, launches, exact_products, rng):
    x = rng.normal(5, 1, size=(3, 1500 if HAS_GPU else 13, 2)).astype("float32")
    stack = ko.RotationStack(4, 2, return_sequences=sequences)
    stack(x[::-1] * 2, training=True)
    check_paths_agree(stack, x, 5e-4, mask=mask_for(x, rng) if masked else None, training=training)
    assert len(set(launches)) == 4


@pytest.mark.parametrize("kind", [ko.OrRNN, ko.RotationStack])
def test_nan_input_stays_in_its_row(kind, rng):
    x = rng.normal(size=(3, 7, 2)).astype("float32")
    x[1, 3] = np.nan
    assert np.isnan(array(kind(4)(x))).any(axis=1).tolist() == [False, True, False]


@needs_gpu
@pytest.mark.parametrize("path", ["auto", "portable"])
def test_w_stays_orthogonal_under_tf32(path, monkeypatch, rng):
    if BACKEND == "torch":
        import torch

        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    layer = ko.OrRNN(128, use_bias=False, memory="lossless", **lively(128))
    initial = rng.normal(size=(64, 128)).astype("float32")
    with ko.use_path(path):
        layer.build((None, None, 1))
        layer.cell.rebase()
        final = stirred(layer)(np.zeros((64, 2000, 1), "float32"), initial_state=initial)
        assert orthogonality_error(layer.cell) < 1e-4
        expected = initial @ np.linalg.matrix_power(array(layer.cell.recurrent_matrix()), 2000)
    assert_close(final, expected, 1e-4)


@needs_gpu
@pytest.mark.skipif(BACKEND != "torch", reason="JAX compiles any model for each new shape.")
@pytest.mark.parametrize("kind", [ko.OrRNN, ko.RotationStack])
def test_a_new_length_compiles_nothing(kind, monkeypatch, rng):
    model, compiled = keras.Sequential([keras.Input((None, 2)), kind(8)]), []
    model.compile("adam", "mse")
    model.train_on_batch(rng.normal(size=(4, 10, 2)), np.zeros((4, 8)))
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
    for length in 1, 16, 33, 5000:
        model.train_on_batch(rng.normal(size=(3, length, 2)), np.zeros((3, 8)))
    assert not compiled
