"""Stage sleep from one EEG channel."""

import argparse
import sys
from pathlib import Path
from typing import Any

from keras_ocrnn.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    training, scoring, evaluating = (common.add_action(actions, run) for run in (train, score, evaluate))
    for action in training, evaluating:
        action.add_argument(
            "nights", type=Path, nargs="+", help="a folder of recordings and hypnograms, or of .npz files"
        )
        action.add_argument("--size", choices=("small", "thesis"), default="small")
        action.add_argument(
            "--causal", action="store_true", help="use earlier epochs only, so that the model can stream"
        )
        common.add_training(action)
    training.add_argument("--out", type=Path, required=True, metavar="MODEL", help="a new folder for the model")
    evaluating.add_argument("--folds", type=int, default=5)
    evaluating.add_argument(
        "--subjects",
        metavar="PATTERN",
        help="a regular expression that finds the subject in a path (default: as in Sleep-EDF, or the name up to _)",
    )
    common.add_evaluation(evaluating)
    scoring.add_argument("night", type=Path, help="an EDF, BDF or .npz file")
    scoring.add_argument("--model", type=Path, required=True, help="a folder from `train`")
    common.add_outputs(
        scoring,
        csv="write the table here, and not to standard output",
        plot="draw the hypnogram here: .png, .svg or .pdf",
        edf="write the stages here as EDF+ annotations",
        json="write the sleep statistics here",
    )
    for action in training, scoring, evaluating:
        action.add_argument("--channel", help="the EEG channel (default: the model's; else Fpz-Cz, or the only one)")


def _prepare(options: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    from keras_ocrnn.applications import sleep

    common.check_outputs(options)
    nights = sleep.read_nights(options.nights, options.channel, getattr(options, "subjects", None), verbose=True)
    epochs = sum(int((night.targets >= 0).sum()) for night in nights)
    print(f"{len(nights)} nights of {len({night.subject for night in nights})} subjects, {epochs:,} labelled epochs")
    return nights, {name: getattr(options, name) for name in ("cell", "size", "causal", "steps", "seed")}


def train(options: argparse.Namespace) -> None:
    """Train on scored nights."""
    from keras_ocrnn.applications import sleep

    nights, settings = _prepare(options)
    stager = sleep.train(nights, verbose=True, **settings)
    stager.save(options.out)
    print(f"Wrote {options.out}, with {stager.model.count_params():,} parameters.")


def score(options: argparse.Namespace) -> None:
    """Write the stage and its probabilities for each epoch of a night."""
    from keras_ocrnn.applications.sleep import Stager, staging

    common.check_outputs(options)
    if options.edf and options.edf.resolve() == options.night.resolve():
        raise ValueError(f"--edf would replace the recording {options.night} with annotations. Choose another path.")
    found = Stager.load(options.model).score(options.night, options.channel)
    common.write_table(options, staging.COLUMNS, found.rows())
    common.write_plot(options, found.plot)
    common.write_json(options, found.statistics())
    if options.edf:
        found.write_annotations(options.edf, options.overwrite)
    for name, value in found.statistics().items():
        text = "none" if value is None else f"{value:.1%}" if name == "sleep_efficiency" else f"{value:g} min"
        print(f"{name.replace('_', ' '):24}{text}", file=sys.stdout if options.csv else sys.stderr)


def evaluate(options: argparse.Namespace) -> None:
    """Cross-validate by subject."""
    from keras_ocrnn.applications import sleep

    nights, settings = _prepare(options)
    evaluation = sleep.cross_validate(nights, options.folds, verbose=True, **settings)
    common.report(options, evaluation, ("accuracy", "macro_f1", "kappa", "auc"))
