"""The default cell: what it can learn, how fast it forgets, and that its state is bounded."""

import keras
import numpy as np
import pytest
import scipy.special
from helpers import (
    KINDS,
    SPELLINGS,
    array,
    assert_close,
    base_of,
    by_role,
    cell_of,
    finite_differences,
    forgetting_step,
    gradients,
    make,
    reference,
    rotation,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_ocrnn as ko

every_kind_and_spelling = pytest.mark.parametrize(("kind", "spelling"), list(zip(KINDS, SPELLINGS, strict=True)))


def fitted(layer, x, y, loss, epochs):
    model = keras.Sequential([keras.Input((None, x.shape[2])), layer, keras.layers.Dense(1)])
    model.compile("adam", loss)
    model.fit(x, y, epochs=epochs, verbose=0)
    return model


def scrambled(units, kind, memory, size, rng):
    """A layer with any weights that training might leave, and gains that hide no growth behind a small start."""
    layer = make("layer", units, kind, memory=memory, return_sequences=True)
    layer.build((None, None, 2))
    for weight in layer.trainable_weights:
        weight.assign(rng.normal(0, size, weight.shape))
    layer.cell.forgetting.shifts.assign([rng.normal(0, size, units), rng.normal(0, 0.1, units)])
    return layer


@every_kind_and_spelling
@pytest.mark.once
def test_it_tells_loud_from_quiet(kind, spelling, rng):
    loud = np.arange(1400) % 2
    x = rng.normal(size=(1400, 40, 1)) * np.where(loud, 1.5, 0.5)[:, None, None]
    model = fitted(make(spelling, 16, kind), x[:1000], loud[:1000], keras.losses.BinaryCrossentropy(True), 8)
    assert np.mean((model.predict(x[1000:], verbose=0)[:, 0] > 0) == loud[1000:]) > 0.95


@pytest.mark.once
def test_it_hears_a_pitch_at_any_phase_and_goes_on_hearing_it_on_a_stream(rng):
    def tones(high, length):
        phase = np.where(high, 0.9, 0.6)[:, None] * np.arange(length) + rng.uniform(0, 7, (len(high), 1))
        return (np.sin(phase) + rng.normal(0, 0.5, phase.shape))[..., None].astype("float32")

    high = np.arange(1000) % 2
    model = fitted(ko.OrRNNCell(32), tones(high, 100), high, keras.losses.BinaryCrossentropy(True), 10)
    stream = np.concatenate([tones(1 - high[:100], 3000), tones(high[:100], 300)], 1)
    for x in tones(high[:100], 100), stream:
        assert np.mean((model.predict_on_batch(x)[:, 0] > 0) == high[:100]) > 0.95


@pytest.mark.once
def test_it_recalls_a_number_after_300_steps(rng):
    x = np.zeros((1400, 300, 1), "float32")
    x[:, 0] = rng.normal(size=(1400, 1))
    model = fitted(ko.OrRNN(32), x[:1200], x[:1200, 0], "mse", 10)
    assert model.evaluate(x[1200:], x[1200:, 0], verbose=0) < 0.05  # Predicting zero gives 1.


@settings(max_examples=15)
@given(st.integers(1, 40), st.sampled_from(KINDS), st.sampled_from([1, 7.5, 40]), st.sampled_from([0.1, 3, 100]))
def test_whatever_the_weights_a_difference_fades_within_memory(units, kind, memory, size):
    rng = np.random.default_rng(units)
    layer = scrambled(units, kind, memory, size, rng)
    layer.cell.bias.assign(np.zeros(units))
    assert array(layer.cell.time_constants()).max() <= memory * (1 + 1e-6)
    steps, initial = np.arange(1, 301), rng.normal(size=(1, units)).astype("float32")
    trace = array(layer(np.zeros((1, 300, 2), "float32"), initial_state=initial))[0]
    # Zero is the state that this input leaves alone. Averagers and smoothers add up what the others give them.
    sources, envelope = layer.cell.prepare().matrix.shape[0], np.linalg.norm(initial) * np.exp(-steps / memory)
    assert (np.linalg.norm(trace[:, :sources], axis=1) <= 1.001 * envelope + 1e-30).all()
    reach = 15 * array(layer.cell.forgetting.gains()).max()
    assert (np.linalg.norm(trace[:, sources:], axis=1) <= (1 + reach * steps) * envelope + 1e-30).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [0.1, 100])
