"""MNIST read one pixel at a time, in a fixed random order or in reading order."""

import functools
import math
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from common import LAYERS, Run, batches, parser, print_header, print_row, record_output, trained_parameters

import keras_ocrnn as ko

BATCH = 64
RETRACTIONS = {"or": "orthographic", "pd": "polar", "sc": "cayley", "LS": "cayley"}


def pixel_order(task):
    return np.random.default_rng(0).permutation(784) if task == "permuted" else np.arange(784)


def load(path, task, quick):
    """Training, validation and test sets. The last 5,000 training images validate."""
    with np.load(path) as data:
        parts = [(data[f"x_{part}"], data[f"y_{part}"]) for part in ("train", "test")]
    (x, y), test = [((x.reshape(-1, 784, 1)[:, pixel_order(task)] / np.float32(255)), y) for x, y in parts]
    held = len(x) // 12
    return [
        tuple(array[: BATCH if quick else None] for array in part)
        for part in ((x[:-held], y[:-held]), (x[-held:], y[-held:]), test)
    ]


def build(task, cell, units, steps):
    # Neighbouring pixels are alike in reading order, so slow rotations suit it.
    slow = {"negative_ones": 0, "recurrent_initializer": ko.BlockDiagonal(RETRACTIONS[cell[:2]], 0.5)}
    layer = LAYERS[cell](units, **(slow if task == "pixel" else {}))
    model = ko.OCRNNModel([keras.Input((None, 1)), layer, keras.layers.Dense(10)])

    def adam(rate):
        schedule = keras.optimizers.schedules.CosineDecay(0.0, steps, warmup_target=rate, warmup_steps=steps // 100)
        return keras.optimizers.Adam(schedule, beta_2=0.99)

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(adam(3e-3), loss, metrics=["accuracy"], recurrent_optimizer=adam(2e-3))
    return model


def evaluate(data, model):
    return {
        name: float(value) for name, value in model.evaluate(batches(data, 250), verbose=0, return_dict=True).items()
    }


def shuffled(data, epoch):
    order = np.random.default_rng(epoch).permutation(len(data[0]))
    return data[0][order], data[1][order]


def litert_logits(report, x):
    batches = np.array_split(x, math.ceil(len(x) / 100))
    if "state_0" not in report.inputs:
        signature = Interpreter(model_path=str(report.path)).get_signature_runner()
        return np.concatenate([signature(input=batch)["output"] for batch in batches])
    return np.concatenate([ko.export.StreamingRunner(report.path).run(batch)[:, -1] for batch in batches])


def publish(trained, folder, calibration, test):
    """Writes the model and its exports to a new folder, and tests each file."""
    folder.mkdir(parents=True)
    model = keras.Sequential(trained.layers, name="mnist")
    model.save(folder / "model.keras")
    ko.export.to_saved_model(model, folder / "serving", streaming=True, representative_data=calibration)
    expected = model.predict(test[0], 250, verbose=0)
    print()
    print_header("file", "bytes", "test accuracy", "same label as Keras", "largest error")
    for name, streaming, quantize in [
        ("model", False, None),
        ("model_dynamic", False, "dynamic"),
        ("step", True, None),
        ("step_int8", True, "int8"),
    ]:
        report = ko.export.to_tflite(model, folder / f"{name}.tflite", streaming, quantize, calibration)
        logits = litert_logits(report, test[0])
        shares = (f"{np.mean(logits.argmax(1) == labels):.2%}" for labels in (test[1], expected.argmax(1)))
        print_row(
            report.path.name,
            f"{report.size:,}",
            *shares,
            f"{np.abs(logits - expected).max() / np.abs(expected).max():.1e}",
        )
    # Noise with as much ink as a digit.
    record_output(model, folder, (np.random.default_rng(0).random((4, 784, 1)) < 0.13).astype("float32"))


def main():
    options = parser(__doc__)
    options.add_argument("data", type=Path, help="mnist.npz, as Keras publishes it")
    options.add_argument("--task", choices=["permuted", "pixel"], default="permuted")
    options.add_argument("--epochs", type=int, default=30)
    options.add_argument("--publish", type=Path, help="a new folder for the model that validates best, and its exports")
    options = options.parse_args()
    units, epochs = (8, 1) if options.quick else (170, options.epochs)
    train, validation, test = load(options.data, options.task, options.quick)

    print_header(f"{options.task} MNIST", "trained parameters", "epochs", "validation accuracy", "test accuracy")
    print_row("most frequent digit", 0, "", "", f"{np.mean(test[1] == np.bincount(train[1]).argmax()):.2%}")
    runs = []
    for cell in options.cells:
        steps = epochs * math.ceil(len(train[0]) / BATCH)
        run = Run(
            options.runs / f"{options.task}-{cell}-{units}-{epochs}",
            functools.partial(build, options.task, cell, units, steps),
        )
        runs.append(
            run.train(epochs, BATCH, functools.partial(shuffled, train), functools.partial(evaluate, validation))
        )
        scores = run.history[-1], run.test(functools.partial(evaluate, test))
        print_row(cell, trained_parameters(run.model), epochs, *(f"{score['accuracy']:.2%}" for score in scores))
    if options.publish:
        publish(max(runs, key=lambda run: run.history[-1]["accuracy"]).model, options.publish, train[0][:256], test)


if __name__ == "__main__":
    main()
