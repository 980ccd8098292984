"""What the HOPE recipes share: the networks of the slides, by their names there, and one way to train them."""

import math
import re

import keras
import numpy as np

import keras_ocrnn as ko


def network(name, dropout=(0, 0)):
    """784-[200-1000]-(50-100)-100-10 has a HOPE layer, a linear bottleneck, a plain layer and the head."""
    size, *hidden, classes = re.findall(r"[\[(]\d+-\d+|\d+", name)
    model = keras.Sequential([keras.Input((int(size),))])
    for number, part in enumerate([*hidden, None]):
        if rate := dropout[min(number, 1)]:
            model.add(keras.layers.Dropout(rate))
        if part is None:
            model.add(keras.layers.Dense(int(classes)))
            return model
        *rank, units = map(int, re.findall(r"\d+", part))
        if part[0] == "(":
            model.add(keras.layers.Dense(rank[0], use_bias=False))
        model.add(ko.HOPEDense(units, rank[0]) if part[0] == "[" else keras.layers.Dense(units, "relu"))


def train(model, x, y, epochs, batch, rate, smoothing):
    """SGD with momentum, one epoch of warming up, cosine decay and label smoothing."""
    steps = math.ceil(len(x) / batch)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, max(epochs - 1, 1) * steps, warmup_target=rate, warmup_steps=steps
    )
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=smoothing)
    model.compile(keras.optimizers.SGD(schedule, 0.9), loss, steps_per_execution=32)
    model.fit(x, keras.utils.to_categorical(y, model.output_shape[-1]), batch, epochs, verbose=0)
    return model


def error(model, x, y):
    """In percent."""
    labels = [np.argmax(model(x[i : i + 1000]), 1) for i in range(0, len(x), 1000)]
    return 100 * float(np.mean(np.concatenate(labels) != y))


def mnist(options):
    """Training and test images. With --validate, the last sixth of the training set stands in for the test set."""
    with np.load(options.data) as data:
        (x, y), test = [(data[f"x_{part}"] / np.float32(255), data[f"y_{part}"]) for part in ("train", "test")]
    cut = len(x) * 5 // 6
    parts = [(x[:cut], y[:cut]), (x[cut:], y[cut:])] if options.validate else [(x, y), test]
    return [tuple(array[: 100 if options.quick else None] for array in part) for part in parts]
