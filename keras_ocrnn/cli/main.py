"""The entry point. The commands import the library only when they run, so that `--help` is quick."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence

from keras_ocrnn.cli import cracks, demo, export, inspect, sleep, voice


@contextlib.contextmanager
def _without_native_chatter() -> Iterator[None]:
    """TensorFlow and LiteRT log to descriptor 2 whatever their settings, so Python gets another meanwhile."""
    with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as real, tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            with contextlib.redirect_stderr(real):
                yield
        finally:
            os.dup2(real.fileno(), 2)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ocrnn", description="Orthogonal RNNs for Keras, from training to a device.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in demo, export, inspect, cracks, sleep, voice:
        name = command.__name__.rpartition(".")[2]
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def _run(options: argparse.Namespace) -> int:
    try:
        return options.run(options) or 0
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ImportError, OSError, ValueError) as error:
        print(f"ocrnn: {error}", file=sys.stderr)
    except MemoryError:
        print("ocrnn: there is not enough memory for this input.", file=sys.stderr)
    return 1


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command inside a program that has imported the library."""
    return _run(make_parser().parse_args(arguments))


def launch(import_library: Callable[[], None]) -> int:
    """Runs the process's own command line."""
    options = make_parser().parse_args()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        with _without_native_chatter():
            import_library()
            sys.modules["tensorflow"].get_logger().setLevel("ERROR")
            sys.modules["absl.logging"].set_verbosity("error")
            return _run(options)
    except KeyboardInterrupt:
        return 130
