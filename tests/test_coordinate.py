"""`update="coordinate"` against the thesis's gradients, written in NumPy."""

import keras
import numpy as np
import pytest
from helpers import SPELLINGS, array, assert_close, cell_of, gradients, make, orthogonality_error, reference

import keras_ocrnn as ko

both_kinds = pytest.mark.parametrize("kind", ["or", "pd"])


class Matrix(keras.Layer):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell
        cell.build((None, 1))
        self.built = True

    def call(self, x):
        return x * self.cell.recurrent_matrix() + 0 * keras.ops.sum(self.cell.kernel)


def thesis_gradients(kind, g, omega, q, sigma, d):
    """For Ω, Q and Σ. Eq. 2.22 is corrected to a plus."""
    gd, plus = g @ d, np.eye(len(g)) + omega
    if kind == "or":  # Eqs. 2.12 to 2.14.
        return gd - gd.T, (gd + gd.T) @ q @ sigma, np.diag(q.T @ gd @ q)
    s = q @ sigma @ q.T  # Eqs. 2.21 to 2.23.
    return gd @ s - s @ gd.T, gd.T @ plus @ q @ sigma + plus.T @ gd @ q @ sigma, np.diag(q.T @ plus.T @ gd @ q)


@both_kinds
@pytest.mark.parametrize("n", [1, 6, 7])
def test_gradients_are_the_thesis_s(kind, n, path, rng):
    layer = Matrix(make("bare", n, kind, update="coordinate", use_bias=False, negative_ones=n // 2))
    cell, g = layer.cell, rng.normal(size=(n, n)).astype("float32")
    for weight in cell.recurrent_kernel, cell.q, cell.sigma:
        weight.assign_add(rng.normal(size=weight.shape) / 2)
    scale, omega, d = cell.parametrization.scale, array(cell.skew_matrix()), np.diag(array(cell.base_point))
    q, sigma = array(cell.q) * scale, np.diag(array(cell.sigma) * scale)
    z = omega + q @ sigma @ q.T if kind == "or" else (np.eye(n) + omega) @ q @ sigma @ q.T
    assert_close(cell.recurrent_matrix(), z @ d)
    for_omega, *others = thesis_gradients(kind, g, omega, q, sigma, d)
    found = gradients(layer, lambda f, x: keras.ops.sum(f(x)), g)[2:]
    assert_close([array(value) / scale for value in found], [for_omega[np.triu_indices(n, 1)], *others])


def test_the_cayley_gradient_is_equation_2_11(path, rng):
    initializer = keras.initializers.RandomNormal(0, 0.4)
    layer = Matrix(ko.ScoRNNCell(7, use_bias=False, memory="lossless", recurrent_initializer=initializer))
    cell, g = layer.cell, rng.normal(size=(7, 7)).astype("float32")
    omega, d, w = array(cell.skew_matrix()), np.diag(array(cell.base_point)), array(cell.recurrent_matrix())
    v = np.linalg.inv(np.eye(7) + omega).T @ g @ (d + w.T)
    found = gradients(layer, lambda f, x: keras.ops.sum(f(x)), g)[2]
    assert_close(array(found) / cell.parametrization.scale, (v.T - v)[np.triu_indices(7, 1)], 2e-4)


@both_kinds
def test_it_starts_where_the_exact_rule_does(kind):
    start = keras.initializers.RandomNormal(0, 0.3, seed=1)
    options = {"recurrent_initializer": start, "memory": "lossless"}
    cells = [Matrix(make("bare", 9, kind, update=update, **options)).cell for update in ("exact", "coordinate")]
    assert_close(*(cell.recurrent_matrix() for cell in cells), 1e-4)


@pytest.mark.parametrize(("spelling", "kind"), list(zip(SPELLINGS, ["or", "pd", "or"], strict=True)))
def test_it_trains_drifts_and_reloads(spelling, kind, path, rng, tmp_path):
    x, layer = rng.normal(size=(320, 6, 2)).astype("float32"), make(spelling, 8, kind, update="coordinate")
    model = keras.Sequential([layer, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    losses = model.fit(x, x[:, 0, :1], epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3
    assert orthogonality_error(cell_of(layer)) > 0.01
    assert_close(layer(x), reference(cell_of(layer), x)[1])
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), model(x), 0)


@both_kinds
def test_it_starts_orthogonal_in_a_subclassed_model(kind):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.layer = make("layer", 9, kind, update="coordinate")

        def call(self, x):
            return self.layer(x)

    model = Subclassed()
    model.predict(np.ones((2, 3, 1)), verbose=0)
    assert orthogonality_error(model.layer.cell) < 1e-4


@pytest.mark.parametrize(("layer", "update"), [(ko.ScoRNN, "coordinate"), (ko.OrRNN, "newton")])
def test_other_rules_are_refused(layer, update):
    with pytest.raises(ValueError, match="`update` must be one of"):
        layer(4, update=update)
