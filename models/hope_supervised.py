"""The slides' supervised networks on whole MNIST images."""

import functools
from pathlib import Path

import keras
import numpy as np
from common import parser, print_header, print_row, record_output, remembered
from hope_common import error, mnist, network, train

import keras_ocrnn as ko

PLAIN = (0, 0), {"epochs": 20, "batch": 128, "rate": 0.1, "smoothing": 0}
SMOOTHED = (0, 0), {"epochs": 25, "batch": 64, "rate": 0.1, "smoothing": 0.03}
DEEP = (0.2, 0), {"epochs": 80, "batch": 256, "rate": 0.15, "smoothing": 0.1}
SHALLOW = {"784-[200-1000]-10": 1.21, "784-1000-10": 1.49, "784-(200-1000)-10": 1.52}
# The slides' test error, then dropout on the input and after hidden layers, and the training settings.
NETWORKS = {
    **{name: (slides, *SMOOTHED) for name, slides in SHALLOW.items()},
    **{f"{name}, no smoothing": (slides, *PLAIN) for name, slides in SHALLOW.items()},
    "784-[400-1200]-[400-1200]-10": (0.81, *DEEP),
}


def publish(model, folder, calibration, test):
    folder.mkdir(parents=True)
    model.save(folder / "model.keras")
    report = ko.export.to_tflite(model, folder / "model_dynamic.tflite", False, "dynamic", calibration)
    record_output(model, folder, (np.random.default_rng(0).random((4, 784)) < 0.13).astype("float32"))
    print(f"\nStored seed 0, with an error of {error(model, *test):.2f}%.\n{report}")


def main():
    options = parser(__doc__, cells=None)
    options.add_argument("data", type=Path, help="mnist.npz, as Keras publishes it")
    options.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--validate", action="store_true", help="score on held-out training images")
    options.add_argument("--publish", type=Path, help="a new folder for the first network's first seed")
    options = options.parse_args()
    (x, y), test = [(images.reshape(-1, 784), labels) for images, labels in mnist(options)]
    folder = options.runs / f"hope-{'quick' if options.quick else 'validation' if options.validate else 'test'}"

    def measure(name, seed):
        keras.utils.set_random_seed(seed)
        _, dropout, settings = NETWORKS[name]
        model = train(network(name, dropout), x, y, **settings | ({"epochs": 1} if options.quick else {}))
        keras.Sequential([keras.Input((784,)), *model.layers], name="hope").save(folder / f"{name}-{seed}.keras")
        return error(model, *test)

    print_header("network", "slides", "error, %", "seeds")
    print_row("most frequent digit", "", f"{100 * np.mean(test[1] != np.bincount(y).argmax()):.2f}", "")
    for name in options.networks:
        errors = [
            remembered(folder / f"{name}-{seed}.json", functools.partial(measure, name, seed))
            for seed in range(options.seeds)
        ]
        print_row(name, NETWORKS[name][0], f"{np.mean(errors):.2f}", ", ".join(f"{e:.2f}" for e in errors))
    if options.publish:
        publish(keras.saving.load_model(folder / f"{options.networks[0]}-0.keras"), options.publish, x[:256], test)


if __name__ == "__main__":
    main()
