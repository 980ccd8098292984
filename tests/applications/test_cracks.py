"""Crack detection, on synthetic surfaces."""

import json

import defects
import numpy as np
import pytest
import scipy.ndimage
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import spektral_ext
from keras_ocrnn.applications import cracks
from keras_ocrnn.applications.cracks.detector import calibrate


def surface(seed, height=227, width=227):
    rng = np.random.default_rng(seed)
    grain = scipy.ndimage.gaussian_filter(rng.normal(0, rng.uniform(0.08, 0.12), (height, width)), 1)
    return (rng.uniform(110, 150) * np.array([1, 0.97, 0.9]) * (1 + grain[..., None])).round().astype("uint8")


def write(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def score(detector, path):
    (finding,) = detector.score(path)
    return finding.score


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cracks")
    for seed in range(8):
        write(folder / "good" / f"{seed}.bmp", surface(seed, 454, 681))
    cracks.train(folder / "good", steps=15).save(folder / "model")
    return folder / "model"


@pytest.fixture(scope="module")
def detector(model):
    return cracks.Detector.load(model)


def test_every_kind_of_defect_is_found_and_exposure_is_none(detector, tmp_path, rng):
    for kind in defects.KINDS:
        assert score(detector, write(tmp_path / "x.bmp", defects.paint(surface(50), kind, rng))) > 1, kind
    scores = [score(detector, write(tmp_path / "x.bmp", (surface(50) * g).astype("u1"))) for g in (1, 0.7, 1.3)]
    assert max(scores) < 1
    assert scores == pytest.approx([scores[0]] * 3, 0.1)


@pytest.mark.parametrize("tiles", [1, 200])
def test_the_false_alarm_rate_holds_per_photograph(tiles):
    """For tile scores with a power-law tail, on average over calibrations."""
    rng, rates = np.random.default_rng(0), []
    for _ in range(40):
        held, others = rng.random((1000, 1)) ** -0.15, rng.random(1500) ** -0.15
        threshold, growth = calibrate(list(held), np.ones(1000), others, 0.01)
        rates.append(1 - (1 - (threshold * tiles**growth) ** (-1 / 0.15)) ** tiles)
    assert 0.005 < np.mean(rates) < 0.02


def test_photographs_as_they_come(detector, tmp_path, rng):
    image = defects.paint(surface(51), "dark", rng)
    grey, exif = np.asarray(Image.fromarray(image).convert("L")), Image.Exif()
    exif[274] = 6
    expected, expected_grey = (score(detector, write(tmp_path / "x.png", x)) for x in (image, grey))
    assert score(detector, write(tmp_path / "x.TIF", image)) == expected
    assert score(detector, write(tmp_path / "x.png", np.rot90(image), exif=exif)) == expected
    assert score(detector, write(tmp_path / "x.png", Image.fromarray(image).convert("RGBA"))) == expected
    assert score(detector, write(tmp_path / "x.JPG", image, quality=95)) == pytest.approx(expected, 0.15)
    for name, deep in (
        ("x.png", grey * np.uint16(257)),
        ("x.tiff", grey * np.uint16(16)),
        ("x.tif", grey * np.float32(2)),
    ):
        assert score(detector, write(tmp_path / name, deep)) == pytest.approx(expected_grey, 0.02)
    assert score(detector, write(tmp_path / "x.png", surface(52, 60, 90))) < 1
    assert np.isfinite(score(detector, write(tmp_path / "x.png", image * 0)))


def test_what_is_transparent_is_no_defect(tmp_path):
    image = np.dstack([surface(0), np.full((227, 227), 255, "uint8")])
    image[:40] = 0
    found = cracks.read_image(write(tmp_path / "x.png", image))
    np.testing.assert_allclose(found[0, 0], image[40:, :, :3].mean((0, 1)), atol=3)


def test_scoring_names_bad_files_and_shows_the_crack(model, ocrnn, tmp_path, rng):
    large = surface(53, 400, 700)
    large[100:327, 450:677] = defects.paint(large[100:327, 450:677], "dark", rng)
    write(tmp_path / "in/a/x.png", large), write(tmp_path / "in/b/x.png", surface(54))
    write(tmp_path / "in/tiny.png", surface(0, 9, 9)), write(tmp_path / "in/.hidden/x.png", surface(0))
    (tmp_path / "in/cut.jpg").write_bytes(write(tmp_path / "whole.jpg", large).read_bytes()[:3000])
    (tmp_path / "in/notes.txt").write_text("stray")
    printed = ocrnn("cracks", "score", "in", "--model", model, "--csv", "o.csv", "--heatmaps", "maps", status=1)
    assert [name in printed.err for name in ("cut.jpg", "tiny.png", "notes")] == [True, True, False]
    rows = [line.split(",")[::2] for line in (tmp_path / "o.csv").read_text().splitlines()]
    assert rows == [["file", "anomalous"], ["in/a/x.png", "1"], ["in/b/x.png", "0"]]
    heat = np.asarray(Image.open(tmp_path / "maps/a/x.png.png")).astype(int)
    red = heat[..., 0] - heat[..., 1] > 120
    assert red[large[..., 0] < 0.6 * large[..., 0].mean()].mean() > 0.9
    assert red[:, :430].mean() < 0.01
    assert "exists" in ocrnn("cracks", "score", "in", "--model", model, "--csv", "o.csv", status=1).err


def test_the_bundled_detector_and_evaluate(ocrnn, tmp_path, rng):
    for seed in range(3):
        write(tmp_path / f"good/{seed}.png", surface(seed))
        write(tmp_path / f"bad/{seed}.png", defects.paint(surface(seed), "dark", rng))
    ocrnn("cracks", "evaluate", "good", "bad", "--json", "s.json", "--plot", "roc.png")
    assert json.loads((tmp_path / "s.json").read_text())["confusion"] == [[3, 0], [0, 3]]
    assert Image.open(tmp_path / "roc.png").width == 1000
    assert "20 tiles" in ocrnn("cracks", "train", "good", "--out", "m", status=1).err


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "x.jpg").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ValueError, match=r"x\.jpg.*larger than the limit"):
        cracks.read_image(tmp_path / "x.jpg")


def test_blank_photographs_train_nothing(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.png", np.full((48, 227 * 10), 128, "uint8"))
    with pytest.raises(ValueError, match="blank"):
        cracks.train(tmp_path, steps=1)


def test_the_exports_give_the_same_score(model, detector, ocrnn, tmp_path):
    ocrnn("export", model, "d.tflite"), ocrnn("export", model / "model.keras", "serving")
    x, a = spektral_ext.pad_graphs(list(cracks.tile_graphs(surface(55, 300, 227))), 256)
    found = Interpreter(model_path="d.tflite").get_signature_runner()(x=x, a=a)["score"].max()
    expected = score(detector, write(tmp_path / "x.png", surface(55, 300, 227)))
    assert found / detector.threshold_for(300, 227) == pytest.approx(expected, 1e-4)
