"""Finds the nested `for` loops that visit given places of several arrays together."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

_COUNTERS = "ijklmnop"


class Counter(NamedTuple):
    name: str
    rounds: int


def indented(lines: Iterable[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]


def wrapped(counters: Sequence[Counter], body: list[str]) -> list[str]:
    """`body` inside a loop for each counter. The two units of a plane are worth unrolling."""
    for depth, (name, rounds) in enumerate(reversed(counters)):
        hint = "UNROLLED " if (depth, rounds) == (0, 2) and len(counters) > 1 else ""
        body = [f"{hint}for (int {name} = 0; {name} < {rounds}; {name}++) {{", *indented(body), "}"]
    return body


def _runs(places: np.ndarray) -> Iterable[int]:
    """The lengths after which the step from one place to the next changes: of a row, a plane, and so on."""
    length = 1
    while len(places) > 1:
        steps = np.diff(places)
        run = int(np.argmax(steps != steps[0])) + 1 if (steps != steps[0]).any() else len(places)
        if len(places) % run:
            return
        length, places = length * run, places[::run]
        yield length


def _sum(terms: Iterable[tuple[str, int]], start: int) -> str:
    parts = [name if step == 1 else f"{abs(step)} * {name}" for name, step in terms if step > 0]
    parts += [str(start)] if start or not parts else []
    return " - ".join(
        [" + ".join(parts), *(name if step == -1 else f"{-step} * {name}" for name, step in terms if step < 0)]
    )


class Nest:
    """Loops that run once for each of the places.

    Args:
        patterns: For each array, the flat list of its places.
        table: Returns the name of a constant array with these numbers, for places that follow no rule.
        inner: A number of places that the innermost loops must cover exactly.
        prefix: Of the counters' names.

    Attributes:
        counters: From the outermost.
        outer, inner: The same, parted at `inner`.
    """

    def __init__(
        self, patterns: Sequence[np.ndarray], table: Callable[[np.ndarray], str], inner: int = 1, prefix: str = ""
    ) -> None:
        self._table, lengths = table, {1, inner, len(patterns[0])}
        for run in (run for places in patterns for run in _runs(places)):
            if len(lengths) <= len(_COUNTERS) and all(max(run, other) % min(run, other) == 0 for other in lengths):
                lengths.add(run)
        ordered = sorted(lengths, reverse=True)
        self._shape = [longer // shorter for longer, shorter in itertools.pairwise(ordered)]
        self.counters = [Counter(prefix + name, count) for name, count in zip(_COUNTERS, self._shape, strict=False)]
        self.outer, self.inner = self.counters[: ordered.index(inner)], self.counters[ordered.index(inner) :]

    def place(self, places: np.ndarray) -> str:
        """The C expression for an array's place in each round."""
        steps = [int(places[math.prod(self._shape[axis + 1 :])] - places[0]) for axis in range(len(self._shape))]
        regular = places[0] + sum(map(np.multiply, np.indices(self._shape, sparse=True), steps, strict=True))
        if np.array_equal(np.ravel(regular), places):
            return _sum([(c.name, step) for c, step in zip(self.counters, steps, strict=True)], int(places[0]))
        return f"{self._table(places)}[{self.place(np.arange(len(places)))}]"
