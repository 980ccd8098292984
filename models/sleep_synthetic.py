"""The raw path from EDF to a streaming TFLite file, on synthetic EEG over real hypnograms. No weights are kept."""

import tempfile
from pathlib import Path

import numpy as np
import synthetic_eeg
from common import parser, print_header, print_row

import keras_ocrnn as ko
from keras_ocrnn.applications import sleep


def main():
    options = parser(__doc__, cells=None)
    options.add_argument("hypnograms", type=Path, nargs="+", help="two or more; the last is the test night")
    options = options.parse_args()
    folder = options.runs / f"synthetic{'-quick' * options.quick}"
    folder.mkdir(parents=True, exist_ok=True)
    for seed, path in enumerate(options.hypnograms):
        stages, last = sleep.read_hypnogram(path), seed == len(options.hypnograms) - 1
        # The test night comes from another device.
        synthetic_eeg.write_night(folder / f"{seed:03}.edf", stages, seed, *((256, 0.4) if last else (100, 1)))
        (folder / f"{seed:03}.txt").write_text("\n".join((*sleep.STAGES, "?")[stage] for stage in stages))
    nights = sleep.read_nights(folder)[:-1]
    test = sleep.read_night(folder / f"{seed:03}.edf", folder / f"{seed:03}.txt")  # Whole, with all its wake.
    stager = sleep.train(nights, causal=True, steps=1 if options.quick else None)
    expected, scored = stager.score(test).stages, test.targets >= 0
    baseline = np.bincount(test.targets[scored]).max() / scored.sum()

    print_header("synthetic night", "bytes", f"accuracy (most frequent stage: {baseline:.1%})", "same stage as Keras")
    print_row("Keras", "", f"{np.mean((expected == test.targets)[scored]):.1%}", "")
    for quantize in None, "int8":
        with tempfile.TemporaryDirectory() as scratch:
            report = ko.export.to_tflite(stager.model, Path(scratch, "m.tflite"), True, quantize, nights[0].x[None])
            found = ko.export.StreamingRunner(report.path).run(stager.inputs(test)[None])[0].argmax(1)
        shares = (f"{np.mean((found == other)[scored]):.1%}" for other in (test.targets, expected))
        print_row(quantize or "float", f"{report.size:,}", *shares)


if __name__ == "__main__":
    main()
