"""Plain C on an emulated Cortex-M, and the examples that use it."""

import runpy
import subprocess
import sys
from pathlib import Path

import board
import numpy as np
import pytest
import scipy.io.wavfile
from firmware import needs_board, needs_compiler, on_board, on_host
from helpers import assert_close, stirred
from keras import layers
from zoo import SMALL, sequential

import keras_ocrnn as ko

pytestmark = [needs_board, needs_compiler]
ROOT = Path(__file__).parents[2]
WITHOUT_DSP_OR_FPU = ["-mcpu=cortex-m0", "-mthumb", "-Os"]


def test_integers_give_the_same_bits_on_every_core_and_need_no_float(tmp_path):
    paths, inputs = [], []
    for name in "stack", "GRU", "convolutions":
        model, x = SMALL[name][0](), SMALL[name][1](8, 30)
        report = ko.export.to_c(model, tmp_path / f"{name.lower()}.c", "int8", x, integer_io=True)
        assert (report.in_float, list(report.scales)) == ((), ["input", "output"])
        assert_close(on_host(report.path, x)[:, -1], model(x), 0.05)
        paths.append(report.path)
        inputs.append(np.concatenate([x, 50 * x]))  # The second half saturates.

    expected = [on_host(path, x) for path, x in zip(paths, inputs, strict=True)]
    assert_close(on_board(paths, inputs), expected, 0)
    code = subprocess.check_output(["arm-none-eabi-objdump", "-d", tmp_path / "firmware.elf"], text=True)
    assert all(instruction in code for instruction in ("smlad", "smulwb", "ssat"))
    assert_close(on_board(paths, inputs, WITHOUT_DSP_OR_FPU), expected, 0)

    subprocess.run(["arm-none-eabi-gcc", *WITHOUT_DSP_OR_FPU, "-c", *paths], cwd=tmp_path, check=True)
    needed = subprocess.check_output(["arm-none-eabi-nm", "-uj", *(p.with_suffix(".o") for p in paths)], text=True)
    assert set(needed.split()) <= {"memcpy", "memmove", "memset", "__aeabi_idiv", "__aeabi_uidiv", "__aeabi_lmul"}


@pytest.mark.parametrize(("quantize", "instructions", "tolerance"), [(None, 19_000, 1e-4), ("int8", 14_000, 0.03)])
def test_an_orrnn_of_80_units_keeps_to_its_budget(quantize, instructions, tolerance, tmp_path, rng):
    model = stirred(sequential(ko.OrRNN(80), layers.Dense(6), shape=(None, 6)), 0.01)
    x = rng.normal(size=(8, 128, 6)).astype("float32")
    report = ko.export.to_c(model, tmp_path / "model.c", quantize, x)
    assert_close(on_board([report.path], [x])[0][:, -1], model(x), tolerance)
    x.tofile(tmp_path / "inputs.bin")
    counted, stack = map(int, board.run(board.build(tmp_path, [ROOT / "benchmarks/cortex_m4.c", report.path])).split())
    assert 5000 < counted < instructions  # It has 4,960 weights.
    assert (report.code < 4000, stack < 256) == (True, True)


def example_scores(name, data, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, str(data), str(data.parent / "build"), "--epochs", "20"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    return [float(line.split()[-1].rstrip("%")) for line in capsys.readouterr().out.splitlines()[-3:]]


def test_the_accelerometer_example_on_three_rhythms(tmp_path, monkeypatch, capsys, rng):
    y = np.arange(192) // 8 % 3
    x = np.sin(np.arange(32)[:, None] * (0.3 + 0.7 * y[:, None, None]) + rng.uniform(0, 7, (192, 1, 3)))
    np.savez(tmp_path / "windows.npz", x=9.8 + x + rng.normal(0, 0.1, x.shape), y=y, person=np.arange(192) // 48)
    trivial, in_keras, on_firmware = example_scores("accelerometer", tmp_path / "windows.npz", monkeypatch, capsys)
    assert trivial < 40 < 90 < min(in_keras, on_firmware)


def test_the_spoken_digits_example_on_three_tones(tmp_path, monkeypatch, capsys, rng):
    (tmp_path / "recordings").mkdir()
    for digit, speaker, index in np.ndindex(3, 3, 16):
        time = np.arange(rng.integers(2000, 5000))
        tone = 9000 * np.sin(time * (0.3 + 0.6 * digit + rng.normal(0, 0.02))) + rng.normal(0, 300, len(time))
        scipy.io.wavfile.write(tmp_path / f"recordings/{digit}_s{speaker}_{index}.wav", 8000, tone.astype("int16"))
    trivial, in_keras, on_firmware = example_scores("spoken_digits", tmp_path / "recordings", monkeypatch, capsys)
    assert trivial < 40 < 90 < min(in_keras, on_firmware)
