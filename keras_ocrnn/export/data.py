"""The input on which an export is calibrated and checked."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.report import Arrays, ExportError, Specs

# A generator or dataset that does not know its length may be endless, and is read up to these limits.
MAX_UNSIZED_SEQUENCES = 50_000
MAX_UNSIZED_NUMBERS = 2**26
_BATCH_ROWS, _BATCH_NUMBERS = 256, 2**18
_TRIAL_ROWS, _TRIAL_LENGTH = 3, 131
_STREAMS = 4


def rows_of(batch: Arrays) -> int:
    return len(next(iter(batch.values())))


def _numbers_in(batch: Arrays) -> int:
    return sum(array.size for array in batch.values())


def _named(batch: object, specs: Specs, may_lack_batch_axis: bool) -> Arrays:
    if isinstance(batch, tuple) and len(keras.tree.flatten(batch)) > len(specs):
        batch = batch[0]  # Drops the targets.
    if isinstance(batch, dict) and batch.keys() == specs.keys():
        batch = [batch[name] for name in specs]
    arrays, wanted = [np.asarray(part) for part in keras.tree.flatten(batch)], [spec.shape for spec in specs.values()]
    if may_lack_batch_axis and [array.ndim + 1 for array in arrays] == [shape.rank for shape in wanted]:
        arrays = [array[None] for array in arrays]
    shapes = [array.shape for array in arrays]
    if len(shapes) != len(wanted) or not all(
        found and shape[1:].is_compatible_with(found[1:]) and found[0] == shapes[0][0]
        for found, shape in zip(shapes, wanted, strict=True)
    ):
        expected = list(map(tuple, wanted))
        raise ExportError(f"Expected `representative_data` with shapes {expected}. Received shapes: {shapes}")
    return dict(zip(specs, arrays, strict=True))


def _has_length(source: Iterable[object]) -> bool:
    if isinstance(source, tf.data.Dataset):
        return bool(source.cardinality() >= 0)
    return hasattr(source, "__len__")


def _gathered(source: Iterable[object], specs: Specs) -> list[Arrays]:
    """The batches or single sequences of an iterable, joined where their shapes agree."""
    by_shape: dict[object, list[Arrays]] = collections.defaultdict(list)
    sequences, numbers, limited = 0, 0, not _has_length(source)
    for item in source:
        batch = _named(item, specs, may_lack_batch_axis=True)
        # A generator may fill the same array again.
        by_shape[tuple(array.shape[1:] for array in batch.values())].append({k: v.copy() for k, v in batch.items()})
        sequences, numbers = sequences + max(rows_of(batch), 1), numbers + _numbers_in(batch)
        if limited and (sequences >= MAX_UNSIZED_SEQUENCES or numbers >= MAX_UNSIZED_NUMBERS):
            break
    return [{name: np.concatenate([batch[name] for batch in alike]) for name in specs} for alike in by_shape.values()]


def _timed_inputs(specs: Specs) -> list[str]:
    """Those whose second axis is time: the input with the most axes, and others of its length."""
    widest = max((spec.shape for spec in specs.values()), key=lambda shape: shape.rank)

    def is_timed(spec: tf.TensorSpec) -> bool:
        if spec.shape.rank < 2 or spec.shape[1] != widest[1]:
            return False
        # Beside sequences, a vector of floats is as long as they are only by chance.
        return spec.shape.rank > 2 or widest.rank == 2 or widest[1] is None or not spec.dtype.is_floating

    return [name for name, spec in specs.items() if is_timed(spec)]


class Data:
    """Iterates over all sequences, in batches that the model takes.

    Attributes:
        timed: The inputs that have a time axis.
        length: The number of steps of the longest sequence.
        count: The number of sequences.
        is_random: Whether the sequences are noise, because the user gave none.
    """

    def __init__(self, groups: Sequence[Arrays], specs: Specs, is_random: bool = False) -> None:
        self._groups, self._specs, self.is_random = (
            [g for g in groups if rows_of(g) and _numbers_in(g)],
            specs,
            is_random,
        )
        if not self._groups:
            raise ExportError("`representative_data` must hold at least one sequence.")
        self._fixed_rows: int | None = next(iter(specs.values())).shape[0]
        self.timed = _timed_inputs(specs)
        self.length = max(group[self.timed[0]].shape[1] for group in self._groups) if self.timed else 1
        self.count = sum(map(rows_of, self._groups))

    @classmethod
    def read(cls, given: object, specs: Specs) -> Self:
        """From arrays, or from an iterable of batches or of single sequences, or a function that returns one."""
        given = given() if callable(given) else given
        one_per_input = isinstance(given, list | tuple) and len(given) == len(specs)
        arrays = one_per_input or isinstance(given, dict | str) or hasattr(given, "__array__")
        if isinstance(given, Iterable) and not arrays:
            data = cls(_gathered(given, specs), specs)
        else:
            data = cls([_named(given, specs, may_lack_batch_axis=False)], specs)
        for part, (name, spec) in itertools.product(data._parts(), specs.items()):
            if spec.dtype != tf.string and not (part[name].dtype.kind in "biuf" and np.isfinite(part[name]).all()):
                raise ExportError("`representative_data` must hold finite numbers, and it holds NaN, infinity or text.")
        return data

    @classmethod
    def random(cls, specs: Specs, tokens: bool) -> Self:
        """Values below 2, which are valid token ids too, with some all-zero steps for masks to act on."""
        rng, batch = np.random.default_rng(0), {}
        for name, spec in specs.items():
            if spec.dtype == tf.string:
                raise ExportError(f"Input `{name}` is text. Pass `representative_data` to check the export on.")
            shape = [size or (_TRIAL_LENGTH if axis else _TRIAL_ROWS) for axis, size in enumerate(spec.shape)]
            batch[name] = rng.uniform(0, 2 if tokens or not spec.dtype.is_floating else 1, shape)
            if len(shape) > 2:
                batch[name][1::2, 1::5] = 0
        return cls([batch], specs, is_random=True)

    def _parts(self) -> Iterator[Arrays]:
        for group in self._groups:
            affordable = _BATCH_NUMBERS * rows_of(group) // _numbers_in(group)
            rows = self._fixed_rows or int(np.clip(affordable, 1, _BATCH_ROWS))
            for start in range(0, rows_of(group), rows):
                yield {name: array[start : start + rows] for name, array in group.items()}

    def _as_batch(self, part: Arrays) -> Arrays:
        """In the inputs' types. Rows are repeated to fill a fixed batch."""
        rows = np.arange(self._fixed_rows or rows_of(part)) % rows_of(part)
        return {name: np.asarray(part[name][rows], spec.dtype.as_numpy_dtype) for name, spec in self._specs.items()}

    def __iter__(self) -> Iterator[Arrays]:
        return map(self._as_batch, self._parts())

    def __str__(self) -> str:
        return "random input, which stands in for `representative_data`" if self.is_random else "`representative_data`"

    def first(self, rows: int) -> Arrays:
        """A batch of the first few sequences."""
        return self._as_batch({name: array[:rows] for name, array in self._groups[0].items()})

    @functools.cached_property
    def _loudest_first(self) -> np.ndarray:
        signals = (part[self.timed[0]] for part in self._parts())
        power = [np.square(signal.reshape(len(signal), -1), dtype=float).mean(1) for signal in signals]
        return np.argsort(-np.concatenate(power), kind="stable")

    def streams(self, steps: int) -> Arrays:
        """A few streams of sequences laid end to end: from the loudest down, in the given order, and shuffled."""
        rng, starts = np.random.default_rng(0), np.cumsum([0, *map(rows_of, self._groups)])
        orders = [self._loudest_first, np.arange(self.count)]
        orders += [rng.permutation(self.count) for _ in range(_STREAMS - len(orders))]

        def stream(order: np.ndarray) -> Arrays:
            chosen: list[Arrays] = []
            indices, missing = itertools.cycle(order), steps
            while missing > 0:
                index = next(indices)
                group = np.searchsorted(starts, index, "right") - 1
                chosen.append({name: array[index - starts[group]] for name, array in self._groups[group].items()})
                missing -= len(chosen[-1][self.timed[0]])
            return chosen[0] | {name: np.concatenate([one[name] for one in chosen])[:steps] for name in self.timed}

        streams = [stream(order) for order in orders]
        return self._as_batch({name: np.stack([one[name] for one in streams]) for name in self._specs})

    def numbers_per_step(self) -> int:
        """In one batch of `streams`."""
        return _STREAMS * sum(math.prod(self._groups[0][name].shape[2:]) for name in self.timed)
