"""`prepare` and `step`: every path goes through them, once per sequence, and holds nothing afterwards."""

import gc
import weakref

import keras
import numpy as np
import pytest
from helpers import SPELLINGS, array, assert_close, cell_of, gradients, lively, make, reference
from keras import ops
from subclasses import SUBCLASSES, subclassed_layer

import keras_ocrnn as ko

every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)
every_subclass = pytest.mark.parametrize("overridden", SUBCLASSES)


@pytest.fixture
def x(rng):
    return rng.normal(size=(4, 7, 3)).astype("float32")


@pytest.fixture
def prepared(monkeypatch):
    """Each record that a cell prepares."""
    records, real = [], ko.OrthogonalCell.prepare
    monkeypatch.setattr(ko.OrthogonalCell, "prepare", lambda cell: records.append(real(cell)) or records[-1])
    return records


@every_spelling
@every_subclass
def test_a_subclass_gives_its_own_numbers_on_every_path(spelling, overridden, path, x):
    layer = subclassed_layer(overridden, spelling)
    model, cell = keras.Sequential([keras.Input((None, 3)), layer]), cell_of(layer)
    expected = reference(cell, x, step=cell.in_numpy())[0]
    assert_close(model(x), expected)
    assert_close(model.predict_on_batch(x), expected)
    assert_close(cell(x[:, 1], expected[:, 0].astype("float32"))[0], expected[:, 1])


@every_subclass
def test_a_subclass_gets_the_gradient_of_its_own_step(overridden, path, x):
    layer = subclassed_layer(overridden, "layer")
    layer.build(x.shape)
    found = gradients(layer, lambda f, x: ops.sum(f(x) ** 2), x)[1:]
    for weight, gradient in zip(layer.trainable_weights, found, strict=True):
        start, direction, losses = array(weight), np.sign(array(gradient)), []
        for step in 1e-4, -1e-4, 0:
            weight.assign(start + step * direction)
            losses.append(np.sum(reference(layer.cell, x, step=layer.cell.in_numpy())[0] ** 2))
        assert np.sum(array(gradient) * direction) == pytest.approx((losses[0] - losses[1]) / 2e-4, 0.02)


@every_subclass
def test_the_kernels_serve_a_subclass_that_changes_only_the_weights(overridden, x, kernels_used):
    subclassed_layer(overridden, "bare")(x)
    assert ("RecurrenceForward" in kernels_used) == (overridden not in ("activate", "step"))


def test_a_method_replaced_on_one_cell_counts_too(x):
    cell = ko.OrRNNCell(5, memory="lossless")
    cell.activate = lambda z, bias: ops.ones_like(z)
    assert_close(cell(x), np.ones((4, 5)))


@every_spelling
@pytest.mark.parametrize("start", ["zeros", "given", "carried"])
def test_the_weights_are_prepared_once_per_sequence(spelling, start, prepared, x):
    # Unrolled, each step is a call of its own on every backend.
    layer = make(spelling, 6, stateful=start == "carried", unroll=True, dropout=0.1)
    layer.build(x.shape)
    prepared.clear()
    with ko.use_path("portable"):
        layer(x, initial_state=np.ones((4, 6), "float32") if start == "given" else None, training=True)
    in_keras_s_loop_on_jax = spelling == "wrapped" and keras.config.backend() == "jax"
    assert len(prepared) == (7 if in_keras_s_loop_on_jax and start != "zeros" else 1)


def test_stacked_cells_prepare_once_each(prepared, x):
    layer = keras.layers.RNN([ko.OrRNNCell(4), ko.ScoRNNCell(5)], unroll=True)
    layer(x)
    assert len(prepared) == 2


def test_keras_s_dropout_hooks_prepare_nothing(prepared, x):
    cell = ko.OrRNNCell(4, dropout=0.5, recurrent_dropout=0.5)
    cell.build(x.shape)
    masks = cell.get_dropout_mask(x[:, 0]), cell.get_recurrent_dropout_mask(np.zeros((4, 4)))
    assert [mask.shape for mask in masks] == [(4, 3), (4, 4)]
    assert not prepared


def test_nothing_outlives_a_call_that_failed(path, x):
    cell = ko.OrRNNCell(8, dropout=1e-9, recurrent_dropout=1e-9, **lively(8))
    layer = keras.layers.RNN(cell)
    layer(x)
    with pytest.raises(Exception, match=r"(?i)shape|dimension") as failure:  # Its traceback keeps the call's frames.
        layer(x, initial_state=np.zeros((7, 8), "float32"))
    cell.recurrent_kernel.assign(2 * cell.recurrent_kernel)
    outputs, final = reference(cell, x)
    assert_close(cell(x[:2, 1], outputs[:2, 0].astype("float32"), training=True)[0], outputs[:2, 1])
    assert_close(layer(x), final)
    assert failure.tb


def test_keras_s_loop_does_not_keep_a_cell_alive(x):
    layer = make("wrapped", 4)
    layer(x)
    cell = weakref.ref(layer.cell)
    del layer
    gc.collect()
    assert cell() is None
