"""What a cell saves beside its weights, and how it reads what format 1 saved.

Format 1 has no `memory`: all its cells are lossless. A cell with a finite memory stores that number
beside its weights, because their meaning depends on it.
"""

from typing import Any, Protocol

import keras
import numpy as np

from keras_ocrnn.rnn.arguments import Memory

SEED_STATE = "seed_state"
MEMORY = "memory"


class Store(Protocol):
    """The part of a file that Keras hands to `save_own_variables` and `load_own_variables`."""

    def keys(self) -> list[str]: ...
    def __getitem__(self, key: str) -> np.ndarray: ...
    def __setitem__(self, key: str, value: object) -> None: ...


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of a cell or layer, with `memory` added if format 1 wrote it.

    A config without `update` comes from a subclass that writes its own, and says nothing of the format.
    """
    return {"memory": "lossless"} | config if "update" in config else config


def memory_in(store: Store) -> Memory:
    """The memory of the cell that saved these weights."""
    if MEMORY not in store.keys():  # noqa: SIM118
        return "lossless"
    memory = float(np.asarray(store[MEMORY]))
    return int(memory) if memory.is_integer() else memory


def save_extras(layer: keras.Layer, store: Store) -> None:
    """Adds the layer's `memory` and the state of its `seed_generator`."""
    # Keras leaves this out, and training would resume with the first dropout masks again.
    store[SEED_STATE] = layer.seed_generator.state
    if layer.memory != "lossless":
        store[MEMORY] = np.array(layer.memory, "float64")


def check_memory(layer: keras.Layer, store: Store) -> None:
    """Raises if the weights would mean something else under the layer's `memory`."""
    memory = memory_in(store)
    if store.keys() and memory != layer.memory:
        raise ValueError(
            f"These weights are those of a layer with `memory={memory!r}`, and '{layer.name}' has "
            f"`memory={layer.memory!r}`. Pass `memory={memory!r}` where you make the layer."
        )


def weights_in(store: Store) -> dict[str, np.ndarray]:
    """The entries that Keras itself wrote."""
    return {key: store[key] for key in store.keys() if key not in (SEED_STATE, MEMORY)}  # noqa: SIM118
