"""Find cracks and other defects in photographs, having seen only sound surfaces."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_ocrnn.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    training, scoring, evaluating = (common.add_action(actions, run) for run in (train, score, evaluate))
    training.add_argument("good", type=Path, nargs="+", help="a folder of photographs without defects")
    training.add_argument("--out", type=Path, required=True, metavar="MODEL", help="a new folder for the detector")
    training.add_argument(
        "--false-alarm-rate",
        type=_share,
        default=0.01,
        help="the share of good photographs that may be flagged: 0.01 (the default) or 1%%",
    )
    common.add_training(training, recurrent=False)
    scoring.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="photographs, or folders of them")
    scoring.add_argument("--heatmaps", type=Path, metavar="FOLDER", help="draw where each photograph is suspect here")
    common.add_outputs(scoring, csv="write the table here, and not to standard output")
    evaluating.add_argument("good", type=Path, help="a folder of photographs without defects")
    evaluating.add_argument("defective", type=Path, help="a folder of photographs with defects")
    common.add_evaluation(evaluating)
    for action in scoring, evaluating:
        action.add_argument("--model", type=Path, help="a folder from `train` (default: our detector for concrete)")


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _detector(options: argparse.Namespace) -> Any:
    from keras_ocrnn.applications.cracks import Detector

    common.check_outputs(options)
    return Detector.load(options.model) if options.model else Detector.pretrained()


def train(options: argparse.Namespace) -> None:
    """Learn what a sound surface looks like."""
    from keras_ocrnn.applications import cracks

    common.check_outputs(options)
    cracks.train(options.good, options.false_alarm_rate, options.steps, options.seed, verbose=True).save(options.out)
    print(f"Wrote {options.out}, set to flag {options.false_alarm_rate * 100:g}% of good photographs.")


def score(options: argparse.Namespace) -> int:
    """Write file,score,anomalous for each photograph. A score above 1 is anomalous."""
    from keras_ocrnn.applications.batch import find_files
    from keras_ocrnn.applications.cracks.images import SUFFIXES
    from keras_ocrnn.files import check_free, new_output

    detector, failures = _detector(options), common.Failures()
    files, pictures = find_files(options.paths, SUFFIXES), {}
    if options.heatmaps:  # In the photographs' own folder structure, so that equal names stay apart.
        root = os.path.commonpath([os.path.abspath(file.parent) for file in files])
        pictures = {file: options.heatmaps / f"{os.path.relpath(file, root)}.png" for file in files}
    for picture in pictures.values():
        check_free(picture, options.overwrite)

    def rows() -> Iterator[tuple[str, float, int]]:
        for finding in failures.without(detector.score(files, bool(pictures), verbose=True)):
            if pictures:
                with new_output(pictures[finding.file], options.overwrite) as draft:
                    finding.heat_map.save(draft, compress_level=1)
            yield str(finding.file), finding.score, int(finding.anomalous)

    common.write_table(options, ("file", "score", "anomalous"), rows())
    return failures.status


def evaluate(options: argparse.Namespace) -> int:
    """Measure a detector on good and defective photographs."""
    from keras_ocrnn.applications import cracks

    detector, failures = _detector(options), common.Failures()
    sides = (failures.without(detector.score(folder, verbose=True)) for folder in (options.good, options.defective))
    common.report(options, cracks.evaluate(*sides), ("auc", "f1", "sensitivity", "specificity", "accuracy"))
    return failures.status
