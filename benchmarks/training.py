"""Times `fit` and `predict` beside every peer. Needs the `peers` extra; takes about 7 minutes."""

import argparse
import functools
import warnings

import keras
import numpy as np
import torch_peers
from common import fit, predict, print_header, print_machine, print_row, race, spread

import keras_ocrnn as ko

SHAPES = [  # batch, length, features, units, return_sequences, masked
    (50, 200, 2, 50, False, False),
    (50, 400, 2, 170, False, False),
    (128, 784, 1, 128, False, False),
    (1, 2000, 4, 64, False, False),
    (256, 20, 8, 16, False, False),
    (32, 100, 16, 512, False, False),
    (32, 300, 13, 32, False, True),
    (16, 1000, 10, 100, True, False),
    (256, 60, 6, 64, True, False),
    (64, 50, 32, 256, True, True),
    (8, 500, 3, 96, True, True),
]
EXTREMES = [
    (1, 20, 2, 16, False, False),  # Keras's own work per step outweighs the layer's.
    (1, 20, 2, 512, False, False),  # Building W outweighs the recurrence.
]
SHAPES += EXTREMES
OURS = ["OrRNN", "PdRNN", "ScoRNN", "OrRNNCell", "PdRNNCell", "ScoRNNCell"]
STOCK = {
    "SimpleRNN": keras.layers.SimpleRNN,
    "LSTM": keras.layers.LSTM,
    "RNN(cell)": lambda units, **options: keras.layers.RNN(ko.OrRNNCell(units), **options),
}


def measure(batch, length, features, units, sequences, masked):
    """Milliseconds per training step and per predicted batch, each contender at its best setting."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(batch, length, features)).astype("float32")
    y = rng.normal(size=(batch, length, 1) if sequences else (batch, 1)).astype("float32")
    if masked:
        x[np.arange(length) >= rng.integers(length // 2, length + 1, (batch, 1))] = 0

    runners = {("fit", *key): run for key, run in torch_peers.trainers(x, y, units, sequences).items()}
    contenders = [(name, getattr(ko, name), "auto") for name in OURS]
    contenders += [(name, layer, jit) for name, layer in STOCK.items() for jit in (False, True)]
    for name, layer, jit in contenders:
        front = [keras.Input((length, features)), *[keras.layers.Masking()] * masked]
        model = keras.Sequential([*front, layer(units, return_sequences=sequences), keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=jit)
        runners["fit", name, jit] = functools.partial(fit, model, x, y)
        if name in ("OrRNN", "OrRNNCell", "SimpleRNN"):
            runners["predict", name, jit] = functools.partial(predict, model, x)
    times = race(runners)
    return {key[:2]: min(ms for other, ms in times.items() if other[:2] == key[:2]) for key in times}


def summarize(title, rows):
    def speedup(task, name, *peers):
        return spread([min(row[task, peer] for peer in peers) / row[task, name] for row in rows])

    print_header(
        f"{title}: times as fast as", "geotorch", "LSTM", "the faster of SimpleRNN and nn.RNN", "SimpleRNN, `predict`"
    )
    for name in OURS:
        prediction = speedup("predict", name, "SimpleRNN") if ("predict", name) in rows[0] else ""
        print_row(
            name,
            speedup("fit", name, "geotorch"),
            speedup("fit", name, "LSTM"),
            speedup("fit", name, "SimpleRNN", "nn.RNN"),
            prediction,
        )
    print(
        "\nRNN(cell)'s time over SimpleRNN's:",
        spread([row["fit", "RNN(cell)"] / row["fit", "SimpleRNN"] for row in rows]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(SHAPES)), help="which shapes to time")
    warnings.filterwarnings("ignore", message=".*does not support masking")
    print_machine("tensorflow", "keras", "numba", "torch", "geotorch")
    fits = [("fit", name) for name in (*OURS, "SimpleRNN", "nn.RNN", "geotorch", "LSTM", "RNN(cell)")]
    predictions = [("predict", name) for name in ("OrRNN", "OrRNNCell", "SimpleRNN")]
    print_header("batch, length, features, units", *(name for _, name in fits), *map(" ".join, predictions))
    rows = {}
    for shape in (SHAPES[i] for i in parser.parse_args().rows):
        rows[shape] = measure(*shape)
        label = ", ".join(map(str, shape[:4])) + ", sequences" * shape[4] + ", masked" * shape[5]
        print_row(label, *(rows[shape][key] for key in fits + predictions))
        keras.utils.clear_session()
    summarize("all shapes", list(rows.values()))
    if usual := [row for shape, row in rows.items() if shape not in EXTREMES]:
        summarize("without the extremes", usual)


if __name__ == "__main__":
    main()
