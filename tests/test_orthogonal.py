"""W against the thesis's formulas, and its gradient against finite differences."""

import keras
import numpy as np
import pytest
import scipy.linalg
from helpers import (
    CELLS,
    KINDS,
    MEMORIES,
    array,
    assert_close,
    base_of,
    finite_differences,
    gradients,
    orthogonality_error,
    rotation,
)
from hypothesis import given
from hypothesis import strategies as st

import keras_ocrnn as ko

every_kind = pytest.mark.parametrize("kind", KINDS)


def cell_at(kind, omega, **kwargs):
    cell = CELLS[kind](
        len(omega), recurrent_initializer=keras.initializers.Constant(omega), memory="lossless", **kwargs
    )
    cell.build((None, 1))
    return cell


def skew_with(singular_values, n, rng):
    omega = np.zeros((n, n))
    for k, sigma in enumerate(singular_values):
        omega[2 * k, 2 * k + 1] = sigma
    q = np.linalg.qr(rng.normal(size=(n, n)))[0]
    return q @ (omega - omega.T) @ q.T


def squeezed(omega):
    """The Ω that orRNN's formula is applied to, from the description in docs/maths.md."""
    u, sigma, vt = np.linalg.svd(omega)
    left = np.arccos(0.9)
    beyond = np.cos(left / (1 + np.maximum(sigma - 0.9, 0) / (left * np.sin(left))))
    return u * np.where(sigma > 0.9, beyond, sigma) @ vt


def expected_matrix(kind, omega, cell):
    return rotation(kind, squeezed(omega) if kind == "or" else omega) @ base_of(cell)


class Matrix(keras.Layer):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell
        self.built = True

    def call(self, x):
        nothing = 0 * keras.ops.sum(self.cell.kernel) * keras.ops.sum(self.cell.bias)
        return x * self.cell.recurrent_matrix() + nothing


