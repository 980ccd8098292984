"""What the recipes share: the contenders, the options, and training that resumes."""

import argparse
import functools
import json
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_ocrnn as ko

WEIGHT_DECAY = 0.05


def _lstm(units, return_sequences=False, **orthogonal_options):
    """An LSTM with about as many trained parameters: 4m² against the orthogonal layers' n²/2."""
    return keras.layers.LSTM(round(units / 8**0.5), return_sequences=return_sequences)


# The thesis's tables are of its own cells.
LAYERS = {
    "orRNN": functools.partial(ko.OrRNN, memory="lossless"),
    "pdRNN": functools.partial(ko.PdRNN, memory="lossless"),
    "scoRNN": functools.partial(ko.ScoRNN, memory="lossless"),
    "orRNN-coordinate": functools.partial(ko.OrRNN, update="coordinate"),
    "pdRNN-coordinate": functools.partial(ko.PdRNN, update="coordinate"),
    "LSTM": _lstm,
}


def parser(description, cells=tuple(LAYERS)):
    options = argparse.ArgumentParser(description=description)
    if cells:
        options.add_argument("--cells", nargs="+", choices=cells, default=list(cells))
    options.add_argument(
        "--runs", type=Path, default=Path("runs"), help="for checkpoints and figures; a run found there resumes"
    )
    options.add_argument("--quick", action="store_true", help="a few steps at a tiny size, to see that it works")
    return options


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def trained_parameters(model):
    return f"{sum(int(np.prod(w.shape)) for w in model.trainable_weights):,}"


def batches(arrays, size):
    """A dataset without autotuning, whose thread can hold up the end of `fit` for as long as `fit` ran."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices(arrays).batch(size).with_options(options)


def cosine(rate, steps):
    """A rate that warms up for 3% of the steps and then falls to zero."""
    warmup = steps * 3 // 100
    return keras.optimizers.schedules.CosineDecay(0.0, steps - warmup, warmup_target=rate, warmup_steps=warmup)


def cosine_adamw(rate, steps):
    return keras.optimizers.AdamW(cosine(rate, steps), WEIGHT_DECAY)


def _replace(path, write):
    draft = path.with_stem(f"draft-{path.stem}")
    write(draft)
    draft.replace(path)


def remembered(path, measure):
    """`measure()`, taken once and kept as JSON in `path`."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _replace(path, lambda draft: draft.write_text(json.dumps(measure())))
    return json.loads(path.read_text())


def record_output(model, folder, probe):
    """Keeps what this release makes of `probe`, which the tests hold every stored file to."""
    sides = {"input": probe, "output": model(probe)}
    arrays = {
        "/".join((side, *path)): a for side, tree in sides.items() for path, a in keras.tree.flatten_with_path(tree)
    }
    np.savez_compressed(folder / "expected.npz", **arrays)


class Run:
    """A model, its history and its test result in one folder, saved after every round of training."""

    def __init__(self, folder, build, seed=0):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        keras.utils.set_random_seed(seed)
        if (folder / "model.keras").exists():
            self.model = keras.saving.load_model(folder / "model.keras")
            # The history is written first, so it may be one round ahead.
            self.history = [
                row for row in json.loads((folder / "history.json").read_text()) if row["step"] <= self.step
            ]
        else:
            self.model, self.history = build(), []

    @property
    def step(self):
        return int(self.model.optimizer.iterations.numpy())

    def train(self, rounds, batch_size, data, validate, solved=lambda row: False):
        """Fits `data(round)` once per round, until `solved` accepts what `validate(model)` returns, or it diverges."""
        while len(self.history) < rounds:
            if self.history and (solved(self.history[-1]) or np.isnan(self.history[-1]["loss"])):
                break
            start = time.perf_counter()
            logs = self.model.fit(batches(data(len(self.history)), batch_size), shuffle=False, verbose=0).history
            row = {"step": self.step, "train_loss": logs["loss"][0], "seconds": time.perf_counter() - start}
            for cell in ko.find_cells(self.model):
                row["orthogonality_error"] = cell.orthogonality_error()
                np.save(self.folder / f"w-{self.step}.npy", cell.recurrent_matrix())
            self.history.append(row | validate(self.model))
            _replace(self.folder / "history.json", lambda path: path.write_text(json.dumps(self.history, indent=1)))
            _replace(self.folder / "model.keras", self.model.save)
        return self

    def test(self, measure):
        """`measure(model)`, taken once for these weights."""
        return remembered(self.folder / f"test-{self.step}.json", lambda: measure(self.model))

    def matrix(self, step):
        return np.load(self.folder / f"w-{step}.npy")
