"""Voice screening from end to end, on synthetic vowels."""

import json

import numpy as np
import pytest
import scipy.signal
import soundfile
import soxr
from ai_edge_litert.interpreter import Interpreter
from helpers import assert_close

from keras_ocrnn.applications import voice


def vowel(seed, rough, seconds=0.5):
    """Pulses through two resonances at 16 kHz. A rough voice has uneven periods."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 0.004, int(16000 * seconds))
    times = np.cumsum(rng.integers(80, 140) * (1 + rough * rng.normal(0, 0.06, 400))).astype(int)
    x[times[times < len(x)]] += 1
    for hertz in rng.uniform(600, 800), rng.uniform(1100, 1400):
        x = scipy.signal.lfilter([1], [1, -1.8 * np.cos(2 * np.pi * hertz / 16000), 0.81], x)
    return x / np.abs(x).max() / 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voice")
    for seed in range(16):
        (folder / "clips" / ("normal", "abnormal")[seed % 2]).mkdir(parents=True, exist_ok=True)
        soundfile.write(
            folder / "clips" / ("normal", "abnormal")[seed % 2] / f"p{seed}_a.wav", vowel(seed, seed % 2), 16000
        )
    voice.train(voice.read_labels(folder / "clips"), steps=60).save(folder / "model")
    return folder


@pytest.fixture(scope="module")
def classifier(folder):
    return voice.Classifier.load(folder / "model")


@pytest.mark.parametrize("rough", [0, 1])
def test_format_and_loudness_do_not_change_the_verdict(rough, classifier, tmp_path):
    x = vowel(99, rough, 1)
    for name, rate, gain, subtype in [
        ("a.wav", 16000, 1, None),
        ("b.WAV", 192000, 0.01, "FLOAT"),
        ("c.flac", 44100, 0.2, "PCM_24"),
        ("d.ogg", 48000, 1, None),
        ("e.mp3", 44100, 1, None),
    ]:
        y = np.pad(soxr.resample(x, 16000, rate) * gain, (rate // 3, 0))
        soundfile.write(tmp_path / name, y if rate == 16000 else np.c_[y, -y], rate, subtype)
    verdicts = list(classifier.score(tmp_path))
    assert [verdict.label for verdict in verdicts] == [("normal", "abnormal")[rough]] * 5
    assert_close([v.probabilities for v in verdicts[1:3]], [verdicts[0].probabilities] * 2, 0.02)


def test_unfit_recordings_are_refused_by_name(folder, ocrnn, tmp_path):
    x, narrow = vowel(99, 0), soxr.resample(vowel(99, 0), 16000, 8000)
    clips = {"good": (x, 16000), "silent": (x * 0, 16000), "short": (x[:300], 16000), "phone": (narrow, 8000)}
    for name, clip in (clips | {"upsampled": (soxr.resample(narrow, 8000, 44100), 44100)}).items():
        soundfile.write(f"{name}.wav", *clip)
    (tmp_path / "text.wav").write_text("no audio")
    printed = ocrnn("voice", "score", ".", "absent.wav", "--model", folder / "model", status=1)
    assert [line.split(",")[:2] for line in printed.out.splitlines()] == [["file", "label"], ["good.wav", "normal"]]
    for cause in (
        "silent.wav is silent",
        "short.wav is too short",
        "8000 Hz",
        "upsampled.wav lacks",
        "text.wav",
        "absent",
    ):
        assert cause in printed.err


def test_the_tflite_file_takes_padded_waveforms(folder, classifier, ocrnn):
    assert classifier.model.count_params() <= 20_000
    assert "Flex" not in ocrnn("export", folder / "model", "v.tflite").out
    clips = [vowel(98, 0).astype("float32"), vowel(99, 1, 0.3).astype("float32")]
    found = Interpreter(model_path="v.tflite").get_signature_runner()(input=voice.model.padded(clips))["output"]
    assert_close(found, np.concatenate([classifier.model(clip[None]) for clip in clips]), 1e-3)


@pytest.mark.parametrize("cell", ["pdRNN", "LSTM"])
def test_padding_changes_nothing(cell, rng):
    frames = [[rng.normal(size=(length, 4)).astype("float32")] * 3 for length in (5, 9)]
    head = voice.model.fit_head(frames, np.arange(2), cell, 1, 0, False)
    assert_close(head(voice.model.padded([frames[0][0], frames[1][0]]))[:1], head(frames[0][0][None]))


def test_evaluate(folder, ocrnn, tmp_path):
    printed = ocrnn("voice", "evaluate", folder / "clips", "--folds", 2, "--steps", 40, "--json", "s.json").out
    found = json.loads((tmp_path / "s.json").read_text())
    assert "positive class: abnormal" in printed
    assert found["auc_interval"][0] <= found["auc"] > 0.9
    assert (
        "too few speakers"
        in ocrnn("voice", "evaluate", folder / "clips", "--folds", 2, "--speakers", r"\w*normal", status=1).err
    )


@pytest.mark.parametrize(
    "text",
    [
        'file,label,speaker\nx/a.wav,1,ann\n"x/b,c.wav",0,bo\n',
        "\ufeffStudy 1\n\n;Speaker ;FILE;Label\r\n;Ann;x\\a.wav;1,0\r\n;;;\r\n;BO;x/b,c.wav;0\r\n;bo;x/b,c.wav;0",
    ],
)
def test_label_tables(text, tmp_path):
    (tmp_path / "x").mkdir()
    clips = [(tmp_path / "x/a.wav", "1", "ann"), (tmp_path / "x/b,c.wav", "0", "bo")]
    for clip in clips:
        clip[0].touch()
    (tmp_path / "l.csv").write_text(text, encoding="utf-8")
    assert voice.read_labels(tmp_path / "l.csv") == clips


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "headed 'file'"),
        ("file,class\n", "headed 'label'. Its columns are: file, class"),
        ("file,label\nl.csv,\n", "line 2: the cell under 'label'"),
        ("file,label\nno.wav,a\n", "does not exist"),
        ("file,label\nl.csv,a\nl.csv,b\n", "line 3.*another label"),
        ("file,label\nl.csv,a\n", "each clip's speaker"),
    ],
)
def test_unclear_label_tables(text, message, tmp_path):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        voice.cross_validate(voice.read_labels(tmp_path / "l.csv"))
