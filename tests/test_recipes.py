"""Each recipe's quick mode, and the stored models."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_close

import keras_ocrnn as ko
from keras_ocrnn.applications.store import read_network

pytestmark = pytest.mark.tensorflow
ROOT = Path(__file__).parents[1]


@pytest.fixture
def recipe(tmp_path, monkeypatch, capsys):
    """Runs a recipe in quick mode, and returns the first cell of each table row it prints."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--quick", "--runs", str(tmp_path)])
        runpy.run_path(str(ROOT / "models" / f"{name}.py"), run_name="__main__")
        return [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines() if line.startswith("|")]

    return run


@pytest.mark.parametrize(("name", "figures"), [("copying", "146"), ("adding", "235")])
def test_synthetic_tasks(name, figures, recipe, tmp_path):
    assert recipe(name)[2:] == ["orRNN", "pdRNN", "scoRNN", "orRNN-coordinate", "pdRNN-coordinate", "LSTM"]
    assert sorted(path.name for path in tmp_path.glob("*.png")) == [f"figure-2.{n}.png" for n in figures]


def test_copying_with_the_default_memory(recipe, tmp_path):
    assert recipe("copying", "--cells", "orRNN", "--default-memory")[2:] == ["orRNN"]
    (path,) = tmp_path.glob("copying-*/model.keras")
    assert ko.find_cells(keras.saving.load_model(path))[0].memory == 2000


