"""The options and the printing that the applications' commands share."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

Run = Callable[[argparse.Namespace], int | None]


def add_action(actions: Any, run: Run) -> argparse.ArgumentParser:
    """A subcommand, named and described by its function."""
    parser = actions.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_training(parser: argparse.ArgumentParser, recurrent: bool = True) -> None:
    if recurrent:
        parser.add_argument("--cell", default="orRNN", help="orRNN (the default), pdRNN, scoRNN or LSTM")
    parser.add_argument("--steps", type=int, help="the number of training batches")
    parser.add_argument("--seed", type=int, default=0)


def add_outputs(parser: argparse.ArgumentParser, **outputs: str) -> None:
    for name, meaning in outputs.items():
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=meaning)
    parser.add_argument("--overwrite", action="store_true", help="replace existing files")


def add_evaluation(parser: argparse.ArgumentParser) -> None:
    add_outputs(parser, json="write the scores here", plot="draw the confusion matrix and ROC here: .png, .svg or .pdf")


def check_outputs(options: argparse.Namespace) -> None:
    """Refuses before the work what would be refused after it."""
    from keras_ocrnn.files import check_free

    paths = [path for name in ("out", "csv", "json", "plot", "edf") if (path := getattr(options, name, None))]
    for path in paths:
        check_free(path, getattr(options, "overwrite", False))
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("Two outputs have the same path.")
    if getattr(options, "plot", None) and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot needs a name that ends in .png, .svg or .pdf. Received: {options.plot}")


def write_table(options: argparse.Namespace, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """To `--csv`, or else to standard output."""
    from keras_ocrnn.applications.tables import write_rows
    from keras_ocrnn.files import new_output

    with contextlib.ExitStack() as stack:
        file = sys.stdout
        if options.csv:
            draft = stack.enter_context(new_output(options.csv, options.overwrite))
            file = stack.enter_context(draft.open("w", encoding="utf-8", errors="backslashreplace", newline=""))
        write_rows(file, header, rows)


def write_plot(options: argparse.Namespace, draw: Callable[[], Any]) -> None:
    from keras_ocrnn.files import new_output

    if options.plot:
        with new_output(options.plot, options.overwrite) as draft:
            draw().savefig(draft)


def write_json(options: argparse.Namespace, content: Any) -> None:
    from keras_ocrnn.files import new_output

    if options.json:
        with new_output(options.json, options.overwrite) as draft:
            draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def report(options: argparse.Namespace, evaluation: Any, names: Sequence[str], intervals: bool = False) -> None:
    """Prints the scores of these names and the confusion matrix, and writes `--json` and `--plot`."""
    summary = evaluation.summary(intervals)
    for name in (name for name in (*names, "baseline_accuracy") if name in summary):
        interval = summary.get(f"{name}_interval")
        print(f"{name:18} {summary[name]:.4f}" + (" (95%: {:.3f} to {:.3f})".format(*interval) if interval else ""))
    width = max(8, *(len(name) + 2 for name in summary["classes"]))
    print("\n" + "".join(f"{cell:>{width}}" for cell in ("truth", *summary["classes"], "F1")))
    for name, row, f1 in zip(summary["classes"], summary["confusion"], summary["class_f1"], strict=True):
        print("".join(f"{cell:>{width}}" for cell in (name, *row, f"{f1:.3f}")))
    write_json(options, summary)
    write_plot(options, evaluation.plot)


class Failures:
    """Names each file that could not be scored, and remembers for the exit status that there was one."""

    def __init__(self) -> None:
        self.status = 0

    def without(self, results: Iterable[Any]) -> Iterable[Any]:
        for result in results:
            if result.error:
                print(f"ocrnn: {result.error}", file=sys.stderr)
                self.status = 1
            else:
                yield result
