"""The Free Spoken Digit Dataset: the voice pipeline on its official split, and HOPE on speakers it has not heard."""

import functools
from pathlib import Path

import hope_common
import keras
import numpy as np
from common import parser, print_header, print_row, record_output, remembered, trained_parameters

import keras_ocrnn as ko
from keras_ocrnn.applications import splits, voice

CONTEXT = 11


def stacked_frames(clips, networks, epochs):
    """The slides' speech comparison. Each network's error in percent on frames and on clips, over folds by speaker."""
    layer, stacks = ko.MFCC(8000, 20, 256, 80), []
    for clip in clips:
        frames = np.array(layer(voice.read_audio(clip.file, 8000)[None])[0])
        frames = np.pad(frames - frames.mean(0), [(CONTEXT // 2,) * 2, (0, 0)], "edge")
        stacks.append(np.lib.stride_tricks.sliding_window_view(frames, CONTEXT, 0)[::2].reshape(-1, 20 * CONTEXT))
    x, owner = np.concatenate(stacks), np.repeat(np.arange(len(clips)), list(map(len, stacks)))
    labels = np.array([int(clip.label) for clip in clips])
    fold, errors = splits.folds([clip.speaker for clip in clips], 3)[owner], {}
    for name in networks:
        scores, totals = np.zeros((len(x), 10)), np.zeros((len(clips), 10))
        for known in fold != np.arange(3)[:, None]:
            keras.utils.set_random_seed(0)
            z = x / x[known].std(0)
            model = hope_common.train(hope_common.network(name), z[known], labels[owner][known], epochs, 256, 0.05, 0.1)
            scores[~known] = keras.ops.log_softmax(model(z[~known]))
        np.add.at(totals, owner, scores)
        errors[name] = 100 * np.mean(scores.argmax(1) != labels[owner]), 100 * np.mean(totals.argmax(1) != labels)
    return errors


def publish(classifier, folder, clip):
    classifier.save(folder)
    x = voice.read_audio(clip.file, 8000)[None]
    print(ko.export.to_tflite(classifier.model, folder / "model.tflite", representative_data=x))
    record_output(classifier.model, folder, np.random.default_rng(0).normal(size=(2, 2000)).astype("float32"))


def main():
    options = parser(__doc__, cells=("orRNN", "pdRNN", "scoRNN", "LSTM"))
    options.add_argument("data", type=Path, help="the folder of recordings, named digit_speaker_index.wav")
    options.add_argument("--publish", type=Path, help="a new folder for the first cell's model and its TFLite file")
    options = options.parse_args()
    folder = options.runs / f"digits{'-quick' * options.quick}"
    clips = [voice.Clip(file, *file.stem.split("_")[:2]) for file in sorted(options.data.glob("*.wav"))]
    test = [clip for clip in clips if int(clip.file.stem.split("_")[2]) < 5]

    def measure(cell):
        if not (folder / cell).exists():
            voice.train(sorted(set(clips) - set(test)), cell, steps=1 if options.quick else None).save(folder / cell)
        classifier = voice.Classifier.load(folder / cell)
        verdicts = classifier.score([clip.file for clip in test])
        accuracy = np.mean([verdict.label == clip.label for verdict, clip in zip(verdicts, test, strict=True)])
        return trained_parameters(classifier.model), f"{classifier.model.count_params():,}", f"{accuracy:.1%}"

    print_header("official split", "trained parameters", "stored", "test accuracy")
    print_row("guessing", 0, 0, f"{1 / len({clip.label for clip in test}):.1%}")
    for cell in options.cells:
        print_row(cell, *remembered(folder / f"{cell}.json", functools.partial(measure, cell)))

    networks = ["220-1024-10", "220-[64-1024]-10", "220-512-512-512-10", "220-[64-512]-512-512-10"]
    print()
    print_header("new speakers", "frame error, %", "clip error, %")
    run = functools.partial(stacked_frames, clips, *((networks[1:2], 1) if options.quick else (networks, 8)))
    for name, errors in remembered(folder / "hope.json", run).items():
        print_row(name, *(f"{error:.1f}" for error in errors))
    if options.publish:
        publish(voice.Classifier.load(folder / options.cells[0]), options.publish, test[0])


if __name__ == "__main__":
    main()
