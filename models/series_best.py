"""Real signals under our best recipe, with at most 12,000 parameters. Every contender gets the same one.

It is AdamW on a cosine schedule, label smoothing, and sequences that are distorted at random.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import series
from common import batches, cosine_adamw, trained_parameters

import keras_ocrnn as ko

BATCH = 32


def levelled(x):
    """HAR's windows, with the body's acceleration and rotation each brought close to one level.

    Sitting and standing differ in a sway that is some fifty times weaker than walking.
    """
    motion = x[..., :6].reshape(*x.shape[:2], 2, 3)
    motion = motion - motion.mean(1, keepdims=True)
    levels = np.sqrt(np.mean(motion**2, (1, 3), keepdims=True)) + 1e-4
    return np.concatenate([(motion / levels**0.85).reshape(*x.shape[:2], 6), x[..., 6:]], 2)


class Recipe(NamedTuple):
    epochs: int
    shift: int  # The most steps by which a sequence is moved.
    stretch: float  # The largest change in the logarithm of its speed.
    stack: dict  # The arguments of `RotationStack`.
    gain: float = 0.0  # The deviation of the logarithm of a random gain, which also has a random sign.
    prepare: Callable[[np.ndarray], np.ndarray] = np.asarray


RECIPES = {
    "HAR": Recipe(20, 12, 0.15, {"units": 70}, prepare=levelled),
    "keywords": Recipe(60, 5, 0.15, {"units": 70}),
    "FordA": Recipe(60, 100, 0.0, {"units": 70, "dropout": 0.03, "angle_initializer": ko.LogSpaced(0.04, 1)}, 0.1),
}
CONTENDERS = {
    "RotationStack": lambda recipe: [ko.RotationStack(**recipe.stack)],
    "CNN": lambda recipe: series.cnn(31),
    "GRU": lambda recipe: [keras.layers.GRU(56)],
}


def distorted(x, recipe, rng):
    """Each sequence moved and stretched about its middle, mirrored at its ends, and perhaps given a gain."""
    rows, last = np.arange(len(x))[:, None], x.shape[1] - 1
    speeds = np.exp(rng.uniform(-recipe.stretch, recipe.stretch, rows.shape))
    times = (
        (np.arange(last + 1) - last / 2) * speeds + last / 2 + rng.integers(-recipe.shift, recipe.shift + 1, rows.shape)
    )
    times = last - np.abs(last - times % (2 * last))
    before = np.minimum(times.astype(int), last - 1)
    share = (times - before).astype("float32")[..., None]
    x = x[rows, before] * (1 - share) + x[rows, before + 1] * share
    if recipe.gain:
        x *= (rng.choice([-1, 1], rows.shape) * rng.lognormal(0, recipe.gain, rows.shape))[..., None]
    return x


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
    examples = task.train._replace(x=recipe.prepare(task.train.x))
    model = train(CONTENDERS[contender](recipe), examples, recipe, seed, xla=contender != "RotationStack")
    score = series.score(model.predict(recipe.prepare(task.scored.x), 128, verbose=0), task.scored.y)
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
