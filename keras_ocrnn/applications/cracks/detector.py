"""Training a detector on good photographs, and scoring others with it."""

import dataclasses
import functools
import importlib.resources
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.applications import batch, scoped, splits
from keras_ocrnn.applications.cracks import images
from keras_ocrnn.applications.cracks.images import NODES, TILE
from keras_ocrnn.applications.cracks.model import TileScorer, as_model
from keras_ocrnn.applications.evaluation import Evaluation
from keras_ocrnn.applications.store import Stored
from spektral_ext import SuperpixelGraph, pad_graphs

MIN_TILES, MAX_TILES = 20, 8192  # To train on. Past the second, a sample of each photograph's tiles is used.
_BATCH = 32
_TAIL = 0.02  # The share of tiles that the law of extreme scores is fitted to.


class Finding(NamedTuple):
    """One photograph's result.

    Attributes:
        file: Its path.
        score: Above 1 for an anomaly; NaN if it could not be read.
        error: Why it could not be read, or `None`.
        heat_map: A Pillow image with the suspect superpixels in red, if that was asked for.
    """

    file: Path
    score: float
    error: str | None = None
    heat_map: Any = None

    @property
    def anomalous(self) -> bool:
        return self.score > 1


def _chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(items)
    while chunk := list(itertools.islice(items, size)):
        yield chunk


def _tiles(files: list[Path]) -> Iterator[tuple[int, Any, Any]]:
    """Each tile's file number, photograph and window. An unreadable file comes once, with its error."""
    for number, file in enumerate(files):
        try:
            image = images.read_image(file)
        except ValueError as error:
            yield number, error, None
        else:
            yield from ((number, image, window) for window in images.windows(*image.shape[:2]))


@dataclasses.dataclass
class Detector(Stored):
    """A trained detector. `Detector.load(folder)` reads one, and `Detector.pretrained()` gives ours.

    Attributes:
        model: From padded graphs `x` and `a` to each tile's `score` and its `nodes`' scores.
        threshold: The score above which a photograph of one tile is anomalous.
        growth: The threshold of a larger photograph is `threshold * tiles ** growth`.
        false_alarm_rate: The share of good photographs that these were set to flag.
    """

    application = "cracks"
    threshold: float
    growth: float
    false_alarm_rate: float

    @classmethod
    def pretrained(cls) -> Detector:
        """For concrete, photographed from about a metre."""
        return cls.load(str(importlib.resources.files("ocrnn_crack_detector")))

    def threshold_for(self, height: int, width: int) -> float:
        """The more tiles there are, the higher the worst of them scores by chance."""
        return self.threshold * (max(height / TILE, 1) * max(width / TILE, 1)) ** self.growth

    @functools.cached_property
    def _run(self) -> Any:
        specs = [tf.TensorSpec((None, NODES, 15)), tf.TensorSpec((None, NODES, NODES))]
        return tf.function(lambda x, a: self.model({"x": x, "a": a}), specs, autograph=False)

    def _scored(self, tiles: Iterable[tuple[int, Any, Any]]) -> Iterator[tuple[Any, ...]]:
        """The tiles with their label map, score and node scores added."""

        def work(chunk: list[Any]) -> list[Any]:
            graphs = [images.graph_of(image[window]) for _, image, window in chunk if window]
            outputs = self._run(*pad_graphs(graphs, NODES)) if graphs else {"score": (), "nodes": ()}
            results = zip(
                (g.labels for g in graphs), np.asarray(outputs["score"]), np.asarray(outputs["nodes"]), strict=True
            )
            return [(*tile, *(next(results) if tile[2] else (None,) * 3)) for tile in chunk]

        self._run.get_concrete_function()
        return itertools.chain.from_iterable(batch.in_parallel(work, _chunks(tiles, 8)))

    def score(self, paths: batch.Paths, heat_maps: bool = False, verbose: bool = False) -> Iterator[Finding]:
        """A `Finding` for each photograph in `paths`, files or folders, as soon as it is known."""
        files = batch.find_files(paths, images.SUFFIXES)
        grouped = itertools.groupby(self._scored(_tiles(files)), lambda tile: tile[0])
        for number, tiles in batch.progress(grouped, "scoring", verbose, len(files)):
            worst, heat = 0.0, None
            for _, image, window, labels, score, nodes in tiles:
                if window is None:
                    yield Finding(files[number], math.nan, str(image))
                    break
                limit = self.threshold_for(*image.shape[:2])
                worst = max(worst, float(score) / limit)
                if heat_maps:
                    heat = np.zeros(image.shape[:2], "float16") if heat is None else heat
                    heat[window] = np.maximum(heat[window], nodes[labels] / limit)
            else:
                yield Finding(files[number], worst, None, None if heat is None else images.overlay(image, heat))


def _compact(graph: SuperpixelGraph) -> tuple[np.ndarray, np.ndarray]:
    """The padded features, and the adjacency at one bit an entry."""
    x, a = pad_graphs([graph], NODES)
    return x[0], np.packbits(a[0] > 0, -1)


def _training_graphs(files: list[Path], seed: int, verbose: bool) -> tuple[np.ndarray, np.ndarray]:
    """Every other tile comes a second time, overexposed, since burnt-out highlights are no defect."""
    rng = np.random.default_rng(seed)

    def tiles() -> Iterator[np.ndarray]:
        for file in batch.progress(files[:MAX_TILES], "reading", verbose):
            image = images.read_image(file)
            windows = images.windows(*image.shape[:2])
            for index in rng.permutation(len(windows))[: math.ceil(MAX_TILES / len(files))]:
                tile = image[windows[index]]
                yield tile
                if tile.dtype == np.uint8 and rng.random() < 0.5:
                    yield np.minimum(tile * np.float32(rng.uniform(1.1, 1.5)), 255).astype("uint8")

    x, a = zip(*batch.in_parallel(lambda tile: _compact(images.graph_of(tile)), tiles(), 8), strict=True)
    return np.stack(x), np.stack(a)


