"""Real signals under our best recipe, with at most 12,000 parameters. Every contender gets the same one.

It is AdamW on a cosine schedule, label smoothing, and sequences that are moved and stretched at random.
"""

import functools
import math
from typing import NamedTuple

import keras
import numpy as np
import series
from common import batches, cosine_adamw, trained_parameters

import keras_ocrnn as ko

BATCH = 32


class Recipe(NamedTuple):
    epochs: int
    shift: int  # The most steps by which a sequence is moved.
    stretch: float  # The largest change in the logarithm of its speed.
    stack: dict  # The arguments of `RotationStack`.


RECIPES = {
    "HAR": Recipe(20, 12, 0.15, {"units": 64}),
    "keywords": Recipe(60, 5, 0.15, {"units": 64}),
    "FordA": Recipe(60, 100, 0.0, {"units": 64, "dropout": 0.03, "angle_initializer": ko.LogSpaced(0.04, 1)}),
}
CONTENDERS = {
    "RotationStack": lambda recipe: [ko.RotationStack(**recipe.stack)],
    "CNN": lambda recipe: series.cnn(31),
    "GRU": lambda recipe: [keras.layers.GRU(56)],
}


def distorted(x, recipe, rng):
    """Each sequence moved and stretched about its middle, and mirrored at its ends."""
    rows, last = np.arange(len(x))[:, None], x.shape[1] - 1
    speeds = np.exp(rng.uniform(-recipe.stretch, recipe.stretch, rows.shape))
    times = (
        (np.arange(last + 1) - last / 2) * speeds + last / 2 + rng.integers(-recipe.shift, recipe.shift + 1, rows.shape)
    )
    times = last - np.abs(last - times % (2 * last))
    before = np.minimum(times.astype(int), last - 1)
    share = (times - before).astype("float32")[..., None]
    return x[rows, before] * (1 - share) + x[rows, before + 1] * share


def train(body, examples, recipe, seed, xla=False):
    rng, model = np.random.default_rng(seed), series.with_head(body, examples)
    steps = recipe.epochs * math.ceil(len(examples.y) / BATCH)
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    model.compile(cosine_adamw(3e-3, steps), loss, jit_compile=xla)
    targets = keras.utils.to_categorical(examples.y).astype("float32")
    for _ in range(recipe.epochs):
        order = rng.permutation(len(targets))
        model.fit(batches((distorted(examples.x[order], recipe, rng), targets[order]), BATCH), shuffle=False, verbose=0)
    return model


def measure(contender, task, recipe, seed):
    keras.utils.set_random_seed(seed)
    model = train(CONTENDERS[contender](recipe), task.train, recipe, seed, xla=contender != "RotationStack")
    score = series.score(model.predict(task.scored.x, 128, verbose=0), task.scored.y)
    return {"score": score, "parameters": trained_parameters(model)}


def main():
    options = series.parse_options(__doc__, CONTENDERS, RECIPES)
    tasks = {name: series.SETS[name].load(options.data, options.validate) for name in options.sets}
    results = {}
    for name, task in tasks.items():
        recipe = RECIPES[name]._replace(epochs=1) if options.quick else RECIPES[name]
        for contender in options.cells:
            run = functools.partial(measure, contender, task, recipe)
            results[name, contender] = series.over_seeds(options, "best", f"{name}-{contender}", run)
    series.print_accuracies(tasks, results, options.cells)


if __name__ == "__main__":
    main()
