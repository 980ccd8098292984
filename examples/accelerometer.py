"""From labelled accelerometer windows to firmware that classifies a continuous stream.

    python examples/accelerometer.py windows.npz build

`windows.npz` has `x` (windows, steps, channels) in any unit, and a `y` and a `person` for each window. Every fourth
person is held out. Their windows, end to end, are the stream that the firmware gets on an emulated Cortex-M4.
"""

import argparse
from pathlib import Path

import board
import keras
import numpy as np

import keras_ocrnn as ko

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("folder", type=Path, help="a new folder for the C files and the firmware")
parser.add_argument("--epochs", type=int, default=12)
options = parser.parse_args()
options.folder.mkdir(parents=True)

data = np.load(options.data)
x, y = data["x"].astype("float32"), np.unique(data["y"], return_inverse=True)[1]
held_out = np.isin(data["person"], np.unique(data["person"])[::4])

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input(x.shape[1:]), ko.RotationStack(24), keras.layers.Dense(int(y.max()) + 1)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x[~held_out], y[~held_out], epochs=options.epochs, verbose=2)
print(ko.export.to_c(model, options.folder / "activity.c", "int8", x[~held_out]))

x[held_out].tofile(options.folder / "sensor.bin")
sources = [Path(__file__).with_suffix(".c"), options.folder / "activity.c"]
firmware = board.build(options.folder, sources, [*board.CORTEX_M4, f"-DREPORT_EVERY={x.shape[1]}"])
answers = {
    "most frequent class": np.bincount(y[~held_out]).argmax(),
    "Keras": model.predict(x[held_out], verbose=0).argmax(1),
    "firmware": np.array(board.run(firmware).split(), int),
}
for name, classes in answers.items():
    print(f"{name}: {np.mean(classes == y[held_out]):.1%}")
