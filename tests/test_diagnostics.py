"""The diagnostics against direct SVDs and known answers."""

import csv

import keras
import numpy as np
import pytest
import scipy.linalg
from helpers import array, assert_close
from hypothesis import given
from hypothesis import strategies as st

import keras_ocrnn as ko
from keras_ocrnn import diagnostics
from keras_ocrnn.cli.main import main

pytestmark = pytest.mark.tensorflow


def direct(matrix, points):
    return np.linalg.svd(points[..., None, None] * np.eye(len(matrix)) - matrix, compute_uv=False)[..., -1]


def check_pseudospectrum(matrix, grid):
    found = diagnostics.pseudospectrum(matrix, grid)
    expected = direct(matrix, found.real + 1j * found.imaginary[:, None])
    np.testing.assert_allclose(found.sigma, expected, rtol=2e-3, atol=1e-12)


@pytest.mark.parametrize(
    "matrix",
    [
        sum(np.eye(40, k=k) for k in range(4)) - np.eye(40, k=-1),
        np.eye(30, k=1),
        np.linalg.qr(np.random.default_rng(0).normal(size=(50, 50)))[0],
        np.linalg.qr(np.random.default_rng(0).normal(size=(50, 50)))[0]
        + np.random.default_rng(1).normal(size=(50, 50)) / 99,
        np.array([[0.5]]),
        np.zeros((3, 3)),
    ],
    ids=["Grcar", "Jordan", "orthogonal", "drifted", "scalar", "zero"],
)
def test_pseudospectrum_equals_direct_svds(matrix):
    check_pseudospectrum(matrix, 21)


@given(st.integers(2, 25), st.integers(0, 999), st.booleans())
def test_pseudospectrum_of_random_matrices(n, seed, triangular):
    matrix = np.random.default_rng(seed).normal(size=(n, n)) / n**0.5
    check_pseudospectrum(np.triu(matrix) if triangular else matrix, 6)


def test_kreiss_constant(rng):
    assert diagnostics.kreiss_constant(np.diag([0.3, 1.01])) == np.inf
    stable = scipy.linalg.block_diag([[0.2, 0.9], [-0.9, 0.2]], [[0.1, 0.95], [-0.95, 0.1]]) + 2 * np.eye(4, k=2)
    for matrix in stable, np.array([[0.9, 3], [0, 0.8]]), 2 * np.eye(5, k=1):
        distances = np.logspace(-3, 2, 300)[:, None]
        brute = (distances / direct(matrix, (1 + distances) * np.exp(1j * np.linspace(0, np.pi, 400)))).max()
        growth = max(np.linalg.norm(np.linalg.matrix_power(matrix, k), 2) for k in range(300))
        found = diagnostics.kreiss_constant(matrix)
        assert found == pytest.approx(brute, 0.01)
        assert 1 < found <= growth <= np.e * len(matrix) * found  # Kreiss's matrix theorem.


def test_summary_of_a_layer_and_of_a_scaled_rotation():
    model = keras.Sequential([keras.Input((None, 1)), ko.OrRNN(190)])
    assert list(diagnostics.summary(model).values()) == pytest.approx([0, 1, 1, 1], abs=1e-4)
    assert list(diagnostics.summary([[0, 0.5], [-0.5, 0]]).values()) == pytest.approx([0.75 * 2**0.5, 0.5, 0.5, 1])


@pytest.mark.parametrize("source", [np.zeros((2, 3)), np.eye(2) * 1j, np.full((2, 2), np.nan), ko.OrRNN(3)])
def test_what_is_no_recurrent_matrix_is_refused(source):
    with pytest.raises(ValueError, match=r"square matrix|diverged|found 0"):
        diagnostics.spectrum(source)


def test_gradient_norms_follow_the_powers_of_w(rng):
    x = rng.normal(size=(3, 20, 4)).astype("float32")
    options = {"activation": None, "kernel_initializer": "identity"}
    halving = keras.layers.SimpleRNN(4, recurrent_initializer=keras.initializers.Identity(0.5), **options)
    norms = diagnostics.gradient_norms(keras.Sequential([halving]), x)
    np.testing.assert_allclose(norms / norms[-1], 0.5 ** np.arange(20)[::-1], rtol=1e-5)

    lossless = ko.OrRNN(4, stateful=True, memory="lossless", **options)
    model = keras.Sequential([keras.Input((None, 4), batch_size=3), lossless])
    model.compile(loss="mse")
    norms = diagnostics.gradient_norms(model, x, np.zeros((3, 4), "float32"))
    assert not array(model.layers[0].states[0]).any()
    assert_close(norms, np.full(20, np.linalg.norm(2 * model(x) / 12, axis=1).mean()))


