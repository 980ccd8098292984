"""What the Schur kernels gain over SciPy, and the matrix kernel over BLAS. Needs the TensorFlow backend.

The contenders do not take turns here, because BLAS leaves its threads spinning on the others' cores.
"""

import functools
import time

import numpy as np
import scipy.linalg
import tensorflow as tf
from common import print_header, print_machine, print_row, race, repeat
from threadpoolctl import threadpool_limits

import keras_ocrnn as ko

RNG = np.random.default_rng(0)


def milliseconds(function, *arguments):
    time.sleep(0.3)
    return race({"one": functools.partial(repeat, functools.partial(function, *arguments))}, rounds=7)["one"]


def with_blas(function, *arguments):
    """At the better of one thread and all."""
    with threadpool_limits(1):
        alone = milliseconds(function, *arguments)
    return min(alone, milliseconds(function, *arguments))


def by_inverse(omega, upstream):
    """The Cayley map and its gradient."""
    identity = np.eye(len(omega), dtype="float32")
    inverse = scipy.linalg.inv(identity + omega, check_finite=False)
    gradient = -2 * inverse.T @ upstream @ inverse.T
    return 2 * inverse - identity, gradient - gradient.T


def by_eigenvectors(omega, upstream):
    """The polar map and its gradient, from the eigenvectors of ΩᵀΩ. The orthographic one costs the same."""
    squares, q = scipy.linalg.eigh(omega.T @ omega, driver="evd", check_finite=False)
    roots = np.sqrt(1 + squares)
    left = q + omega @ q
    upstream_q = upstream @ q
    inner = -(left.T @ upstream_q) / (roots[:, None] * roots * (roots[:, None] + roots))
    gradient = ((left - q) @ (inner + inner.T) + upstream_q / roots) @ q.T
    return (left / roots) @ q.T, gradient - gradient.T


def by_products(omega):
    """The polar map alone, by Newton-Schulz steps from the best scale."""
    x = (np.eye(len(omega)) + omega) / np.sqrt(1 + np.linalg.norm(omega, 2) ** 2) * 1.6
    x = x.astype("float32")

    def iterate(x=x):
        while np.abs((gram := x.T @ x).diagonal() - 1).max() > 1e-6:
            x = 1.5 * x - 0.5 * x @ gram
        return x

    return iterate


def by_the_cell(cell, upstream):
    """A function that builds W from new weights, and takes the gradient. The cell would keep the W of old ones."""

    def step():
        cell.recurrent_kernel.assign(cell.recurrent_kernel * 0.999999)
        with tf.GradientTape() as tape:
            matrix = cell.recurrent_matrix()
        return tape.gradient(matrix, cell.recurrent_kernel, upstream)

    with ko.use_path("tuned"):
        return tf.function(step, autograph=False).get_concrete_function()


def retractions():
    print_header("units", "ours", "SciPy's `eigh`", "SciPy's `inv`, Cayley only", "products, polar only, no gradient")
    for units in 64, 128, 256, 512, 1024:
        cell = ko.PdRNNCell(units)
        cell.build((None, 1))
        cell.recurrent_kernel.assign_add(RNG.normal(0, 0.01, cell.recurrent_kernel.shape))
        omega, upstream = np.array(cell.skew_matrix()), RNG.standard_normal((units, units), "float32")
        ours = milliseconds(by_the_cell(cell, tf.constant(upstream)))
        peers = [with_blas(peer, omega, upstream) for peer in (by_eigenvectors, by_inverse)]
        print_row(units, ours, *peers, with_blas(by_products(omega)))


def products_alone(state, matrix, length):
    result = np.empty_like(state)
    for _ in range(length):
        np.dot(state, matrix, result)


def recurrences(length=1000):
    print_header(f"batch, units; {length:,} steps", "our whole forward pass", "BLAS, the products alone")
    for batch, units in (1, 64), (32, 32), (32, 128), (128, 128), (8, 512):
        layer, x = ko.OrRNN(units, memory="lossless"), tf.constant(RNG.standard_normal((batch, length, 1), "float32"))
        with ko.use_path("tuned"):
            ours = milliseconds(tf.function(layer).get_concrete_function(x), x)
        state, matrix = np.array(layer(x)), np.array(layer.cell.recurrent_matrix())
        print_row(f"{batch}, {units}", ours, with_blas(products_alone, state, matrix, length))


if __name__ == "__main__":
    print_machine("tensorflow", "numba", "numpy", "scipy")
    retractions()
    recurrences()
