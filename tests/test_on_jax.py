"""The kernels under JAX's transformations."""

import jax
import keras
import numpy as np
import pytest
from helpers import assert_close, lively, on_both_paths, stirred

import keras_ocrnn as ko
from keras_ocrnn.native import seam


def pure(layer, x):
    """The layer's loss as a function of its weights and input, and those weights."""
    layer.build(x.shape)
    fixed = [variable.value for variable in layer.non_trainable_variables]
    weights = [variable.value for variable in stirred(layer, 0.01).trainable_variables]
    return lambda weights, x: jax.numpy.sin(layer.stateless_call(weights, fixed, x)[0]).sum(), weights


@pytest.fixture
def x(rng):
    return rng.normal(size=(4, 6, 3)).astype("float32")


@pytest.mark.parametrize("has_handlers", [True, False])
def test_under_jit_three_threads_equal_the_portable_path(has_handlers, monkeypatch, rng):
    monkeypatch.setattr(seam.backend(), "_HAS_HANDLERS", has_handlers)
    monkeypatch.setattr(seam.backend(), "threads", lambda: 3)
    x = rng.normal(size=(53, 30, 7)).astype("float32")
    loss, weights = pure(ko.OrRNN(180, "tanh", return_sequences=True, **lively(180)), x)
    programs = on_both_paths(lambda: jax.jit(jax.value_and_grad(loss, (0, 1))).lower(weights, x))
    assert [("keras_ocrnn_RecurrenceBackward" in program.as_text()) for program in programs] == [has_handlers, False]
    assert_close(*(program.compile()(weights, x) for program in programs), 5e-4)


def test_gradients_for_each_example_by_vmap(x):
    loss, weights = pure(ko.OrRNN(5), x)
    found = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(weights, x[:, None])
    assert_close([gradients[2] for gradients in found], jax.grad(loss)(weights, x[2:3]), 1e-4)


def test_inside_scan_and_checkpoint(x):
    loss, weights = pure(ko.OrRNN(5), x)

    def summed(weights):
        return jax.lax.scan(lambda total, row: (total + jax.checkpoint(loss)(weights, row), None), 0.0, x[:, None])[0]

    assert_close(jax.jit(jax.grad(summed))(weights), jax.grad(loss)(weights, x))


@pytest.mark.parametrize("batch", ["4", "rows"])
def test_an_export_holds_no_kernel(batch, x):
    loss, weights = pure(ko.OrRNN(5), x)
    function = jax.jit(lambda x: loss(weights, x))
    expected = function(x)
    exported = jax.export.export(function)(jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 6, 3"), "float32"))
    assert "keras_ocrnn_" not in exported.mlir_module()
    assert_close(exported.call(x), expected)


def test_no_product_with_w_is_left_to_tf32(x):
    loss, weights = pure(ko.OrRNN(5), x)
    with ko.use_path("portable"):
        lines = jax.jit(loss).lower(weights, x).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert len(products) > 5
    assert sum("HIGHEST" not in line for line in products) == 1  # The input's.


def test_a_model_that_is_split_among_devices_takes_the_portable_path(x, kernels_used):
    with keras.distribution.DataParallel().scope():
        model = keras.Sequential([keras.Input((6, 3)), ko.RotationRNN(4)])
        assert np.isfinite(model.predict(x, verbose=0)).all()
    assert not kernels_used


def test_a_call_with_the_wrong_buffers_is_refused():
    from keras_ocrnn.native.backends import on_jax, xla_handler
    from keras_ocrnn.signals.kernels import CLIP_LENGTHS

    call = jax.ffi.ffi_call(on_jax._target(CLIP_LENGTHS), [jax.ShapeDtypeStruct((1, 1), "float32")])
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit together"):
        jax.block_until_ready(call(*xla_handler.operands(CLIP_LENGTHS, [np.ones((9, 5), "float32"), 2])))
