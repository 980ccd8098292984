"""The files that commands take, read without running any code from them."""

import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np


def read_model(path: Path) -> keras.Model:
    """A model from a `.keras` file."""
    with path.open("rb") as file:
        if path.suffix != ".keras" or not zipfile.is_zipfile(file):
            raise ValueError(f'{path} is not a whole `.keras` file. Write one with `model.save("model.keras")`.')
    try:
        return keras.saving.load_model(path.resolve(), compile=False, safe_mode=True)
    except (KeyError, TypeError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"Keras cannot load {path}. If the model has classes of your own, use it from Python. "
            f"Keras says: {str(error)[:300]}"
        ) from error


def read_arrays(path: Path) -> Any:
    """The array in a `.npy` file, or a dict of those in a `.npz` file that has several."""
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        arrays = {"": content} if isinstance(content, np.ndarray) else dict(content)
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is not a whole `.npy` or `.npz` file of numbers. Write one with `numpy.save`."
        ) from error
    return arrays.popitem()[1] if len(arrays) == 1 else arrays
