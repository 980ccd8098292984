"""Instructions per step, flash and RAM on an emulated Cortex-M4, for 6 inputs and a Dense(6) head.

TFLite Micro is not part of this project. `--micro` names a program of your own that takes the path of a streaming
TFLite file, runs it on the same board, and prints the JSON object {"instructions": ..., "flash": ..., "ram": ...}.
"""

import argparse
import json
import runpy
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import keras
import micro_peers
import numpy as np
from common import print_header, print_row
from keras import layers

import keras_ocrnn as ko

HERE = Path(__file__).parent
board = argparse.Namespace(**runpy.run_path(str(HERE.parent / "examples" / "board.py")))
X = np.random.default_rng(0).normal(size=(16, 128, 6)).astype("float32")
LAYERS = {
    "OrRNN(80)": lambda: ko.OrRNN(80),
    "OrRNN(80), lossless": lambda: ko.OrRNN(80, memory="lossless", bias_initializer=keras.initializers.Constant(-0.01)),
    "RotationStack(24)": lambda: ko.RotationStack(24),
    "RotationStack(44)": lambda: ko.RotationStack(44),
    "GRU(32)": lambda: layers.GRU(32),
    "LSTM(28)": lambda: layers.LSTM(28),
}
PEERS = {"GRU(32)": micro_peers.gru, "LSTM(28)": micro_peers.fused_lstm}


class Cost(NamedTuple):
    instructions: int
    flash: int  # All that the step links, with the C library's part.
    ram: int  # With the stack.

    def __str__(self):
        return " | ".join(f"{number:,}" for number in self)


def trained_a_little(layer):
    """So that no bias is zero, and no matrix is as sparse as it starts."""
    model = keras.Sequential([keras.Input((None, 6)), layer, layers.Dense(6)])
    model.compile("adam", "mse")
    model.fit(X, X[:, -1], epochs=3, verbose=0)
    return model


def linked_bytes(folder):
    """Of an image that holds nothing but the two functions."""
    image, entry = folder / "bare.elf", "-Wl,--gc-sections,-e,model_step,-u,model_reset"
    options = [*board.CORTEX_M4, "-nostartfiles", "--specs=nano.specs", entry]
    subprocess.run(["arm-none-eabi-gcc", *options, folder / "model.c", "-lm", "-o", image], check=True)
    table = subprocess.run(["arm-none-eabi-size", image], capture_output=True, text=True, check=True).stdout
    return sum(map(int, table.splitlines()[1].split()[:2]))


def in_c(model, quantize, folder):
    """The cost, and the bytes of the model's own code. Input and output are floats."""
    report = ko.export.to_c(model, folder / "model.c", quantize, X, overwrite=True)
    X.tofile(folder / "inputs.bin")
    firmware = board.build(folder, [HERE / "cortex_m4.c", report.path], [*board.CORTEX_M4, "-std=c99"])
    instructions, stack = map(int, board.run(firmware).split())
    return Cost(instructions, linked_bytes(folder), report.ram + stack), report.code


def in_micro(program, file):
    found = json.loads(subprocess.run([program, file], capture_output=True, check=True).stdout)
    return Cost(*(found[field] for field in Cost._fields))


def main(micro, folder):
    keras.utils.set_random_seed(0)
    models, file = {name: trained_a_little(layer()) for name, layer in LAYERS.items()}, folder / "model.tflite"
    print_header(
        "model", "mode", "C: instructions", "flash", "RAM", "code", *["Micro: instructions | flash | RAM"] * bool(micro)
    )
    for name, model in models.items():
        for quantize in None, "int8":
            cost, code = in_c(model, quantize, folder)
            if micro:
                ko.export.to_tflite(model, file, True, quantize, X, integer_io=bool(quantize), overwrite=True)
            print_row(name, quantize or "float", cost, f"{code:,}", *[micro and in_micro(micro, file)] * bool(micro))
    if micro:
        print_header("8 bits throughout, in Micro", "instructions", "flash", "RAM")
        for name, convert in PEERS.items():
            file.write_bytes(convert(models[name], X))
            print_row(name, in_micro(micro, file))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro", type=Path, help="the program that measures a file in TFLite Micro")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().micro, Path(scratch))