def test_a_constant_input_brings_any_weights_to_rest(kind, size, rng):
    layer = scrambled(24, kind, 300, size, rng)
    states = array(layer(np.ones((1, 12_000, 2), "float32")))[0]
    assert_close(states[-1], states[-2001], 1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("units", [16, 200, 600])
def test_the_longest_memory_outweighs_the_rounding_of_w(kind, units, path, rng):
    cell = scrambled(units, kind, 100_000, 1, rng).cell
    cell.forgetting.shifts.assign(np.full((2, units), 100.0))
    matrix = array(cell.prepare().matrix)
    assert np.abs(np.linalg.eigvals(matrix[:, : len(matrix)])).max() < 1
    assert np.linalg.norm(matrix[:, : len(matrix)], 2) < 1


@every_kind_and_spelling
@pytest.mark.once
def test_recurrent_dropout_does_not_make_the_state_grow(kind, spelling, rng):
    x, layer = rng.normal(size=(8, 1500, 2)).astype("float32"), make(spelling, 32, kind, recurrent_dropout=0.2)
    dropped, whole = (array(layer(x, training=training)) for training in (True, False))
    assert 0.01 < np.abs(dropped - whole).max() < 3 * np.abs(whole).max()


@every_kind_and_spelling
def test_gradients_match_finite_differences(kind, spelling, path, rng):
    n, memory = 17, 50  # The fewest units that have every role and one without a partner.
    layer = make(spelling, n, kind, return_sequences=True, memory=memory)
    x, upstream = rng.normal(0, 9, (3, 7, 2)).astype("float32"), rng.normal(size=(3, 7, n)).astype("float32")
    layer.build(x.shape)
    cell = cell_of(layer)
    first_logits = scipy.special.logit(np.exp(1 / memory - 1 / array(cell.time_constants())))
    time_speeds, gain_speeds = by_role(n, 3, 6, 6, 1.5, 1), by_role(n, 25, 3, 3, 8, 1)
    first_gains = array(cell.forgetting.gains())
    for weight in cell.trainable_weights:
        weight.assign_add(rng.normal(0, 0.03, weight.shape))
    cell.recurrent_kernel.assign(rng.normal(0, 0.03, cell.recurrent_kernel.shape))

    def loss(x, h, kernel, stored, bias, shifts):
        time_shift, gain_shift = shifts
        upper = np.zeros((n, n))
        upper[np.triu_indices(n, 1)] = stored * cell.parametrization.scale
        time_constants = 1 / (1 / memory - scipy.special.log_expit(first_logits + time_speeds * time_shift))
        gains = 10_000 * first_gains * scipy.special.expit(gain_speeds * gain_shift - np.log(9999))
        step = forgetting_step(rotation(kind, upper - upper.T) @ base_of(cell), kernel, bias, time_constants, gains)
        return np.sum(reference(cell, x, h, step=step)[0] * upstream)

    initial = rng.normal(0, 6, (3, n)).astype("float32")
    point = [array(value) for value in (x, initial, *cell.trainable_weights)]
    every = gradients(layer, lambda f, x, h: ops.sum(ops.multiply(f(x, initial_state=h), upstream)), x, initial)
    for i, found in enumerate(every):
        assert_close(found, finite_differences(lambda v, i=i: loss(*point[:i], v, *point[i + 1 :]), point[i]), 2e-4)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_default_and_the_coordinate_rule_s(spelling):
    assert cell_of(make(spelling, 4)).memory == 2000
    assert cell_of(make(spelling, 4, update="coordinate")).memory == "lossless"


def test_a_given_activation_applies_to_every_unit(path, rng):
    x = rng.normal(0, 9, (4, 200, 3))
    assert array(ko.OrRNN(16, "relu", return_sequences=True)(x)).min() == 0
    assert array(ko.OrRNN(16, return_sequences=True)(x)).min() < -1
