"""The entry point."""

import argparse
import sys
from collections.abc import Sequence

from keras_ocrnn.cli import demo, export, inspect


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ocrnn", description="Orthogonal RNNs for Keras, from training to a device.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in demo, export, inspect:
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2], help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ImportError, OSError, ValueError) as error:
        print(f"ocrnn: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
