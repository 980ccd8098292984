"""Recordings and hypnograms."""

import datetime
from pathlib import Path

import edfio
import mne
import numpy as np
import pytest

from keras_ocrnn.applications import sleep

REAL = Path(__file__).parents[3] / "shared/data/sleep"
real = pytest.mark.skipif(not REAL.exists(), reason="needs the Sleep-EDF excerpts")


def wave(seconds, rate):
    t = np.arange(int(seconds * rate)) / rate
    return 40 * np.sin(2 * np.pi * 3.1 * t) + 20 * np.sin(2 * np.pi * 11 * t)


def write(path, labels=("EEG Fpz-Cz",), seconds=95, **header):
    signals = [
        edfio.EdfSignal(wave(seconds, 100) * (i + 1), 100, label=name, physical_dimension="uV")
        for i, name in enumerate(labels)
    ]
    edfio.Edf(signals, **header).write(path)
    return path


def notes(*spans):
    return [edfio.EdfAnnotation(*span) for span in spans]


@pytest.mark.parametrize(
    ("kind", "rate", "unit", "scale"),
    [
        ("Edf", 100, b"uV", 1),
        ("Edf", 256, b"mV", 1e-3),
        ("Bdf", 500, b"V", 1e-6),
        ("Edf", 125, b"\xb5V", 1),
        ("Edf", 64, "μV".encode(), 1),
    ],
)
def test_any_rate_and_unit(kind, rate, unit, scale, tmp_path, monkeypatch):
    monkeypatch.setattr(sleep.edf, "_BLOCK_BYTES", 5000)
    data = wave(95, rate) + (30 * np.sin(2 * np.pi * 80 * np.arange(95 * rate) / rate) if rate > 200 else 0)
    make, path = getattr(edfio, f"{kind}Signal"), tmp_path / "x.edf"
    signals = [
        make(np.arange(95.0), 1, label="Resp"),
        make(data * scale, rate, label="C3-A2", physical_dimension="????"),
    ]
    path.write_bytes(getattr(edfio, kind)(signals).to_bytes().replace(b"????", unit.ljust(4), 1))
    found = sleep.read_recording(path)
    assert (found.shape, found.dtype) == ((3, 3000), np.float32)
    np.testing.assert_allclose(found.ravel()[30:], wave(90, 100)[30:], atol=0.3)


def test_channels_are_matched_as_people_type_them(tmp_path):
    path = write(tmp_path / "x.edf", ["EEG C3-A2", "EEG C4-A1", "EEG C4-O2", "EOG left"])
    for typed, gain in ("c3", 1), ("C4:m1", 2), ("eeg c4 o2", 3), ("c3a2", 1), ("EOG", 4):
        assert sleep.read_recording(path, typed).std() == pytest.approx(wave(90, 100).std() * gain, 1e-3)
    for typed in None, "C4", "Fpz":
        with pytest.raises(ValueError, match="The file has: 'EEG C3-A2', 'EEG C4-A1'"):
            sleep.read_recording(path, typed)


def test_labels_stay_aligned_across_a_gap_and_midnight(tmp_path):
    path = write(
        tmp_path / "a.edf", seconds=120, starttime=datetime.time(23, 59), data_record_duration=10, annotations=[]
    )
    content = path.read_bytes().replace(b"EDF+C", b"EDF+D")
    for onset in 110, 100:  # The last two records come 300 s late.
        content = content.replace(b"+%d\x14\x14" % onset, b"+%d\x14\x14" % (onset + 300))
    path.write_bytes(content)
    spans = notes((0, 30, "Sleep stage 4"), (30, 30, "Movement time"), (60, 240, "N2"), (300, 90, "Sleep stage R"))
    edfio.Edf([], starttime=datetime.time(0), annotations=spans).write(tmp_path / "h.edf")
    night = sleep.read_night(path, tmp_path / "h.edf")
    assert night.stages.tolist() == [-1, -1, 3, -1, *[2] * 8, 4, 4]
    assert night.quality.tolist() == ["ok"] * 3 + ["missing"] * 10 + ["ok"]
    np.testing.assert_allclose(night.x.ravel(), np.insert(wave(120, 100), 10_000, np.zeros(30_000)), atol=0.01)


@pytest.mark.parametrize(("day", "hours"), [(None, 14), (1, 14), (2, 38), (9, 14)])
def test_a_hypnogram_that_starts_much_later(day, hours, tmp_path):
    def header(day, hour):
        date = day and datetime.date(2020, 1, day)
        return {"starttime": datetime.time(hour), "recording": edfio.Recording(startdate=date)}

    signal = edfio.EdfSignal(wave(40 * 3600, 0.5), 0.5, label="EEG", physical_dimension="uV")
    edfio.Edf([signal], **header(1, 9)).write(tmp_path / "x.edf")
    edfio.Edf([], annotations=notes((0, 30, "N2")), **header(day, 23)).write(tmp_path / "h.edf")
    assert sleep.read_night(tmp_path / "x.edf", tmp_path / "h.edf").stages.argmax() == hours * 120


