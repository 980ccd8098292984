"""What `OCRNNModel` and the diagnostics cost."""

import functools
import time

import keras
import numpy as np
from common import fit, print_header, print_row, race

import keras_ocrnn as ko


def training_step():
    print_header("batch, length, units", "stock `fit`, ms", "`OCRNNModel`", "with two optimisers")
    for batch, length, units in (32, 50, 32), (50, 200, 50), (50, 400, 170):
        x, y = (
            np.random.default_rng(0).normal(size=(batch, length, 2)).astype("float32"),
            np.zeros((batch, 1), "float32"),
        )
        settings = {
            "stock": (keras.Sequential, {}),
            "ours": (ko.OCRNNModel, {}),
            "two": (ko.OCRNNModel, {"recurrent_optimizer": "adam"}),
        }
        runners = {}
        for name, (kind, options) in settings.items():
            model = kind([keras.Input((length, 2)), ko.OrRNN(units), keras.layers.Dense(1)])
            model.compile("adam", "mse", **options)
            runners[name] = functools.partial(fit, model, x, y)
            runners[name](200, lambda: None)  # Past the first moves of the base point.
        times = race(runners, rounds=16, budget=0.4 if units < 100 else 1.2)  # Long enough to take in moves.
        print_row(
            f"{batch}, {length}, {units}",
            times["stock"],
            *(f"{times[name] / times['stock'] - 1:+.1%}" for name in ("ours", "two")),
        )


def pseudospectra(n=190):
    print_header(
        f"n = {n}, 200 x 200 points", "seconds", "one SVD per point, from 200 of them", "largest relative error"
    )
    rng = np.random.default_rng(0)
    dense = keras.initializers.RandomNormal(0, n**-0.5, seed=0)
    cell = ko.OrRNNCell(n, recurrent_initializer=dense, memory="lossless")
    cell.build((None, 1))
    orthogonal = np.array(cell.recurrent_matrix(), float)
    for name, matrix in (
        ("orthogonal", orthogonal),
        ("drifted", orthogonal + rng.normal(size=(n, n)) * 0.6 / n / 2**0.5),
    ):
        start = time.perf_counter()
        found = ko.diagnostics.pseudospectrum(matrix)
        middle = time.perf_counter()
        i, j = rng.integers(200, size=(2, 200))
        direct = [
            np.linalg.svd(z * np.eye(n) - matrix, compute_uv=False)[-1] for z in found.real[j] + 1j * found.imaginary[i]
        ]
        label = f"{name}, ‖WᵀW − I‖ = {ko.diagnostics.orthogonality_error(matrix):.1g}"
        print_row(
            label, middle - start, (time.perf_counter() - middle) * 200, np.abs(found.sigma[i, j] / direct - 1).max()
        )


if __name__ == "__main__":
    training_step()
    pseudospectra()
