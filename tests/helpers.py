"""NumPy and SciPy references, and the ways to spell a layer."""

import subprocess
import sys

import keras
import numpy as np
import scipy.linalg

import keras_ocrnn as ko

CELLS = {"or": ko.OrRNNCell, "pd": ko.PdRNNCell, "sco": ko.ScoRNNCell}
LAYERS = {"or": ko.OrRNN, "pd": ko.PdRNN, "sco": ko.ScoRNN}
KINDS = list(CELLS)
SPELLINGS = ["layer", "wrapped", "bare"]
MEMORIES = [None, "lossless"]
_LOOP = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "zero_output_for_mask")


def make(spelling, units, kind="or", **kwargs):
    layer, cell = (ko.RotationRNN, ko.RotationRNNCell) if kind == "rotation" else (LAYERS[kind], CELLS[kind])
    if spelling == "layer":
        return layer(units, **kwargs)
    if spelling == "bare":
        return cell(units, **kwargs)
    loop = {name: kwargs.pop(name) for name in (*_LOOP, "activity_regularizer", "name") if name in kwargs}
    return keras.layers.RNN(cell(units, **kwargs), dtype=kwargs.get("dtype"), **loop)


def lively(units):
    """Initializers that leave no weight at a special value."""
    return {
        "recurrent_initializer": keras.initializers.RandomNormal(0, 0.3 / units**0.5),
        "bias_initializer": keras.initializers.RandomUniform(-0.3, -0.01),
    }


def small_model(spelling, **compile_options):
    model = keras.Sequential([keras.Input((None, 3)), make(spelling, 6, **lively(6))])
    model.compile("sgd", "mse", **compile_options)
    return model


def on_both_paths(function):
    results = []
    for path in "auto", "portable":
        with ko.use_path(path):
            results.append(function())
    return results


def cell_of(layer):
    return getattr(layer, "cell", layer)


def base_of(cell):
    base = array(cell.base_point)
    return np.diag(base) if base.ndim == 1 else base


def array(tensor):
    return np.asarray(keras.ops.convert_to_numpy(tensor), "float64")


def assert_close(actual, expected, tolerance=2e-5):
    """Equal to within `tolerance` of the largest value."""
    for a, e in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        a, e = array(a), array(e)
        assert a.shape == e.shape
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * max(np.abs(e).max(initial=0), 0.1), equal_nan=False)


def rotation(kind, omega):
    """The three formulas of the thesis's section 2.2.1."""
    eye = np.eye(len(omega))
    if kind == "sco":
        return np.linalg.solve(eye + omega, eye - omega)
    if kind == "pd":
        return scipy.linalg.polar(eye + omega)[0]
    return omega + scipy.linalg.sqrtm(eye - omega.T @ omega).real


def orthogonality_error(cell):
    w = array(cell.recurrent_matrix())
    return np.linalg.norm(w.T @ w - np.eye(len(w)))


def modrelu(z, bias):
    return np.sign(z) * np.maximum(np.abs(z) + bias, 0)


def thesis_step(w, kernel, bias):
    return lambda x, h: modrelu(x @ kernel + h @ w, bias)


