"""From recordings of spoken digits to firmware that recognises them from the waveform.

    python examples/spoken_digits.py recordings build

The recordings are 16-bit mono at 8 kHz, named digit_speaker_index.wav as in the Free Spoken Digit Dataset. The last
speaker is held out, and the firmware hears that one on an emulated Cortex-M4.
"""

import argparse
from pathlib import Path

import board
import keras
import numpy as np
import scipy.io.wavfile

import keras_ocrnn as ko

RATE, CLIP, HOP = 8000, 8192, 128  # A clip is cut or padded to a whole number of hops.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recordings", type=Path)
parser.add_argument("folder", type=Path, help="a new folder for the C files and the firmware")
parser.add_argument("--epochs", type=int, default=15)
options = parser.parse_args()
options.folder.mkdir(parents=True)


def read(file):
    rate, samples = scipy.io.wavfile.read(file)
    if (rate, samples.dtype, samples.ndim) != (RATE, np.int16, 1):
        raise SystemExit(f"{file} is not 16-bit mono at {RATE} Hz.")
    return samples


files = sorted(options.recordings.glob("*.wav"))
pcm = keras.utils.pad_sequences([read(file) for file in files], CLIP, "int16", "post", "post")
digits, speakers, _ = np.array([file.stem.split("_") for file in files]).T
x, y, held_out = pcm / np.float32(32768), digits.astype(int), speakers == max(speakers)

keras.utils.set_random_seed(0)
front = ko.MFCC(RATE, frame_length=2 * HOP, hop=HOP, causal=True)
model = keras.Sequential([keras.Input((CLIP,)), front, ko.RotationStack(32), keras.layers.Dense(10)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x[~held_out], y[~held_out], epochs=options.epochs, verbose=2)
print(ko.export.to_c(model, options.folder / "digits.c", "int8", x[~held_out]))

pcm[held_out].tofile(options.folder / "microphone.bin")
sources = [Path(__file__).with_suffix(".c"), options.folder / "digits.c"]
firmware = board.build(options.folder, sources, [*board.CORTEX_M4, f"-DHOPS_PER_CLIP={CLIP // HOP}"])
answers = {
    "most frequent digit": np.bincount(y[~held_out]).argmax(),
    "Keras": model.predict(x[held_out], verbose=0).argmax(1),
    "firmware": np.array(board.run(firmware).split(), int),
}
for name, found in answers.items():
    print(f"{name}: {np.mean(found == y[held_out]):.1%}")