@every_kind
@pytest.mark.parametrize("n", [1, 2, 3, 16, 37])
def test_matrix_is_the_thesis_formula(kind, n, path, rng):
    omega = skew_with(rng.uniform(0, 0.9, n // 2), n, rng)
    cell = cell_at(kind, omega, negative_ones=n // 3)
    assert_close(cell.skew_matrix(), omega, 1e-6)
    assert_close(cell.recurrent_matrix(), rotation(kind, omega) * np.where(np.arange(n) < n // 3, -1, 1), 3e-6)


@every_kind
@pytest.mark.parametrize(
    "singular_values",
    [[0, 0, 0], [0.5, 0.2, 0.7], [0.4, 0.4, 0.4], [0.5, 0.5001, 0], [1, 1, 0.3], [0.9, 1, 4], [1e-4, 0, 0.6]],
    ids=["zero", "distinct", "repeated", "nearly-repeated", "boundary", "outside", "nearly-zero"],
)
@pytest.mark.parametrize("n", [6, 7])
def test_gradient_matches_finite_differences(kind, singular_values, n, path, rng):
    cell, upstream = cell_at(kind, skew_with(singular_values, n, rng)), rng.normal(size=(n, n)).astype("float32")

    def loss(stored):
        upper = np.zeros((n, n))
        upper[np.triu_indices(n, 1)] = stored * cell.parametrization.scale
        return np.sum(expected_matrix(kind, upper - upper.T, cell) * upstream)

    found = gradients(Matrix(cell), lambda f, x: keras.ops.sum(f(x)), upstream)[2]
    tolerance = 2e-5 if keras.config.backend() == "tensorflow" else 5e-4
    assert_close(found, finite_differences(loss, array(cell.recurrent_kernel), 1e-7), tolerance)


@every_kind
@pytest.mark.parametrize("n", [1, 5, 255, 256])
@pytest.mark.parametrize(("size", "rank"), [(1, 256), (1e3, 256), (1e3, 2), (1e9, 2), (1e-20, 256)])
def test_any_weights_give_an_orthogonal_matrix(kind, n, size, rank, path, rng):
    half = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, n)) * size / rank**0.5
    cell = cell_at(kind, half - half.T)
    assert orthogonality_error(cell) < 1e-4
    assert np.isfinite(array(gradients(Matrix(cell), lambda f, x: keras.ops.sum(f(x)), np.eye(n, dtype="f"))[2])).all()


@pytest.mark.once
@given(st.sampled_from(KINDS), st.integers(1, 70), st.sampled_from([0.02, 0.2, 1]), st.booleans(), st.integers(0, 999))
def test_sparse_and_degenerate_matrices(kind, n, density, whole_numbers, seed):
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.normal(size=(n, n)) * (rng.random((n, n)) < density), 1)
    upper = np.sign(upper) if whole_numbers else upper
    cell = cell_at(kind, upper - upper.T)
    assert_close(cell.recurrent_matrix(), expected_matrix(kind, upper - upper.T, cell), 2e-5)


def test_nan_weights_give_nan_and_not_a_matrix(path):
    cell = cell_at("or", np.zeros((5, 5)))
    cell.recurrent_kernel.assign([np.nan, *range(9)])
    assert np.isnan(array(cell.recurrent_matrix())).any()


@every_kind
@pytest.mark.parametrize(
    "optimizer",
    [lambda: keras.optimizers.SGD(1.0, clipnorm=1e3), lambda: keras.optimizers.AdamW(1.0, 0.1)],
    ids=["sgd", "adamw"],
)
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.once
def test_orthogonal_after_every_step_at_learning_rate_one(kind, memory, optimizer, path, rng):
    cell = CELLS[kind](256, memory=memory)
    model = keras.Sequential([keras.Input((5, 3)), cell, keras.layers.Dense(4)])
    model.compile(optimizer(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    before, errors = array(cell.recurrent_matrix()), []
    for _ in range(12):
        model.train_on_batch(rng.normal(size=(8, 5, 3)), rng.integers(4, size=8))
        errors.append(orthogonality_error(cell))
    assert np.max(errors) < 1e-4
    assert np.abs(array(cell.recurrent_matrix()) - before).max() > 0.01


def test_block_diagonal_is_equation_2_26():
    angles = np.random.default_rng(3).uniform(0, np.pi / 2, 3)
    blocks = [[[0, x], [-x, 0]] for x in np.sqrt((1 - np.cos(angles)) / (1 + np.cos(angles)))]
    assert_close(ko.BlockDiagonal(seed=3)((7, 7)), scipy.linalg.block_diag(*blocks, 0), 1e-6)


@every_kind
def test_lossless_eigenvalues_cover_the_circle_evenly(kind):
    cell = CELLS[kind](400, memory="lossless")
    cell.build((None, 1))
    counts = np.histogram(np.abs(np.angle(np.linalg.eigvals(array(cell.recurrent_matrix())))), 4, (0, np.pi))[0]
    assert 70 < counts.min() <= counts.max() < 130


@every_kind
@pytest.mark.parametrize("change", ["average", "noise", "float16", "zero"])
def test_a_base_point_that_was_changed_by_arithmetic_counts_as_the_nearest_one(kind, change, path, rng):
    cell = cell_at(kind, skew_with(rng.uniform(0, 0.9, 6), 12, rng))
    first = array(cell.base_point)
    if cell.can_rebase:
        cell.rebase()
        cell.recurrent_kernel.assign(rng.normal(size=66) / 4)
    moved = array(cell.base_point)
    changed = {
        "average": (first + moved) / 2,
        "noise": moved + rng.normal(0, 0.05, moved.shape),
        "float16": moved.astype("float16"),
        "zero": 0 * moved,
    }
    cell.base_point.assign(changed[change].astype("float32"))
    assert orthogonality_error(cell) < 2e-5
    if change != "zero":
        nearest = scipy.linalg.polar(base_of(cell))[0]
        assert_close(cell.recurrent_matrix(), rotation(kind, array(cell.skew_matrix())) @ nearest)