def _fit_scorer(x: np.ndarray, bits: np.ndarray, steps: int, seed: int, verbose: bool) -> tuple[TileScorer, np.ndarray]:
    """The scorer, and its scores for these tiles."""

    def graphs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return x[rows], np.unpackbits(bits[rows], -1).astype("float32")

    def over_nodes(function: Any) -> np.ndarray:
        rows = np.random.default_rng(seed).permutation(len(x))[:2048]
        parts = np.array_split(rows, math.ceil(len(rows) / _BATCH))
        return np.concatenate([np.asarray(function(*graphs(part)))[bits[part].any(-1)] for part in parts])

    scorer, rng = TileScorer(name="scorer"), np.random.default_rng(seed)
    scorer.build([(None, NODES, 15), (None, NODES, NODES)])
    scorer.standardize(over_nodes(scorer.features))
    # A copy is trained, so that the optimiser's state stays out of the stored model.
    vgae = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(scorer.vgae))
    vgae.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(5e-3, steps)))
    for _ in batch.progress(range(steps), "training", verbose):
        features, a = graphs(rng.integers(len(x), size=_BATCH))
        vgae.train_on_batch([scorer.features(features, a), a])
    scorer.vgae.set_weights(vgae.get_weights())
    scorer.whiten(over_nodes(scorer.residuals))
    parts = np.array_split(np.arange(len(x)), math.ceil(len(x) / _BATCH))
    return scorer, np.concatenate([scorer(list(graphs(part)))[0] for part in parts])


def calibrate(scores: list[np.ndarray], tiles: np.ndarray, others: np.ndarray, rate: float) -> tuple[float, float]:
    """The threshold and its growth, from the tile scores and the size in tiles of held-out photographs.

    High scores are taken to follow a power law, whose exponent gives the growth; `others`, the scores
    of training tiles, help to fit it. The threshold is the conformal quantile of the photographs or,
    where they are too few for that, the power law's.
    """
    logs = np.sort(np.log(np.concatenate([*scores, others]) + 1e-6))[::-1]
    count = min(max(round(_TAIL * len(logs)), 10), len(logs) - 1)
    growth = float(np.mean(logs[:count] - logs[count]))
    worst = np.sort([found.max() for found in scores] / tiles**growth)[::-1]
    if rank := int(rate * (len(worst) + 1)):
        return float(worst[rank - 1]), growth
    return float(max(np.exp(logs[count]) * (count / len(logs) / rate) ** growth, worst[0])), growth


def train(
    paths: batch.Paths, false_alarm_rate: float = 0.01, steps: int | None = None, seed: int = 0, verbose: bool = False
) -> Detector:
    """Learns what is normal from half of the good photographs, and sets the threshold on the rest.

    Args:
        paths: Files or folders of photographs without defects: at least two, and 20 tiles in all.
        false_alarm_rate: The share of good photographs that may be flagged.
        steps: The number of training batches. Defaults to 1,000.
        seed: For the split and the weights.
        verbose: Whether to show progress.
    """
    steps = 1000 if steps is None else steps
    if not 0 < false_alarm_rate <= 0.5 or steps < 1:
        raise ValueError(
            "Expected a false-alarm rate above 0 and at most 0.5 (1% is 0.01), and at least one step. "
            f"Received: {false_alarm_rate=}, {steps=}"
        )
    files = batch.find_files(paths, images.SUFFIXES)
    shapes = list(batch.in_parallel(lambda file: images.read_image(file).shape[:2], files))
    counts = np.array([len(images.windows(*shape)) for shape in shapes])
    held = splits.hold_out(np.arange(len(files)), 0.5, seed)
    if len(files) < 2 or counts.sum() < MIN_TILES:
        raise ValueError(
            f"Training needs at least 2 photographs, and {MIN_TILES} tiles of {TILE} x {TILE} pixels. "
            f"Found {len(files)} and {counts.sum()}."
        )
    learned = [files[i] for i in np.random.default_rng(seed).permutation(np.flatnonzero(~held))]
    graphs = _training_graphs(learned, seed, verbose)
    with scoped.seeded(seed):
        scorer, others = _fit_scorer(*graphs, steps, seed, verbose)
    detector = Detector(as_model(scorer), 1.0, 0.0, false_alarm_rate)
    scored = itertools.groupby(detector._scored(_tiles(list(itertools.compress(files, held)))), lambda tile: tile[0])
    scored = batch.progress(scored, "calibrating", verbose, int(held.sum()))
    scores = [np.array([tile[4] for tile in tiles], float) for _, tiles in scored]
    sizes = np.maximum(np.array(shapes)[held] / TILE, 1).prod(1)
    detector.threshold, detector.growth = calibrate(scores, sizes, others, false_alarm_rate)
    if not detector.threshold > 1e-3:
        raise ValueError("These photographs are blank, so they show no normal variation to set a threshold by.")
    return detector


def evaluate(good: Iterable[Finding], defective: Iterable[Finding]) -> Evaluation:
    """Compares the findings of `Detector.score` with the truth. Unreadable files are left out."""
    sides = [[finding.score for finding in findings if not finding.error] for findings in (good, defective)]
    if not all(sides):
        raise ValueError("An evaluation needs at least one readable good and one readable defective photograph.")
    scores, truth = np.concatenate(sides), np.repeat([0, 1], list(map(len, sides)))
    return Evaluation(
        ("good", "defective"), truth, (scores > 1).astype(int), np.c_[-scores, scores], np.arange(len(truth))
    )