@pytest.fixture
def series(tmp_path, rng):
    """Files like those of the real sets. Class 1 is the louder one, and the forecast's rows repeat each day."""
    y = np.arange(64) % 2
    x = rng.normal(size=(64, 12, 2)) * (1 + 3 * y)[:, None, None]
    parts = {f"{name}_{part}": a for name, a in (("x", x), ("y", y)) for part in ("train", "val", "test")}
    for name in "har", "keywords", "ford_a":
        np.savez(tmp_path / f"{name}.npz", subject_train=np.arange(64) // 8, **parts)
    lengths, people = np.full(24, 300), np.arange(1, 25)
    recordings = np.repeat(people, lengths)[:, None] + rng.normal(0, 0.01, (lengths.sum(), 6))
    np.savez(tmp_path / "motion_sense.npz", x=recordings, length=lengths, y=people % 2, subject=people)
    rows = np.tile(rng.normal(size=(24, 8)), (600, 1))
    np.savetxt(tmp_path / "ETTh1.csv", rows, delimiter=",", header="date,1,2,3,4,5,6,7", comments="")
    return tmp_path


def test_series_on_noise(recipe, series):
    rows = recipe("series", series, "--cells", "pdRNN", "--seeds", 1, "--sets", "keywords", "MotionSense", "ETTh1")
    assert rows[2:7] == ["most frequent class", "pdRNN", "MotionSense, %", "---", "pdRNN"]
    assert rows[9:] == ["training mean", "repeat yesterday", "linear", "pdRNN"]


@pytest.mark.parametrize("validate", [False, True])
def test_the_series_are_split_by_person_and_by_time(validate, series):
    import series as recipe
    import series_data

    task = series_data.motion_sense(series, validate)
    trained, scored = (set(np.round(part.x.mean((1, 2)), 1)) for part in (task.train, task.scored))
    assert (len(task.train.y), len(task.scored.y)) == ((26, 10) if validate else (36, 12))
    assert not trained & scored
    assert_close(task.stream.x[task.stream.window_ends], task.scored.x[:, -1], 0)
    assert len(series_data.har(series, validate).scored.y) == (16 if validate else 64)
    assert len(series_data.ford_a(series, validate).scored.y) == (13 if validate else 64)

    forecast = series_data.etth1(series, validate)
    assert (len(forecast.train.y), len(forecast.scored.y)) == (8640 - 336 - 95, 2880 - 95)
    expected = {"training mean": 1, "repeat yesterday": 0, "linear": 0}
    assert recipe.trivial_scores(forecast) == pytest.approx(expected, abs=1e-3)


def test_the_best_recipe_keeps_to_its_budget_and_distorts_only_time(recipe, series):
    import series_best

    assert recipe("series_best", series, "--cells", "RotationStack", "--seeds", 1, "--sets", "FordA")[3:] == [
        "RotationStack"
    ]
    for name, (features, classes) in {"HAR": (9, 6), "keywords": (10, 8), "FordA": (1, 2)}.items():
        for body in series_best.CONTENDERS.values():
            stack = [keras.Input((None, features)), *body(series_best.RECIPES[name]), keras.layers.Dense(classes)]
            assert sum(np.prod(w.shape) for w in keras.Sequential(stack).trainable_weights) <= 12_000
    ramp = np.tile(np.arange(101, dtype="float32")[:, None], (50, 1, 1))
    moved = series_best.distorted(ramp, series_best.Recipe(1, 5, 0.2, {}), np.random.default_rng(0))[..., 0]
    assert np.ptp(moved[:, 50]) == 10
    assert 0.15 < np.abs(np.log(np.diff(moved[:, 20:80]))).max() < 0.2001


def test_vital_signs_scale_their_rates_with_the_speed(recipe, tmp_path):
    import vital_signs

    beats = np.sin(2 * np.pi * 1.5 * np.arange(8000) / 125)
    x, y = np.tile(beats[:, None], (4, 1, 2)), np.random.default_rng(0).normal([90, 15, 98], 0.01, (4, 64, 3))
    np.savez(tmp_path / "bidmc.npz", x_train=x, y_train=y, x_test=x, y_test=y, subject_train=list("aabc"))
    train, held_out = vital_signs.load(tmp_path, validate=True)
    assert len(train.signals) == len(held_out.signals) == 2
    windows, rates = vital_signs.random_windows(train, 20, np.random.default_rng(0))
    assert_close(np.abs(np.fft.rfft(windows, 75_000, 1)).sum(2).argmax(1) / 10, rates[:, 0], 0.01)
    assert recipe("vital_signs", tmp_path, "--cells", "RotationStack", "--seeds", 1)[2:] == [
        "training mean",
        "RotationStack",
    ]


def test_activity_on_noise(recipe, series):
    rows = recipe("activity", series, "--publish", series / "published")
    assert rows[2:] == ["most frequent class", "Keras", "model.tflite", "step.tflite", "step_int8.tflite"]


@pytest.mark.skipif(not shutil.which("cc"), reason="Needs a C compiler.")
def test_small_activity_on_noise(recipe, series):
    rows = recipe("small_activity", series, "--cells", "RotationStack(24)", "--seeds", 1)
    assert rows[2:] == ["most frequent class", "RotationStack(24)"]


def test_retraction_gap(recipe):
    assert recipe("retraction_gap", "--cells", "scoRNN")[2:] == ["scoRNN"] * 2


@pytest.fixture
def noise(tmp_path, rng):
    """A file like MNIST's."""
    images, labels = rng.integers(256, size=(96, 28, 28), dtype=np.uint8), rng.integers(10, size=96)
    np.savez(tmp_path / "noise.npz", x_train=images, y_train=labels, x_test=images[:8], y_test=labels[:8])
    return tmp_path / "noise.npz"


def test_rotation_mnist_on_noise(recipe, noise):
    assert recipe("rotation_mnist", noise)[2:] == ["most frequent digit", "RotationStack"]


def test_hope_on_noise(recipe, noise, tmp_path):
    networks = ["784-[200-1000]-10", "784-(200-1000)-10"]
    assert (
        recipe("hope_supervised", noise, "--networks", *networks, "--seeds", 1, "--publish", tmp_path / "p")[3:]
        == networks
    )
    assert recipe("hope_features", noise)[6::3] == ["HOPE-movMF", "1000"]


def test_cracks_on_noise(recipe, tmp_path, rng):
    for folder, count in ("train", 20), ("test/Negative", 2), ("test/Positive", 2):
        (tmp_path / folder).mkdir(parents=True)
        for number in range(count):
            keras.utils.save_img(tmp_path / folder / f"{number}.jpg", rng.normal(size=(227, 227, 3)))
    assert len(recipe("cracks", tmp_path)) == 16


def test_sleep_on_synthetic_nights(recipe, tmp_path):
    (tmp_path / "h.txt").write_text("W\nN1\nN2\nN3\nR\n" * 4)
    assert recipe("sleep_synthetic", tmp_path / "h.txt", tmp_path / "h.txt")[2:] == ["Keras", "float", "int8"]
    assert recipe("sleep", tmp_path / "synthetic-quick", "--cells", "pdRNN")[3:5] == ["boosted trees", "pdRNN"]


def test_voice_on_noise(recipe, tmp_path, rng):
    import soundfile

    lines = ["file,speaker,pathological,polyp,age,session"]
    for digit, speaker, index in np.ndindex(2, 3, 2):
        soundfile.write(tmp_path / (name := f"{digit}_{speaker}_{5 * index}.wav"), rng.normal(0, 0.1, 2000), 16000)
        lines.append(f"{name},{digit}{speaker},{digit},{digit},{30 + speaker},{index}")
    (tmp_path / "l.csv").write_text("\n".join(lines))
    assert recipe("voice", tmp_path / "l.csv", "--cells", "scoRNN")[-2:] == ["frames pooled, split 4:1", "by speaker"]
    assert recipe("spoken_digits", tmp_path, "--cells", "LSTM")[3::3] == ["LSTM", "220-[64-1024]-10"]
    assert recipe("digit_exports", tmp_path)[2:] == ["causal `MFCC`, `RotationStack(32)`, streaming"]


@pytest.mark.parametrize("task", ["permuted", "pixel"])
def test_mnist_on_noise(task, recipe, noise, tmp_path):
    publish = ["--publish", tmp_path / "published"] * (task == "permuted")
    rows = recipe("mnist", noise, "--task", task, "--cells", "pdRNN", "LSTM", *publish)
    assert rows[3:5] == ["pdRNN", "LSTM"]
    assert ("step_int8.tflite" in rows) == bool(publish)


def test_an_interrupted_run_resumes_to_the_same_result(recipe, tmp_path, monkeypatch):
    def history():
        recipe("adding", "--cells", "orRNN")
        (path,) = tmp_path.glob("adding-*/history.json")
        return path.parent, [row["loss"] for row in json.loads(path.read_text())]

    folder, expected = history()
    folder.rename(tmp_path / "first")
    real = ko.tasks.adding
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(ko.tasks, "adding", lambda count, length, seed: 1 / 0 if seed == 1 else real(count, length, seed))
        history()
    assert len(json.loads((folder / "history.json").read_text())) == 1
    assert history()[1] == pytest.approx(expected, 1e-5)


STORED = sorted(p for p in ROOT.glob("saved_models/*/*") if p.suffix in (".keras", ".tflite") or p.name == "serving")


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_stored_file_gives_its_recorded_output(path):
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    recorded = np.load(path.with_name("expected.npz"))
    inputs, expected = (
        {name.rpartition("/")[2]: array for name, array in recorded.items() if name.startswith(side)}
        for side in ("input", "output")
    )
    if path.suffix == ".keras":
        found = read_network(path)(inputs.get("input", inputs))
    elif path.is_dir():
        loaded = tf.saved_model.load(path / "1")
        found = loaded.signatures["serving_default"](**inputs)
    elif path.stem.startswith("step"):
        found = ko.export.StreamingRunner(path).run(inputs["input"])[:, -1]
    else:
        found = Interpreter(model_path=str(path)).get_signature_runner()(**inputs)
    assert_close(found, expected, 0.1 if path.stem.endswith(("int8", "dynamic")) else 2e-4)


@pytest.mark.parametrize("path", sorted(ROOT.glob("saved_models/*/settings.json")), ids=lambda path: path.parent.name)
def test_every_stored_folder_opens(path):
    settings = json.loads(path.read_text())
    name = settings.pop("application")
    kind = {"cracks": "Detector", "sleep": "Stager", "voice": "Classifier"}[name]
    loaded = getattr(getattr(ko.applications, name), kind).load(path.parent)
    assert settings.pop("format") == 1
    assert {name: getattr(loaded, name) for name in settings} == settings


def test_the_stored_models_stay_small():
    assert 0 < sum(path.stat().st_size for path in (ROOT / "saved_models").rglob("*")) < 15e6


def test_levelling_brings_quiet_and_loud_windows_close_and_keeps_gravity(rng):
    import series_best

    loud = rng.normal(size=(3, 128, 9)).astype("float32")
    levelled, quiet = series_best.levelled(loud), series_best.levelled(loud / 50)
    assert_close(quiet[..., :6], levelled[..., :6] / 50**0.15, 0.01)
    assert_close(levelled[..., 6:], loud[..., 6:])
