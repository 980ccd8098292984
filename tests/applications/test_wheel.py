"""The command as a new user gets it: from a built wheel, outside the checkout."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder that the wheel is installed in."""
    folder = tmp_path_factory.mktemp("wheel")
    left_out = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=left_out)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, folder / "source"], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl")], check=True)
    return folder / "site"


@pytest.fixture
def start(installed, tmp_path):
    """Without `site`, the dependencies are found and the checkout's editable install is not."""

    def start(*arguments, flags=()):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(installed), sysconfig.get_path("purelib")])}
        command = [sys.executable, "-S", *flags, installed / "bin/ocrnn", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes)

    return start


def test_the_wheel(installed, start, tmp_path):
    """One test, so that the wheel is built once however the tests are shared out."""
    for package in "keras_ocrnn", "spektral_ext":
        assert all((installed / file.relative_to(ROOT)).exists() for file in (ROOT / package).rglob("*.py"))

    printed, imports = start("sleep", "train", "--help", flags=["-X", "importtime"]).communicate()
    assert "--causal" in printed
    assert "numpy" not in imports

    printed, errors = start("demo", "--out", "digits.tflite").communicate()
    accuracies = [float(re.search(rf"{name} +([\d.]+)%", printed)[1]) for name in ("Keras", "LiteRT")]
    assert accuracies[0] == accuracies[1] > 94
    assert f"{(tmp_path / 'digits.tflite').stat().st_size:,} bytes" in printed
    assert errors == ""

    (tmp_path / "good").mkdir()
    for number in range(20):
        Image.fromarray(np.random.default_rng(number).integers(140, 150, (227, 227), "uint8")).save(
            tmp_path / f"good/{number}.png"
        )
    assert re.fullmatch(
        r"file,score,anomalous\ngood/0.png,[\d.]+,0\n", start("cracks", "score", "good/0.png").communicate()[0]
    )

    training = start("cracks", "train", "good", "--out", "model", "--steps", "1000000")
    try:
        seen = ""
        while "training" not in seen and training.poll() is None:
            seen += training.stderr.read(1)
        time.sleep(0.1)
        training.send_signal(signal.SIGINT)
        assert "Traceback" not in training.communicate(timeout=60)[1]
    finally:
        training.kill()
    assert training.returncode == 130
    assert sorted(path.name for path in tmp_path.iterdir()) == ["digits.tflite", "good"]
