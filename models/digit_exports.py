"""Spoken digits from the waveform, in every mode of export: the stored model, and a causal one that streams."""

import tempfile
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from common import parser, print_header, print_row

import keras_ocrnn as ko
from keras_ocrnn.applications import voice

RATE = 8000  # A clip is cut or padded to one second.
STORED = Path(__file__).parents[1] / "saved_models" / "spoken_digits"
MODES = None, "float16", "dynamic", "int8"


def trained(front, body, x, y, epochs):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((RATE,)), front, body, keras.layers.Dense(10)])
    rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * (len(x) // 32 + 1))
    model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, y, epochs=epochs, verbose=0)
    return model


def exported_outputs(model, streaming, quantize, calibration, x):
    with tempfile.TemporaryDirectory() as folder:
        path = ko.export.to_tflite(model, Path(folder, "model.tflite"), streaming, quantize, calibration).path
        if streaming:
            return ko.export.StreamingRunner(path).run(x)[:, -1]
        return Interpreter(model_path=str(path)).get_signature_runner()(input=x)["output"]


def main():
    options = parser(__doc__, cells=())
    options.add_argument("data", type=Path, help="the folder of recordings, named digit_speaker_index.wav")
    options = options.parse_args()
    files = sorted(options.data.glob("*.wav"))
    x = keras.utils.pad_sequences([voice.read_audio(file, RATE) for file in files], RATE, "float32", "post", "post")
    y, index = np.array([file.stem.split("_")[::2] for file in files], int).T
    train, test, epochs = index >= 5, index < 5, 1 if options.quick else 15

    causal = trained(ko.MFCC(RATE, 20, 256, 128, causal=True), ko.RotationStack(32), x[train], y[train], epochs)
    contenders = [("causal `MFCC`, `RotationStack(32)`, streaming", causal, True)]
    if not options.quick:
        plain = trained(ko.MFCC(RATE, 20, 256, 128), ko.OrRNN(64), x[train], y[train], epochs)
        contenders += [
            ("`MFCC`, `OrRNN(64)`", plain, False),
            ("stored model", voice.Classifier.load(STORED).model, False),
        ]
    print_header("test accuracy, %", "Keras", *(mode or "float" for mode in MODES))
    for name, model, streaming in contenders:
        outputs = [model.predict(x[test], verbose=0)]
        outputs += [exported_outputs(model, streaming, mode, x[train][::9], x[test]) for mode in MODES]
        print_row(name, *(f"{100 * np.mean(found.argmax(1) == y[test]):.1f}" for found in outputs))


if __name__ == "__main__":
    main()
