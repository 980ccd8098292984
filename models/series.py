"""Real signals under the plain recipe: standardised input, one layer, a Dense head, `compile("adam")`.

Batches have 32 sequences, and the last epoch's weights are scored.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import series_data
from common import parser, print_header, print_row, remembered, trained_parameters
from keras import layers
from sklearn.linear_model import Ridge

import keras_ocrnn as ko


class DataSet(NamedTuple):
    load: Callable[[Path, bool], series_data.Task]
    epochs: int


FORECAST = "ETTh1"
SETS = {
    "HAR": DataSet(series_data.har, 12),
    "keywords": DataSet(series_data.keywords, 15),
    "MotionSense": DataSet(series_data.motion_sense, 12),
    "FordA": DataSet(series_data.ford_a, 12),
    FORECAST: DataSet(series_data.etth1, 12),
}


def cnn(filters=20):
    stack = []
    for dilation in 1, 2, 4:
        convolution = layers.Conv1D(filters, 5, padding="causal", dilation_rate=dilation)
        stack += [convolution, layers.BatchNormalization(), layers.ReLU()]
    return [*stack, layers.GlobalAveragePooling1D()]


DEFAULT_CELLS = {"orRNN": ko.OrRNNCell, "pdRNN": ko.PdRNNCell, "scoRNN": ko.ScoRNNCell}
CONTENDERS = {name: lambda cell=cell: [cell(64)] for name, cell in DEFAULT_CELLS.items()} | {
    "orRNN-lossless": lambda: [ko.OrRNNCell(64, memory="lossless")],
    "GRU": lambda: [layers.GRU(32)],
    "LSTM": lambda: [layers.LSTM(28)],
    "CNN": cnn,
    "RotationStack": lambda: [ko.RotationStack(44)],
}


def with_head(body, examples):
    """A model with an output for each target or class of the examples."""
    head = layers.Dense(examples.y.shape[1] if examples.y.ndim == 2 else int(examples.y.max()) + 1)
    return keras.Sequential([keras.Input((None, examples.x.shape[2])), *body, head])


def train(contender, examples, epochs, seed):
    keras.utils.set_random_seed(seed)
    model = with_head(CONTENDERS[contender](), examples)
    loss = "mse" if examples.y.ndim == 2 else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # XLA changes nothing but the time that Keras's own recurrent layers take.
    model.compile("adam", loss, jit_compile=contender in ("GRU", "LSTM"))
    model.fit(*examples, batch_size=32, epochs=epochs, verbose=0)
    return model


def score(outputs, y):
    """The mean squared error of forecasts, or the accuracy of logits in percent."""
    return float(np.mean((outputs - y) ** 2) if y.ndim == 2 else 100 * np.mean(outputs.argmax(1) == y))


def score_stream(model, task, quantize):
    """The accuracy at each window's end of a streaming TFLite file that is never reset, and the export's error."""
    calibration = np.random.default_rng(0).permutation(task.train.x)
    with tempfile.TemporaryDirectory() as folder:
        report = ko.export.to_tflite(model, Path(folder, "step.tflite"), True, quantize, calibration, tolerance=np.inf)
        outputs = ko.export.StreamingRunner(report.path).run(task.stream.x[None])[0]
    name = quantize or "float"
    return {name: score(outputs[task.stream.window_ends], task.stream.y), f"{name} error": report.error}


def measure(contender, task, epochs, seed):
    model = train(contender, task.train, epochs, seed)
    found = {"score": score(model.predict(task.scored.x, 128, verbose=0), task.scored.y)}
    if task.stream and contender in DEFAULT_CELLS:
        found |= score_stream(model, task, None) | score_stream(model, task, "int8")
    return found | {"parameters": trained_parameters(model)}


def trivial_scores(task):
    """What needs no network, by name."""
    x, y = task.scored
    if y.ndim == 1:
        return {"most frequent class": 100 * np.mean(y == np.bincount(task.train.y).argmax())}
    channels = x.shape[2]

    def by_channel(array):
        """A row for each channel of each example, so that one linear map serves all channels."""
        return array.reshape(len(array), -1, channels).transpose(0, 2, 1).reshape(len(array) * channels, -1)

    linear = Ridge().fit(by_channel(task.train.x), by_channel(task.train.y))
    return {
        "training mean": score(0, y),
        "repeat yesterday": score(np.tile(x[:, -24:], (1, series_data.HORIZON // 24, 1)).reshape(y.shape), y),
        "linear": score(linear.predict(by_channel(x)), by_channel(y)),
    }


def summary(runs, key="score", digits=1):
    """The mean over the seeds, with the lowest and the highest."""
    values = [run[key] for run in runs]
    return f"{np.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_accuracies(tasks, results, contenders):
    print_header("accuracy, %", f"parameters on {next(iter(tasks))}", *tasks, "mean")
    guesses = [trivial_scores(task)["most frequent class"] for task in tasks.values()]
    print_row("most frequent class", 0, *(f"{value:.1f}" for value in (*guesses, np.mean(guesses))))
    for contender in contenders:
        by_set = [results[name, contender] for name in tasks]
        mean = np.mean([run["score"] for runs in by_set for run in runs])
        print_row(contender, by_set[0][0]["parameters"], *map(summary, by_set), f"{mean:.1f}")
    print()


def print_streams(results):
    streamed = {contender: runs for (_, contender), runs in results.items() if "float" in runs[0]}
    if streamed:
        print_header("MotionSense, %", "windows", "one stream, float", "one stream, int8", "int8 export's error")
        for contender, runs in streamed.items():
            accuracies = (summary(runs, key) for key in ("score", "float", "int8"))
            print_row(contender, *accuracies, summary(runs, "int8 error", 3))
        print()


def print_forecasts(task, results, contenders):
    print_header(FORECAST, "mean squared error")
    for name, error in trivial_scores(task).items():
        print_row(name, f"{error:.3f}")
    for contender in contenders:
        print_row(contender, summary(results[FORECAST, contender], digits=3))


def parse_options(description, contenders, sets=()):
    options = parser(description, cells=tuple(contenders))
    options.add_argument("data", type=Path, help="the folder with the sets' files")
    if sets:
        options.add_argument("--sets", nargs="+", choices=sets, default=list(sets))
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--validate", action="store_true", help="score on held-out training data, not the test set")
    return options.parse_args()


def over_seeds(options, recipe, name, run):
    """`run(seed)` for each seed, taken once and then kept."""
    part = "validation" if options.validate else "test"
    folder = options.runs / f"{recipe}-{options.data.resolve().name}-{part}{'-quick' * options.quick}"
    return [remembered(folder / f"{name}-{seed}.json", functools.partial(run, seed)) for seed in range(options.seeds)]


def main():
    options = parse_options(__doc__, CONTENDERS, SETS)
    tasks = {name: SETS[name].load(options.data, options.validate) for name in options.sets}
    results = {}
    for name, task in tasks.items():
        epochs = 1 if options.quick else SETS[name].epochs
        for contender in options.cells:
            run = functools.partial(measure, contender, task, epochs)
            results[name, contender] = over_seeds(options, "series", f"{name}-{contender}", run)

    if classified := {name: task for name, task in tasks.items() if name != FORECAST}:
        print_accuracies(classified, results, options.cells)
    print_streams(results)
    if FORECAST in tasks:
        print_forecasts(tasks[FORECAST], results, options.cells)


if __name__ == "__main__":
    main()