@pytest.fixture
def model_and_data(rng):
    model = keras.Sequential([keras.Input((None, 2)), ko.OrRNN(6, update="coordinate"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05), "mse")
    return model, rng.normal(size=(8, 9, 2)).astype("float32"), np.ones((8, 1), "float32")


def test_recorder_writes_pictures_and_a_table(model_and_data, tmp_path):
    model, x, y = model_and_data
    recorder = diagnostics.Recorder(tmp_path, every=2, x=x, y=y)
    for epochs in 2, 4:
        model.fit(x, y, epochs=epochs, verbose=0, callbacks=[recorder])
    assert [len(list((tmp_path / run).glob("*.png"))) for run in ("fit-1", "fit-2")] == [2, 4]
    rows = list(csv.DictReader((tmp_path / "fit-2" / "summary.csv").read_text().splitlines()))
    assert [row["epoch"] for row in rows] == ["2", "4"]
    assert float(rows[1]["cell_0/orthogonality_error"]) == pytest.approx(diagnostics.orthogonality_error(model))


def test_tensorboard_reads_the_recorder_s_events(model_and_data, tmp_path):
    import tensorflow as tf
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model, x, y = model_and_data
    model.fit(x, y, epochs=2, verbose=0, callbacks=[diagnostics.Recorder(tmp_path, "tensorboard")])
    events = EventAccumulator(str(tmp_path / "fit-1")).Reload()
    errors = events.Tensors("cell_0/orthogonality_error")
    assert [event.step for event in errors] == [1, 2]
    assert tf.make_ndarray(errors[1].tensor_proto) == pytest.approx(diagnostics.orthogonality_error(model))
    assert events.SummaryMetadata("cell_0_pseudospectrum").plugin_data.plugin_name == "images"


def test_inspect_command(model_and_data, tmp_path, monkeypatch, capsys):
    model, x, y = model_and_data
    monkeypatch.chdir(tmp_path)
    model.fit(x, y, verbose=0)
    model.save("model.keras")
    np.save("x.npy", x)
    command = ["inspect", "model.keras", "--plot", "w.png", "--data", "x.npy"]
    assert main(command) == 0
    assert f"{diagnostics.orthogonality_error(model):.6g}" in capsys.readouterr().out
    assert (tmp_path / "w.png").read_bytes().startswith(b"\x89PNG")
    assert main(command) == 1
    assert "w.png exists" in capsys.readouterr().err


def test_rotations_are_recorded_and_inspected(model_and_data, tmp_path, capsys):
    _, x, y = model_and_data
    stack = ko.RotationStack(4, 2)
    model = keras.Sequential([keras.Input((9, 2)), ko.RotationRNN(4, return_sequences=True), stack])
    model.compile("adam", "mse")
    model.fit(x, y, verbose=0, callbacks=[diagnostics.Recorder(tmp_path, x=x)])
    (row,) = csv.DictReader((tmp_path / "fit-1" / "summary.csv").read_text().splitlines())
    longest = float(keras.ops.max(stack.time_constants()[1]))
    assert float(row["stack_0/block_1_longest_time_constant"]) == pytest.approx(longest)
    assert float(row["cell_0/spectral_radius"]) == pytest.approx(1)
    model.save(tmp_path / "model.keras")
    assert main(["inspect", str(tmp_path / "model.keras")]) == 0
    assert f"block 1 longest time constant   {longest:.6g}" in capsys.readouterr().out


def test_tasks_are_as_the_thesis_describes():
    x, y = ko.tasks.copying(500, 10, symbols=5, seed=1)
    digits = x.argmax(2)
    assert set(digits[:, :5].ravel()) == set(range(1, 9))
    assert (digits[:, 5:] == [0] * 10 + [9, 0, 0, 0, 0]).all()
    assert (y == np.pad(digits[:, :5], [(0, 0), (15, 0)])).all()
    assert ko.tasks.copying_baseline(10, 5) == pytest.approx(np.mean((y > 0) * np.log(8)))
    x, y = ko.tasks.adding(20000, 9, seed=1)
    assert (x[:, :4, 1].sum(1) == 1).all()
    assert (x[:, 4:, 1].sum(1) == 1).all()
    assert_close(y[:, 0], x[..., 0][x[..., 1] == 1].reshape(-1, 2).sum(1))
    assert np.mean((y - 1) ** 2) == pytest.approx(ko.tasks.ADDING_BASELINE, 0.03)
    assert np.array_equal(x, ko.tasks.adding(20000, 9, seed=1)[0])
