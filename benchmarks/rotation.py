"""Times `RotationStack(44)` through `fit` and `predict`, beside a small CNN and three stacked LSTMs.

`--race layer` times one `RotationRNN` beside `SimpleRNN`.
"""

import argparse
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import keras
from common import BACKEND, JIT_SETTINGS, batch_of, fit, predict, print_header, print_machine, print_row, race, spread
from keras import layers

import keras_ocrnn as ko


class Shape(NamedTuple):
    batch: int
    length: int
    features: int
    sequences: bool = False
    masked: bool = False

    def __str__(self):
        return ", ".join([*map(str, self[:3]), *["sequences"] * self.sequences, *["masked"] * self.masked])


SHAPES = [
    Shape(48, 1500, 3),
    Shape(32, 49, 10),
    Shape(32, 128, 9),
    Shape(32, 500, 1),
    Shape(24, 2500, 2),
    Shape(128, 200, 6),
    Shape(256, 20, 8),
    Shape(64, 100, 40),
    Shape(1, 2000, 4),
    Shape(2, 3000, 1),
    Shape(32, 300, 13, masked=True),
    Shape(16, 1000, 6, sequences=True),
]
TASKS = "fit", "predict"


def cnn(sequences):
    """That of `models/series.py`."""
    stack = []
    for dilation in 1, 2, 4:
        convolution = layers.Conv1D(20, 5, padding="causal", dilation_rate=dilation)
        stack += [convolution, layers.BatchNormalization(), layers.ReLU()]
    return stack if sequences else [*stack, layers.GlobalAveragePooling1D()]


def lstms(sequences):
    return [layers.LSTM(44, return_sequences=flag) for flag in (True, True, sequences)]


class Contender(NamedTuple):
    body: Callable[[bool], list[keras.Layer]]  # Given `return_sequences`.
    xla_settings: tuple = JIT_SETTINGS  # The faster one counts.


def stack(sequences):
    return [ko.RotationStack(44, return_sequences=sequences)]


# Ours comes first.
RACES = {
    "stack": {"ours": Contender(stack, ("auto",)), "CNN": Contender(cnn), "LSTMs": Contender(lstms)},
    "layer": {
        "RotationRNN": Contender(lambda sequences: [ko.RotationRNN(64, return_sequences=sequences)], ("auto",)),
        "SimpleRNN": Contender(lambda sequences: [layers.SimpleRNN(64, return_sequences=sequences)]),
    },
}


def measure(shape, contenders):
    """Milliseconds per batch, by task and contender."""
    x, y = batch_of(shape)
    runners = {}
    for name, contender in contenders.items():
        for xla in contender.xla_settings:
            front = [keras.Input(shape[1:3]), *[layers.Masking()] * shape.masked]
            model = keras.Sequential([*front, *contender.body(shape.sequences), layers.Dense(1)])
            model.compile("adam", "mse", jit_compile=xla)
            runners["fit", name, xla] = functools.partial(fit, model, x, y)
            runners["predict", name, xla] = functools.partial(predict, model, x)
    times = race(runners)
    return {key[:2]: min(ms for other, ms in times.items() if other[:2] == key[:2]) for key in times}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(SHAPES)), help="which shapes to time")
    parser.add_argument("--race", choices=RACES, default="stack")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*does not support masking")
    print_machine(BACKEND, "keras", "numba")
    ours, *peers = contenders = RACES[options.race]
    columns = [(task, name) for task in TASKS for name in contenders]
    print_header("batch, length, features", *(f"`{task}`, {name}" for task, name in columns))
    rows = []
    for shape in (SHAPES[i] for i in options.rows):
        rows.append(measure(shape, contenders))
        print_row(shape, *(rows[-1][column] for column in columns))
        keras.utils.clear_session()
    print_header("times as fast as", *(f"`{task}`" for task in TASKS))
    for peer in peers:
        print_row(peer, *(spread([row[task, peer] / row[task, ours] for row in rows]) for task in TASKS))


if __name__ == "__main__":
    main()