def by_role(n, keeper, resonator, rectifier, averager, smoother):
    """A number for each of n units, laid out as docs/maths.md gives it."""
    p = n // 2
    counts = [p // 4 * 2, (p + 1) // 4 * 2, 0, (p + 2) // 4 * 2 + (n % 2 if p else 0), p // 8 * 2]
    counts[2] = n - sum(counts)
    return np.repeat([keeper, resonator, rectifier, averager, smoother], counts)


def forgetting_step(w, kernel, bias, time_constants, gains):
    """The default step, as docs/maths.md gives it."""
    n, retention = len(w), np.exp(-1 / time_constants)
    role = by_role(n, "keeper", "resonator", "rectifier", "averager", "smoother")

    def step(x, h):
        u, s = x @ kernel + bias, (by_role(n, 1, 1, 1, 0, 0) * retention * h) @ w
        z = gains * u + s
        rules = {
            "rectifier": (3 * z + np.clip(z, 0, 6)) / 4,
            "averager": retention * h + (1 - retention) * gains * np.clip(u + 15 * s, 0, 6),
            "smoother": retention * h + (1 - retention) * gains * (u + s),
        }
        return np.select([role == name for name in rules], list(rules.values()), z)

    return step


def rotation_step(kernel, bias, time_constants, angles):
    """The step of damped rotations in complex numbers, as docs/maths.md gives it."""
    retention = np.exp(-1 / time_constants[::2])

    def step(x, h):
        h, u = (np.ascontiguousarray(part, "float64").view(complex) for part in (h, x @ kernel + bias))
        return (retention * np.exp(1j * angles) * h + np.sqrt(1 - retention**2) * u).view(float)

    return step


def stirred(layer, size=0.1):
    """The layer, with every trained weight moved off its first value."""
    rng = np.random.default_rng(0)
    for weight in layer.trainable_weights:
        weight.assign(array(weight) + rng.normal(0, size, weight.shape))
    return layer


def step_of(cell):
    if isinstance(cell, ko.RotationRNNCell):
        bias = array(cell.bias) if cell.use_bias else 0
        return rotation_step(array(cell.kernel), bias, array(cell.time_constants()), array(cell.angles()))
    weights = array(cell.recurrent_matrix()), array(cell.kernel), array(cell.bias)
    if cell.memory == "lossless":
        return thesis_step(*weights)
    return forgetting_step(*weights, array(cell.time_constants()), array(cell.forgetting.gains()))


def reference(cell, x, initial=None, mask=None, go_backwards=False, zero_output_for_mask=False, step=None):
    """Every output and the final state, one step at a time."""
    step = step or step_of(cell)
    h = np.zeros((len(x), cell.units)) if initial is None else array(initial)
    # At a masked first step Keras outputs zero on TensorFlow and the initial state on JAX.
    output, outputs = h * (keras.config.backend() == "jax"), []
    for t in range(x.shape[1])[:: -1 if go_backwards else 1]:
        live = True if mask is None else mask[:, t, None]
        h = np.where(live, step(x[:, t], h), h)
        output = np.where(live, h, 0 if zero_output_for_mask else output)
        outputs.append(output)
    return np.stack(outputs, 1), h


def gradients(layer, loss, *inputs):
    """The gradient of `loss(layer's call, *inputs)` for each input and each trainable weight."""
    inputs = [keras.ops.convert_to_tensor(x) for x in inputs]
    if keras.config.backend() == "jax":
        import jax

        def pure(inputs, weights):
            fixed = [v.value for v in layer.non_trainable_variables]
            return loss(lambda *args, **kwargs: layer.stateless_call(weights, fixed, *args, **kwargs)[0], *inputs)

        return keras.tree.flatten(jax.grad(pure, (0, 1))(inputs, [v.value for v in layer.trainable_variables]))
    if keras.config.backend() == "torch":
        import torch

        inputs = [x if x.requires_grad else x.clone().requires_grad_() for x in inputs]
        sources = [*inputs, *(v.value for v in layer.trainable_variables)]
        return list(torch.autograd.grad(loss(layer, *inputs), sources, materialize_grads=True))
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(inputs)
        value = loss(layer, *inputs)
    return [tf.convert_to_tensor(g) for g in tape.gradient(value, [*inputs, *layer.trainable_variables])]


def finite_differences(function, point, step=1e-6):
    gradient = np.zeros(point.shape)
    for index in np.ndindex(point.shape):
        delta = np.zeros(point.shape)
        delta[index] = step
        gradient[index] = (function(point + delta) - function(point - delta)) / (2 * step)
    return gradient


def run_python(code, *arguments, **options):
    """Runs `code` in a new process and returns what it prints."""
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
