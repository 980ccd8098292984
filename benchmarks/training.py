"""Times `fit` and `predict` beside every peer, on the backend that `KERAS_BACKEND` names.

Needs the `peers` extra, and takes about ten minutes.
"""

import argparse
import functools
import warnings
from typing import NamedTuple

import keras
import numpy as np
from common import BACKEND, JIT_SETTINGS, batch_of, fit, predict, print_header, print_machine, print_row, race, spread

import keras_ocrnn as ko


class Shape(NamedTuple):
    batch: int
    length: int
    features: int
    units: int
    sequences: bool = False
    masked: bool = False

    def __str__(self):
        return ", ".join(map(str, self[:4])) + ", sequences" * self.sequences + ", masked" * self.masked


SHAPES = [
    Shape(50, 200, 2, 50),
    Shape(50, 400, 2, 170),
    Shape(128, 784, 1, 128),
    Shape(1, 2000, 4, 64),
    Shape(256, 20, 8, 16),
    Shape(32, 100, 16, 512),
    Shape(32, 300, 13, 32, masked=True),
    Shape(16, 1000, 10, 100, sequences=True),
    Shape(256, 60, 6, 64, sequences=True),
    Shape(64, 50, 32, 256, sequences=True, masked=True),
    Shape(8, 500, 3, 96, sequences=True, masked=True),
    Shape(1, 20, 2, 16),  # Keras's own work per step outweighs the layer's.
    Shape(1, 20, 2, 512),  # Building W outweighs the recurrence.
]
IN_THEIR_LOOP = "ours in their loop"
PEERS = {"SimpleRNN": keras.layers.SimpleRNN, "LSTM": keras.layers.LSTM}


def drawn_shapes(count, seed):
    """Shapes that nothing was tuned to, with sizes spread evenly in their logarithm."""
    rng = np.random.default_rng(seed)
    sizes = np.exp(rng.uniform(np.log([4, 30, 1, 16]), np.log([128, 800, 40, 300]), (count, 4))).astype(int)
    return [Shape(*row, *(rng.random(2) < 0.4).tolist()) for row in sizes.tolist()]


def compiled(layer, shape, jit_compile):
    front = [keras.Input((shape.length, shape.features)), *[keras.layers.Masking()] * shape.masked]
    model = keras.Sequential([*front, layer(shape.units, return_sequences=shape.sequences), keras.layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=jit_compile)
    return model


def measure(shape, ours, peers):
    """Milliseconds by task and contender. Ours have their defaults, and each peer its best setting."""
    x, y = batch_of(shape)
    contenders = [(name, getattr(ko, name), "auto") for name in ours]
    contenders += [(name, PEERS[name], jit) for name in peers if name in PEERS for jit in JIT_SETTINGS]
    if BACKEND == "tensorflow":
        contenders.append(("with XLA", getattr(ko, ours[0]), True))
    runners = {}
    for name, layer, jit in contenders:
        model = compiled(layer, shape, jit)
        runners["fit", name, jit] = functools.partial(fit, model, x, y)
        if name in (ours[0], "SimpleRNN"):
            runners["predict", name, jit] = functools.partial(predict, model, x)
    if "geotorch" in peers:
        import torch_peers

        runners |= {("fit", *key): run for key, run in torch_peers.trainers(x, y, shape.units, shape.sequences).items()}
        if BACKEND == "torch":
            layer = compiled(getattr(ko, ours[0]), shape._replace(masked=False), False).layers[0]
            bare = torch_peers.trainer(torch_peers.InTheirLoop(layer), shape.units, x, y, shape.sequences)
            runners["fit", IN_THEIR_LOOP, False] = bare
    times = race(runners)
    return {key[:2]: min(ms for other, ms in times.items() if other[:2] == key[:2]) for key in times}


def report(shapes, ours, peers):
    rows = []
    for shape in shapes:
        rows.append(measure(shape, ours, peers))
        columns = sorted(rows[0], key=lambda key: key[0])
        if len(rows) == 1:
            print_header("batch, length, features, units", *map(" ".join, columns))
        print_row(shape, *(rows[-1][key] for key in columns))
        keras.utils.clear_session()
    print_header("times as fast as", ours[0])
    for task, name in columns:
        if name != ours[0]:
            print_row(f"{task} {name}", spread([row[task, name] / row[task, ours[0]] for row in rows]))
    if ("fit", IN_THEIR_LOOP) in columns:
        print_row("geotorch, in its loop", spread([row["fit", "geotorch"] / row["fit", IN_THEIR_LOOP] for row in rows]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=range(len(SHAPES)), help="which shapes to time")
    parser.add_argument("--drawn", type=int, default=0, help="how many random shapes to time after those")
    parser.add_argument("--seed", type=int, default=0, help="for those shapes")
    parser.add_argument("--ours", nargs="+", default=["OrRNN"], help="layers or cells; the first is compared")
    usual_peers = ["SimpleRNN", "geotorch" if BACKEND == "torch" else "LSTM"]
    parser.add_argument("--peers", nargs="*", default=usual_peers, choices=[*PEERS, "geotorch"])
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*does not support masking")
    print_machine(BACKEND, "keras", "numba")
    for shapes in [SHAPES[i] for i in arguments.rows], drawn_shapes(arguments.drawn, arguments.seed):
        if shapes:
            report(shapes, arguments.ours, arguments.peers)


if __name__ == "__main__":
    main()