def test_stages_inside_a_recording_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(sleep.edf, "_BLOCK_BYTES", 5000)
    spans = notes(
        (0, None, "Wake"), (31, 2, "Movement"), (40, None, "Lights off"), (60, 30, "Stage N3"), (120, 30, "REM")
    )
    assert sleep.read_hypnogram(write(tmp_path / "x.edf", seconds=150, annotations=spans)).tolist() == [0, 0, 3, -1, 4]


@pytest.mark.parametrize(
    "text",
    [
        "W\nN1\n?\nN3\nREM\n",
        "# scored\n\nwake\r\ns1\r\nMT\r\nStage 4\r\nr\r\n\r\n",
        "0\n1\n-1\n3\n4\n",
        "0\n1\n9\n4\n5\n",
        "W\n1\nM\n4\nR\n",
        "\ufeffNight 3;;\n\nEpoch;Stage\n1;W\n2;N1\n4;N3\n5;R\n",
        'Onset (s)\tDuration\tDescription\n0,0\t30\t"Sleep stage W"\n30\t30\tN1\n90\t30\tN3\n120\t30\tR\n',
        "stage,p\nW,1\nN1,1\n,1\nN3,1\nREM,1\n",
    ],
)
def test_hypnogram_tables(text, tmp_path):
    (tmp_path / "h.csv").write_text(text, encoding="utf-8")
    assert sleep.read_hypnogram(tmp_path / "h.csv").tolist() == [0, 1, -1, 3, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no sleep stages"),
        ("W\nN7\n", "line 2"),
        ("1,0\n2,0\n", "header"),
        ("onset,stage\n#N/A,W\n", "line 2"),
        ("onset;stage\n30;W\n1.290;R\n", "line 3.*thousands"),
        ("onset,stage\n99999999,W\n", "14 days"),
    ],
)
def test_unclear_hypnograms(text, message, tmp_path):
    (tmp_path / "h.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        sleep.read_hypnogram(tmp_path / "h.csv")


@pytest.mark.parametrize("size", [0, 100, 300, 512, 9000])
def test_a_cut_file_is_named(size, tmp_path):
    (tmp_path / "cut.edf").write_bytes(write(tmp_path / "x.edf").read_bytes()[:size])
    with pytest.raises(ValueError, match=r"cut\.edf cannot be read"):
        sleep.read_recording(tmp_path / "cut.edf")


def test_folders_pair_up_and_wake_is_trimmed(tmp_path):
    spans = notes((0, 2100, "Sleep stage W"), (2100, 60, "Sleep stage 2"), (2160, 9000, "Sleep stage W"))
    for name in "SC4031", "SC4032":
        write(tmp_path / f"{name}E0-PSG.edf", seconds=4500)
        edfio.Edf([], annotations=spans).write(tmp_path / f"{name}EC-Hypnogram.edf")
    write(tmp_path / "Ann_night1.EDF"), (tmp_path / "ann_night1_hypnogram.txt").write_text("W\nN1\n")
    np.savez(tmp_path / "bo_1.npz", x=wave(60, 200).reshape(2, -1, 1), y=[2, 5], fs=200.0)
    (tmp_path / "README.txt").write_text("stray")
    found = [(night.subject, night.stages.tolist()) for night in sleep.read_nights(tmp_path)]
    assert found == [("ann", [0, 1, -1]), *[("SC403", [0] * 60 + [2, 2] + [0] * 60)] * 2, ("bo", [2, -1])]


@real
@pytest.mark.parametrize("kind", ["edf", "bdf"])
def test_the_real_excerpt_equals_mne(kind):
    path = REAL / f"edf/short_psg.{kind}"
    expected = mne.io.read_raw(path, verbose="error").get_data("EEG Fpz-Cz", units="uV")
    np.testing.assert_allclose(sleep.read_recording(path).ravel(), expected[0], atol=1e-4)
    np.testing.assert_allclose(sleep.read_night(REAL / "SC4001E0_first10.npz").x.ravel(), expected[0], atol=0.01)


@real
@pytest.mark.parametrize("name", ["SC4001EC", "SC4441EC", "ST7011JP", "ST7021JM"])
def test_real_hypnograms_equal_mne(name):
    path = REAL / f"edf/{name}-Hypnogram.edf"
    found, codes = sleep.read_hypnogram(path), dict(zip("W1234R?", [0, 1, 2, 3, 3, 4, -1], strict=True))
    for note in mne.read_annotations(path):
        assert set(found[int(note["onset"]) // 30 :][: int(note["duration"]) // 30]) == {codes[note["description"][-1]]}
