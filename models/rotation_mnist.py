"""Permuted MNIST with a `RotationStack` of under 40,000 parameters. No image is shifted or distorted."""

import functools
import math
from pathlib import Path

import keras
import numpy as np
from common import WEIGHT_DECAY, Run, cosine, parser, print_header, print_row, trained_parameters
from mnist import evaluate, load, shuffled

import keras_ocrnn as ko

BATCH = 32
UNITS = 136
ERASED_PIXELS = 0.15


def build(units, steps):
    # Permuted pixels have a flat spectrum, and what the first block makes of them changes slowly.
    angles = np.outer([np.pi, 0.4, 0.1], (np.arange(units // 2) + 0.5) / (units // 2))
    stack = ko.RotationStack(
        units,
        dropout=0,
        time_constant_initializer=ko.LogSpaced([50, 100, 400], [400, 1000, 4000], scattered=True),
        angle_initializer=keras.initializers.Constant(angles.tolist()),
        memory=5000,
    )
    model = keras.Sequential([keras.Input((None, 1)), stack, keras.layers.Dense(10, name="head")])
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    decay = {"weight_decay": WEIGHT_DECAY, "adam_weight_decay": WEIGHT_DECAY}
    model.compile(
        keras.optimizers.Muon(cosine(3e-3, steps), exclude_layers=["head"], rms_rate=0.3, **decay),
        loss,
        metrics=["accuracy"],
    )
    return model


def with_noise(data, epochs, epoch):
    """An epoch's images with pixels erased at random: fewer through the last third, and none at the end."""
    x, y = shuffled(data, epoch)
    rate = ERASED_PIXELS * np.clip(3 * (1 - (epoch + 2) / epochs), 0, 1)
    return x * (np.random.default_rng(epoch).random(x.shape, np.float32) >= rate), y


def main():
    options = parser(__doc__, cells=())
    options.add_argument("data", type=Path, help="mnist.npz, as Keras publishes it")
    options.add_argument("--epochs", type=int, default=60)
    options = options.parse_args()
    units, epochs = (8, 1) if options.quick else (UNITS, options.epochs)
    parts = load(options.data, "permuted", options.quick)
    train, validation, test = ((x, np.eye(10, dtype="float32")[y]) for x, y in parts)

    steps = epochs * math.ceil(len(train[0]) / BATCH)
    run = Run(options.runs / f"permuted-RotationStack-{units}-{epochs}", functools.partial(build, units, steps))
    run.train(epochs, BATCH, functools.partial(with_noise, train, epochs), functools.partial(evaluate, validation))
    scores = run.history[-1], run.test(functools.partial(evaluate, test))
    print_header("permuted MNIST", "trained parameters", "epochs", "validation accuracy", "test accuracy")
    print_row("most frequent digit", 0, "", "", f"{test[1][:, train[1].sum(0).argmax()].mean():.2%}")
    print_row("RotationStack", trained_parameters(run.model), epochs, *(f"{score['accuracy']:.2%}" for score in scores))


if __name__ == "__main__":
    main()
