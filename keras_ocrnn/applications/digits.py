"""The demo: scikit-learn's handwritten digits, read one pixel at a time, from `fit` to LiteRT."""

from dataclasses import dataclass

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from keras_ocrnn.applications import scoped
from keras_ocrnn.export.report import Report
from keras_ocrnn.export.tflite import to_tflite
from keras_ocrnn.files import PathLike
from keras_ocrnn.rnn.cells import OrRNNCell


@dataclass(frozen=True)
class Result:
    """Accuracies on the held-out digits, and the exported file."""

    baseline: float
    keras: float
    litert: float
    report: Report


def run(path: PathLike, epochs: int, callbacks: list[keras.callbacks.Callback]) -> Result:
    """Trains on four fifths of the 1,797 digits, exports to `path`, and tests on the rest."""
    pixels, labels = load_digits(return_X_y=True)
    sequences = (pixels[..., None] / 16).astype("float32")
    x, x_test, y, y_test = train_test_split(sequences, labels, test_size=0.2, stratify=labels, random_state=0)

    with scoped.seeded(0):
        model = keras.Sequential([keras.Input((None, 1)), OrRNNCell(96), keras.layers.Dense(10)])
    rate = keras.optimizers.schedules.CosineDecay(0.005, epochs * len(x) / 32)
    model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, y, batch_size=32, epochs=epochs, verbose=0, callbacks=callbacks)

    report = to_tflite(model, path, representative_data=x)
    on_device = Interpreter(model_path=str(path)).get_signature_runner()(input=x_test)["output"]
    guesses = np.bincount(y).argmax(), model.predict(x_test, verbose=0).argmax(1), on_device.argmax(1)
    baseline, trained, exported = (float(np.mean(guess == y_test)) for guess in guesses)
    return Result(baseline, trained, exported, report)
