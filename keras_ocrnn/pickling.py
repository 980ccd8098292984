"""Lets a pickled model with our layers load in a process that has not imported this package.

Keras pickles a model as the bytes of a `.keras` file, and imports no package but its own to read them.
So a worker of joblib or `multiprocessing` would not know our layers. Python's `copyreg` lets us put
the imports into the pickle. A model with nothing of ours in it is pickled just as Keras does it.
"""

import copyreg
import importlib
import re
from collections.abc import Callable, Iterator

import keras

# A class of ours has its module in a config, and a function only its registered name.
_OUR_NAMES = re.compile(r"'((?:keras_ocrnn|spektral_ext)[\w.]*)['>]")


def restore(modules: list[str], load: Callable[..., keras.Layer], *arguments: object) -> keras.Layer:
    """Pickles refer to this function by name."""
    for module in modules:
        importlib.import_module(module)
    return load(*arguments)


def _reduce(layer: keras.Layer) -> tuple[Callable[..., keras.Layer], tuple[object, ...]]:
    load, arguments = layer.__reduce__()
    modules = sorted(set(_OUR_NAMES.findall(repr(keras.saving.serialize_keras_object(layer)))))
    return (restore, (modules, load, *arguments)) if modules else (load, arguments)


def _descendants(kind: type[keras.Layer]) -> Iterator[type[keras.Layer]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _descendants(child)


def register() -> None:
    """Covers Keras's own classes that hold other layers. Unpickling a class of ours imports it anyway."""
    layers = keras.layers
    for holder in keras.Model, layers.Wrapper, layers.Bidirectional, layers.RNN, layers.StackedRNNCells:
        for kind in _descendants(holder):
            if kind.__module__.startswith("keras."):
                copyreg.pickle(kind, _reduce)
