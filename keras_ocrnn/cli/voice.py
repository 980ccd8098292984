"""Classify recordings of a voice. A research tool, not a diagnosis."""

import argparse
from pathlib import Path
from typing import Any

from keras_ocrnn.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    training, scoring, evaluating = (common.add_action(actions, run) for run in (train, score, evaluate))
    for action in training, evaluating:
        action.add_argument("labels", type=Path, help="a CSV file, or a folder with one folder per class")
        for column in "file", "label", "speaker":
            action.add_argument(f"--{column}-column", default=column, metavar="NAME", help=f"default: {column}")
        action.add_argument("--plain-mfcc", action="store_true", help="leave out the periodicity features")
        action.add_argument("--fmin", type=float, default=0.0, help="the lowest frequency to take in, in hertz")
        common.add_training(action)
    training.add_argument("--out", type=Path, required=True, metavar="MODEL", help="a new folder for the model")
    evaluating.add_argument("--folds", type=int, default=5)
    evaluating.add_argument(
        "--speakers", metavar="PATTERN", help="a regular expression that finds the speaker in a path"
    )
    common.add_evaluation(evaluating)
    scoring.add_argument("files", type=Path, nargs="+", metavar="FILE", help="recordings, or folders of them")
    scoring.add_argument("--model", type=Path, required=True, help="a folder from `train`")
    common.add_outputs(scoring, csv="write the table here, and not to standard output")


def _prepare(options: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    from keras_ocrnn.applications import voice

    common.check_outputs(options)
    columns = options.file_column, options.label_column, options.speaker_column
    clips = voice.read_labels(options.labels, *columns, getattr(options, "speakers", None))
    speakers = len({clip.speaker for clip in clips} - {None})
    print(f"{len(clips):,} recordings" + f" of {speakers:,} speakers" * bool(speakers))
    settings = {name: getattr(options, name) for name in ("cell", "fmin", "steps", "seed")}
    return clips, settings | {"periodicity": not options.plain_mfcc, "verbose": True}


def train(options: argparse.Namespace) -> None:
    """Train on labelled recordings."""
    from keras_ocrnn.applications import voice

    clips, settings = _prepare(options)
    classifier = voice.train(clips, **settings)
    classifier.save(options.out)
    print(f"Wrote {options.out}: {', '.join(classifier.classes)}, at {classifier.sample_rate} Hz.")


def score(options: argparse.Namespace) -> int:
    """Write each recording's likeliest class, and the probability of each class."""
    from keras_ocrnn.applications.voice import Classifier

    common.check_outputs(options)
    classifier, failures = Classifier.load(options.model), common.Failures()
    verdicts = failures.without(classifier.score(options.files, verbose=True))
    rows = ((str(verdict.file), verdict.label, *verdict.probabilities.tolist()) for verdict in verdicts)
    common.write_table(options, ("file", "label", *(f"p_{name}" for name in classifier.classes)), rows)
    return failures.status


def evaluate(options: argparse.Namespace) -> None:
    """Cross-validate by speaker."""
    from keras_ocrnn.applications import voice

    clips, settings = _prepare(options)
    evaluation = voice.cross_validate(clips, options.folds, **settings)
    if len(evaluation.classes) == 2:
        print(f"positive class: {evaluation.classes[1]}")
    common.report(options, evaluation, ("auc", "balanced_accuracy", "sensitivity", "specificity", "accuracy"), True)
