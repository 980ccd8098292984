"""Starts the `ocrnn` command.

Importing `keras_ocrnn` must register its layers with Keras, which takes seconds. So the package is
entered here without running its `__init__`, and that runs once the arguments have been parsed.
"""

import importlib.util
import sys


def main() -> int:
    spec = importlib.util.find_spec("keras_ocrnn")
    assert spec is not None
    assert spec.loader is not None
    package, loader = importlib.util.module_from_spec(spec), spec.loader
    sys.modules[spec.name] = package
    from keras_ocrnn.cli.main import launch

    return launch(lambda: loader.exec_module(package))


if __name__ == "__main__":
    sys.exit(main())
