"""Sleep staging from end to end, on synthetic nights."""

import datetime
import json

import edfio
import mne
import numpy as np
import pytest
import synthetic_eeg
from helpers import assert_close

import keras_ocrnn as ko
from keras_ocrnn.applications import sleep

STAGES = np.repeat([0, 1, 2, 3, 2, 4, 0, 2], [6, 4, 8, 8, 4, 8, 2, 4])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sleep")
    for seed in range(3):
        synthetic_eeg.write_night(folder / f"s{seed}.edf", np.roll(STAGES, 9 * seed), seed)
        (folder / f"s{seed}.txt").write_text("\n".join(sleep.STAGES[k] for k in np.roll(STAGES, 9 * seed)))
    sleep.train(sleep.read_nights(folder), causal=True, steps=50).save(folder / "model")
    return folder


@pytest.mark.parametrize("cell", ["orRNN", "scoRNN", "LSTM"])
def test_sizes(cell):
    assert sleep.build_model(cell).count_params() < 60_000
    assert sleep.build_model(cell, features=68).count_params() < 60_000
    assert sleep.build_model(cell, "thesis").count_params() == pytest.approx(530_000, 0.07)


def test_it_learns_and_streams_at_any_gain(folder, ocrnn, tmp_path):
    synthetic_eeg.write_night(tmp_path / "new.edf", STAGES, 9, rate=256)
    stager, x = sleep.Stager.load(folder / "model"), sleep.read_recording(tmp_path / "new.edf")[None]
    staging = stager.score(tmp_path / "new.edf")
    assert np.mean(staging.stages == STAGES) > 0.75  # The largest class has 36%.
    np.save("x.npy", sleep.read_recording(folder / "s0.edf")[None])
    for name, options, tolerance in (
        ("f.tflite", [], 1e-3),
        ("i.tflite", ["--quantize", "int8", "--data", "x.npy"], 0.1),
    ):
        ocrnn("export", folder / "model", name, "--streaming", *options)
        for gain in 1, 20, 1e-6:
            assert_close(ko.export.StreamingRunner(name).run(x * gain)[0], staging.probabilities, tolerance)


def test_score_marks_bad_epochs_and_writes_every_form(folder, ocrnn, tmp_path):
    data = synthetic_eeg.signal(STAGES, 100, 9).reshape(-1, 3000)
    data[3], data[20] = 7, data[20] * 30
    signal = edfio.EdfSignal(np.clip(data.ravel(), -400, 400), 100, label="fpz-cz", physical_dimension="uV")
    edfio.Edf([signal], starttime=datetime.time(22, 30)).write("n.edf")
    outputs = "--edf", "stages.edf", "--plot", "h.png", "--json", "s.json"
    rows = ocrnn.table("sleep", "score", "n.edf", "--model", folder / "model", *outputs)
    assert len(rows) == len(STAGES)
    marked = [(row["epoch"], row["stage"], row["quality"], row["p_W"]) for row in rows if row["quality"] != "ok"]
    assert marked == [("3", "?", "flat", "0.2"), ("20", "?", "clipped", "0.2")]
    names = [row["stage"] for row in rows]
    read = [n["description"][12:] for n in mne.read_annotations("stages.edf") for _ in range(int(n["duration"]) // 30)]
    assert read == [name.removesuffix("EM") for name in names]
    assert edfio.read_edf("stages.edf").starttime == datetime.time(22, 30)
    assert json.loads((tmp_path / "s.json").read_text())["unscored"] == 1
    arguments = "sleep", "score", "n.edf", "--model", folder / "model", "--edf", "n.edf", "--overwrite"
    assert "replace the recording" in ocrnn(*arguments, status=1).err


def test_statistics():
    stages = np.array([0, 0, 1, 2, 0, 2, 4, 4, 0, 0])
    night = sleep.Night("", "", np.zeros((10, 1)), np.array(["ok"] * 9 + ["flat"]), stages)
    found = sleep.Staging(night, np.eye(5)[stages]).statistics()
    assert list(found.values())[:5] == [2.5, 5 / 9, 1, 2, 0.5]


def test_evaluate_on_features_with_dropped_epochs(ocrnn, tmp_path, rng):
    for name in "a_1", "a_2", "b_1":
        features = np.exp(3 * np.eye(5)[STAGES] + rng.normal(0, 0.3, (44, 5))) * 1e-9
        np.savez(name, features=features, y=STAGES, row=np.arange(44) + (np.arange(44) > 20))
    printed = ocrnn("sleep", "evaluate", ".", "--folds", 2, "--steps", 40, "--cell", "scornn", "--json", "s.json").out
    found = json.loads((tmp_path / "s.json").read_text())
    assert "3 nights of 2 subjects" in printed
    assert np.sum(found["confusion"]) == 132
    assert found["accuracy"] > 0.9
    assert "2 people" in ocrnn("sleep", "evaluate", ".", status=1).err
