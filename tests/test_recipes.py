"""Each recipe's quick mode, and the stored models."""

import json
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_close

import keras_ocrnn as ko

pytestmark = pytest.mark.tensorflow
ROOT = Path(__file__).parents[1]


@pytest.fixture
def recipe(tmp_path, monkeypatch, capsys):
    """Runs a recipe in quick mode, and returns the first cell of each table row it prints."""
    monkeypatch.syspath_prepend(ROOT / "models")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--quick", "--runs", str(tmp_path)])
        runpy.run_path(str(ROOT / "models" / f"{name}.py"), run_name="__main__")
        return [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines() if line.startswith("|")]

    return run


@pytest.mark.parametrize(("name", "figures"), [("copying", "146"), ("adding", "235")])
def test_synthetic_tasks(name, figures, recipe, tmp_path):
    assert recipe(name)[2:] == ["orRNN", "pdRNN", "scoRNN", "orRNN-coordinate", "pdRNN-coordinate", "LSTM"]
    assert sorted(path.name for path in tmp_path.glob("*.png")) == [f"figure-2.{n}.png" for n in figures]


def test_retraction_gap(recipe):
    assert recipe("retraction_gap", "--cells", "scoRNN")[2:] == ["scoRNN"] * 2


@pytest.mark.parametrize("task", ["permuted", "pixel"])
def test_mnist_on_noise(task, recipe, tmp_path, rng):
    images, labels = rng.integers(256, size=(96, 28, 28), dtype=np.uint8), rng.integers(10, size=96)
    np.savez(tmp_path / "noise.npz", x_train=images, y_train=labels, x_test=images[:8], y_test=labels[:8])
    publish = ["--publish", tmp_path / "published"] * (task == "permuted")
    rows = recipe("mnist", tmp_path / "noise.npz", "--task", task, "--cells", "pdRNN", "LSTM", *publish)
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


STORED = sorted(path for path in (ROOT / "saved_models").glob("*/*") if path.name not in ("README.md", "expected.npz"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_stored_file_gives_its_recorded_output(path):
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    x, expected = np.load(path.with_name("expected.npz")).values()
    if path.suffix == ".keras":
        found = keras.saving.load_model(path).predict(x, verbose=0)
    elif path.is_dir():
        loaded = tf.saved_model.load(path / "1")
        found = loaded.signatures["serving_default"](input=x)["output"]
    elif path.stem.startswith("step"):
        found = ko.export.StreamingRunner(path).run(x)[:, -1]
    else:
        found = Interpreter(model_path=str(path)).get_signature_runner()(input=x)["output"]
    assert_close(found, expected, 0.1 if path.stem.endswith(("int8", "dynamic")) else 2e-4)


def test_the_stored_models_stay_small():
    assert 0 < sum(path.stat().st_size for path in (ROOT / "saved_models").rglob("*")) < 15e6
