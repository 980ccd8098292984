"""Train on handwritten digits, export to TFLite, and run the file in LiteRT."""

import argparse
import tempfile
from pathlib import Path

_EPOCHS = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("--out", type=Path, help="the TFLite file to write (default: in a new temporary folder)")


def run(options: argparse.Namespace) -> None:
    import keras

    from keras_ocrnn.applications import digits
    from keras_ocrnn.files import check_free

    path = options.out or Path(tempfile.mkdtemp(prefix="ocrnn-"), "digits.tflite")
    check_free(path)
    print("Training OrRNNCell(96) on 1,437 handwritten digits, each read as 64 steps of one pixel.")
    bar = keras.utils.Progbar(_EPOCHS, unit_name="epoch", stateful_metrics=["loss"])
    progress = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: bar.update(epoch + 1, logs.items()))
    result = digits.run(path, _EPOCHS, [progress])
    print(
        f"\nAccuracy on 360 held-out digits\n  Keras    {result.keras:.1%}\n  LiteRT   {result.litert:.1%}\n"
        f"  guessing {result.baseline:.1%}\n\n{result.report}"
    )
