"""MotionSense with the models of the Cortex-M4 benchmark, under the best recipe: in Keras, and as 8-bit C.

It needs a C compiler.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import keras
import numpy as np
import series
import series_best
import series_data
from activity import RECIPE
from common import print_header, print_row

import keras_ocrnn as ko

CONTENDERS = {
    "RotationStack(24)": lambda: ko.RotationStack(24),
    "RotationStack(44)": lambda: ko.RotationStack(44),
    "GRU(32)": lambda: keras.layers.GRU(32),
    "LSTM(28)": lambda: keras.layers.LSTM(28),
}


def logits_in_c(model, task):
    """At the end of each scored window, from a reset at its start."""
    with tempfile.TemporaryDirectory() as folder:
        report = ko.export.to_c(model, Path(folder, "model.c"), "int8", task.train.x, tolerance=np.inf)
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "model.c", "-o", "model.so"], cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/model.so")
    state, logits = np.empty(report.ram, "uint8"), np.empty((len(task.scored.x), model.output_shape[1]), "float32")
    for window, output in zip(task.scored.x, logits, strict=True):
        library.model_reset(state.ctypes)
        for sample in window:
            library.model_step(state.ctypes, sample.ctypes, output.ctypes)
    return logits


def measure(contender, task, recipe, seed):
    keras.utils.set_random_seed(seed)
    model = series_best.train([CONTENDERS[contender]()], task.train, recipe, seed, xla="Stack" not in contender)
    found = {"Keras": model.predict(task.scored.x, 128, verbose=0), "C": logits_in_c(model, task)}
    return {name: series.score(logits, task.scored.y) for name, logits in found.items()}


def main():
    options = series.parse_options(__doc__, CONTENDERS)
    task = series_data.motion_sense(options.data, options.validate)
    recipe = RECIPE._replace(epochs=1) if options.quick else RECIPE
    print_header("accuracy, %", "Keras", "8-bit C")
    print_row("most frequent class", f"{series.trivial_scores(task)['most frequent class']:.1f}", "")
    for contender in options.cells:
        runs = series.over_seeds(options, "small", contender, functools.partial(measure, contender, task, recipe))
        print_row(contender, *(series.summary(runs, name) for name in ("Keras", "C")))


if __name__ == "__main__":
    main()
