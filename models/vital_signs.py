"""Heart and breathing rate from 32 s of BIDMC's pulse and ECG, 4,000 steps, for patients that training has not seen.

Every contender gets the same recipe. Training windows are played faster or slower, and their rates with them.
"""

import functools
from typing import NamedTuple

import keras
import numpy as np
import series
from common import batches, cosine_adamw, print_header, print_row, trained_parameters
from series_data import Examples

import keras_ocrnn as ko

RATE, SECONDS = 125, 32
LENGTH = RATE * SECONDS
TARGETS = "heart rate", "breathing rate"
BATCH, WINDOWS_PER_EPOCH, EPOCHS = 16, 1600, 24
STRETCH = 0.35  # The largest change in the logarithm of a window's speed.


def _stack():
    # Beats are 40 to 150 steps apart, and breaths 250 to 1,000.
    return ko.RotationStack(
        32,
        depth=4,
        dropout=0.03,
        time_constant_initializer=ko.LogSpaced([8, 50, 50, 50], [300, 800, 800, 800], scattered=True),
        angle_initializer=ko.LogSpaced(0.004, [0.6, 0.2, 0.2, 0.2]),
    )


CONTENDERS = {"RotationStack": lambda: [_stack()], "CNN": series.cnn, "GRU": series.CONTENDERS["GRU"]}


class Recordings(NamedTuple):
    signals: np.ndarray  # (recordings, steps, 2)
    rates: np.ndarray  # (recordings, seconds, 2), per minute; NaN where the monitor gave none


def load(folder, validate):
    """The recordings to train on and those to score. No patient is in both."""
    with np.load(folder / "bidmc.npz") as data:

        def part(name, rows=slice(None)):
            return Recordings(
                data[f"x_{name}"][rows].astype("float32"), data[f"y_{name}"][rows, :, :2].astype("float32")
            )

        patients = data["subject_train"]
        held_out = np.isin(patients, np.unique(patients)[::4])
        return (part("train", ~held_out), part("train", held_out)) if validate else (part("train"), part("test"))


def windows(recordings, rows, starts, speeds):
    """Each standardised by itself, with its mean rates. Those that lack a rate are left out."""
    x, y = [], []
    for row, start, speed in zip(rows, starts, speeds, strict=True):
        steps = start + np.round(np.arange(LENGTH) * speed).astype(int)
        rates = recordings.rates[row, steps[0] // RATE : steps[-1] // RATE + 1].mean(0)
        if np.isfinite(rates).all():
            channels = recordings.signals[row].take(steps, 0).T.copy()
            x.append(((channels - channels.mean(1, keepdims=True)) / (channels.std(1, keepdims=True) + 1e-6)).T)
            y.append(rates * speed)
    return Examples(np.array(x), np.array(y, "float32"))


def plain_windows(recordings):
    """Side by side, at their own speed."""
    count, steps, _ = recordings.signals.shape
    rows, starts = np.meshgrid(range(count), range(0, steps - LENGTH + 1, LENGTH), indexing="ij")
    return windows(recordings, rows.ravel(), starts.ravel(), np.ones(rows.size))


def random_windows(recordings, count, rng):
    """Half have their ECG upside down, as another lead would. A fifth lose one of the two signals."""
    speeds = np.exp(rng.uniform(-STRETCH, STRETCH, count))
    starts = rng.integers(recordings.signals.shape[1] - np.ceil(LENGTH * speeds))
    x, y = windows(recordings, rng.integers(len(recordings.signals), size=count), starts, speeds)
    x[..., 1] *= rng.choice(np.float32([-1, 1]), (len(x), 1))
    x *= rng.integers(10, size=(len(x), 1, 1)) != np.arange(2)
    return Examples(x, y)


def errors(predicted, y):
    """The mean absolute error and the root mean square one, for each target."""
    found = {"MAE": np.abs(predicted - y).mean(0), "RMSE": np.sqrt(np.mean((predicted - y) ** 2, 0))}
    return {f"{target}, {kind}": float(found[kind][i]) for i, target in enumerate(TARGETS) for kind in found}


def measure(contender, train, scored, quick, seed):
    keras.utils.set_random_seed(seed)
    rng, usual = np.random.default_rng(seed), plain_windows(train).y
    epochs, count = (1, BATCH) if quick else (EPOCHS, WINDOWS_PER_EPOCH)
    model = series.with_head(CONTENDERS[contender](), scored)
    optimizer = cosine_adamw(3e-3, epochs * count // BATCH)
    model.compile(optimizer, keras.losses.Huber(0.1), jit_compile=contender != "RotationStack")
    for _ in range(epochs):
        x, y = random_windows(train, count, rng)
        whole = slice(max(len(x) // BATCH, 1) * BATCH)
        model.fit(batches((x[whole], ((y - usual.mean(0)) / usual.std(0))[whole]), BATCH), shuffle=False, verbose=0)
    predicted = model.predict(scored.x, BATCH, verbose=0) * usual.std(0) + usual.mean(0)
    return errors(predicted, scored.y) | {"parameters": trained_parameters(model)}


def main():
    options = series.parse_options(__doc__, CONTENDERS)
    train, held_out = load(options.data, options.validate)
    scored = plain_windows(held_out)
    trivial = errors(plain_windows(train).y.mean(0), scored.y)
    print_header("error per minute", "parameters", *trivial)
    print_row("training mean", 0, *(f"{error:.2f}" for error in trivial.values()))
    for contender in options.cells:
        run = functools.partial(measure, contender, train, scored, options.quick)
        runs = series.over_seeds(options, "vital-signs", contender, run)
        print_row(contender, runs[0]["parameters"], *(series.summary(runs, key, 2) for key in trivial))


if __name__ == "__main__":
    main()
