"""The applications' cases for wide.py."""

import functools
from pathlib import Path

import edfio
import keras
import mne
import numpy as np
import skimage
from common import best_of, ocrnn
from PIL import Image
from wide_layers import against, calling, noise

import keras_ocrnn as ko
import spektral_ext


def cracks(data):
    files = sorted((data / "cracks/train").glob("*.jpg"))
    patches = [np.asarray(Image.open(file)) for file in files[:252]]
    mosaic = np.vstack([np.hstack(patches[row : row + 18]) for row in range(0, 252, 18)])
    for side in 72, 227, 718:
        image, count = mosaic[:side, :side].copy(), round(256 * side**2 / 227**2)
        ours, peer = (
            functools.partial(f, image, count) for f in (spektral_ext.superpixel_graph, skimage.segmentation.slic)
        )
        yield (
            "`superpixel_graph`",
            f"{side} x {side}",
            *against("scikit-image's SLIC alone", calling(ours=ours, peer=peer)),
        )
    slic = best_of(lambda: [skimage.segmentation.slic(patch, 256) for patch in patches[:20]]) / 20
    detector = ko.applications.cracks.Detector.pretrained()
    for count in 20, 200, 2000:
        ours = best_of(lambda count=count: list(detector.score(files[:count])), 1 if count > 200 else 3)
        yield "`Detector.score`", f"{count:,} files", ours, "scikit-image's SLIC alone", slic * count
    Image.fromarray(mosaic[:3024, :4032]).save("large.jpg")
    yield "`ocrnn cracks score`", "1 file", ocrnn("cracks", "score", files[0])
    yield "with `--heatmaps`", "4032 x 3024", ocrnn("cracks", "score", "large.jpg", "--heatmaps", "maps")
    yield "`ocrnn cracks evaluate`", "2,049 files", ocrnn("cracks", "evaluate", files[0].parent, "large.jpg")
    yield "`ocrnn cracks train`", f"{len(files):,} files", ocrnn("cracks", "train", files[0].parent, "--out", "model")


def write_night(path, hours, channels, rate):
    """Noise, since only the size matters here."""
    digital = (noise(int(hours * 3600 * rate)) * 1000).astype("int16")
    labels = ["EEG Fpz-Cz", *(f"X{i}" for i in range(1, channels))]
    signals = [edfio.EdfSignal.from_digital(digital, rate, label=label, physical_dimension="uV") for label in labels]
    edfio.Edf(signals).write(path)


def tiny_sleep_net():
    """TinySleepNet's layer sizes, with the same fast form of the first convolution as ours."""
    layers = keras.layers

    def block(pool=1):
        pooling = [layers.MaxPooling2D((1, pool), padding="same")] * (pool > 1)
        return [
            layers.Conv2D(128, (1, 8), padding="same", use_bias=False),
            *pooling,
            layers.BatchNormalization(),
            layers.ReLU(),
        ]

    stack = [layers.Reshape((-1, 500, 6)), *block(8), layers.Dropout(0.5), *block(), *block(), *block(4)]
    stack += [layers.Reshape((-1, 2048)), layers.Dropout(0.5), layers.LSTM(128, return_sequences=True)]
    inputs = keras.Input((None, 3000))
    return keras.Model(inputs, keras.Sequential([*stack, layers.Dense(5, "softmax")])(inputs))


def sleep(data):
    sleep = ko.applications.sleep
    write_night("night.edf", 9, 1, 100)
    for folder, count in ("few", 4), ("many", 200):
        Path(folder).mkdir()
        for number in range(count):
            Path(folder, f"{number}.edf").hardlink_to("night.edf")
            Path(folder, f"{number}.txt").write_text("N1\nN2\nN3\nR\nW\n" * 216)
    yield (
        "`ocrnn sleep train`, 1 step",
        "200 nights of 9 h",
        ocrnn("sleep", "train", "many", "--out", "model", "--steps", 1),
    )
    yield (
        "`ocrnn sleep evaluate`, 20 steps",
        "4 nights, 2 folds",
        ocrnn("sleep", "evaluate", "few", "--steps", 20, "--folds", 2),
    )
    stager, nights = sleep.Stager.load("model"), sleep.read_nights("few")
    for hours, channels in (1, 7), (8, 7), (24, 30):
        size = f"{hours} h, {channels} channels, 256 Hz"
        write_night("x.edf", hours, channels, 256)
        peer = best_of(
            lambda: mne.io.read_raw_edf("x.edf", include="EEG Fpz-Cz", verbose="error").resample(100, verbose="error"),
            1,
        )
        yield "`Stager.score`", size, best_of(lambda: stager.score("x.edf"), 1), "MNE, reading alone", peer
        yield "`ocrnn sleep score`", size, ocrnn("sleep", "score", "x.edf", "--model", "model")
    steps = []
    for model, count in (sleep.build_model(), 60), (tiny_sleep_net(), 12):
        run = functools.partial(sleep.Stager(model, False, None, None).fit, nights)
        short = best_of(functools.partial(run, 2), 2)
        steps.append((best_of(functools.partial(run, count + 2), 1) - short) / count)
    yield "training step, small model", "256 epochs of signal", steps[0], "TinySleepNet's size", steps[1]


def voice(data):
    labels = data / "voice/svd.csv", "--label-column", "pathological"
    files = sorted((data / "voice").rglob("*.flac"))
    yield "`ocrnn voice train`", f"{len(files)} clips", ocrnn("voice", "train", *labels, "--out", "model")
    yield "`ocrnn voice evaluate`", f"{len(files)} clips, 5 folds", ocrnn("voice", "evaluate", *labels)
    for count in 9, 90, 900:
        yield "`ocrnn voice score`", f"{count} clips", ocrnn("voice", "score", *files[:count], "--model", "model")


CASES = cracks, sleep, voice
