"""A kernel that declares its arrays, so that any caller can check them, allocate them and run it without Python."""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, NoReturn

import numpy as np
from numba.extending import register_jitable

from keras_ocrnn.native import frames, stages
from keras_ocrnn.native.compiling import c_function, job, routine
from keras_ocrnn.native.frames import ADDRESS, COLUMNS, MAX_RANK, RANK, SHAPE, Axes, address_of, unpack, vector_at
from keras_ocrnn.native.recycling import recycled
from keras_ocrnn.native.simd import CACHE_LINE
from keras_ocrnn.native.tensor import Tensor

# The columns of `Plan.arrays`. From `_AXES` on, each is the place of a size among `Sizes`, or minus 1 minus a number.
_RANK, _ITEM_SIZE, _OPTIONAL, _ZEROED, _AXES = range(5)
MISFIT = -1
_LAYOUTS_KEPT = 64
type _Outline = tuple[int, ...] | float | None  # Of what is given: the shape of an array, or a number, or nothing.
_STAND_IN = 2**24 + 1  # For a size that is not known. No kernel takes a size this large from its weights.


class Plan(NamedTuple):
    """An operation, as compiled code sees it."""

    arrays: Annotated[np.ndarray, Axes("arrays columns", "int64")]
    given: int  # How many of the arrays are given. The results follow them, and then the scratch arrays.
    results: int
    sizes: int
    parts_per_worker: int
    measure: int  # The addresses of three C functions.
    prepare: int
    work: int


class Sizing(NamedTuple):
    """How the sizes that `Axes` name follow from what an operation is given."""

    names: Sequence[str]  # The first is the number of threads to work on.
    measure: Callable[[int, int], int]  # Takes the frame's address and one to `report` to. It is compiled.
    # Raises the error that explains a misfit, from arrays that have only the given shapes. An absent one is `None`.
    explain: Callable[[list[np.ndarray | None]], None] = lambda given: None


class Unknown(NamedTuple):
    """A size that a graph knows only when it runs: that of this axis of this given array."""

    array: int
    axis: int


@register_jitable
def part_count(workers: int, parts_per_worker: int) -> int:
    """Into how many parts each stage of a job is cut."""
    return workers * parts_per_worker if workers > 1 else 1


@routine
def report(address: int, sizes: tuple[int, ...]) -> int:
    for place in range(len(sizes)):
        vector_at(address, len(sizes), np.int64)[place] = sizes[place]
    return 0


@routine
def rank_of(plan: Plan, array: int) -> int:
    return plan.arrays[array, _RANK]


@routine
def _axis(array: np.ndarray, axis: int, sizes: np.ndarray) -> int:
    code = array[_AXES + axis]
    return sizes[code] if code >= 0 else -1 - code


@routine
def _byte_size(array: np.ndarray, row: np.ndarray) -> int:
    """From a row of `Plan.arrays` and that of a frame."""
    return row[SHAPE : SHAPE + row[RANK]].prod() * array[_ITEM_SIZE]


@job
def fit(plan_address: int, frame: np.ndarray, sizes: np.ndarray) -> int:
    """Checks the given arrays, and fills in `sizes` and the other shapes. Returns the bytes of scratch, or `MISFIT`."""
    plan, scratch = unpack(plan_address, Plan), 0
    for i in range(plan.given):
        if frame[i, RANK] != plan.arrays[i, _RANK]:
            return MISFIT
    frames.call(plan.measure, (address_of(frame), address_of(sizes)))
    for i in range(len(frame)):
        array, row, rank = plan.arrays[i], frame[i], plan.arrays[i, _RANK]
        if i < plan.given and array[_OPTIONAL] and not row[SHAPE : SHAPE + rank].any():
            continue
        for axis in range(rank):
            if i < plan.given and row[SHAPE + axis] != _axis(array, axis, sizes):
                return MISFIT
            row[RANK], row[SHAPE + axis] = rank, _axis(array, axis, sizes)
        if i >= plan.given + plan.results:
            row[ADDRESS] = scratch
            scratch += -(-_byte_size(array, row) // CACHE_LINE) * CACHE_LINE
    return scratch


@job
def post(plan_address: int, frame: np.ndarray, scratch: int, board: np.ndarray) -> None:
    """Lays the scratch arrays out from an address, and posts the job. The frame has the results' addresses."""
    plan = unpack(plan_address, Plan)
    for i in range(plan.given, len(frame)):
        if i >= plan.given + plan.results:
            frame[i, ADDRESS] += scratch
        if plan.arrays[i, _ZEROED]:
            vector_at(frame[i, ADDRESS], _byte_size(plan.arrays[i], frame[i]), np.uint8)[:] = 0
    stages.post(board, plan.prepare, plan.work, address_of(frame))


class _Layout(NamedTuple):
    """What follows from the shapes and the numbers that an operation is given."""

    frame: np.ndarray  # It has the addresses of the numbers, and none of an array.
    numbers: list[np.ndarray]
    array_rows: np.ndarray  # The frame's rows for the given arrays that are present, and then for the results.
    result_shapes: list[list[int]]
    scratch_bytes: int
    sizes: list[int]


class Operation:
    """A job of `stages`, which compiles when it is first used.

    Args:
        arrays: A record of three: what the job is given, its float32 results, and its scratch arrays.
        sizing: Gives the sizes of their axes.
        prepare: As for `stages.post`. The frame is that of `arrays`.
        work: Likewise. A job without it is done by `prepare` alone.
        parts_per_worker: With small parts, a thread that starts late costs little.
    """

    def __init__(
        self,
        arrays: type,
        sizing: Sizing,
        prepare: Callable[[int, int], int],
        work: Callable[[int, int, int, int, int], int] | None = None,
        parts_per_worker: int = 1,
    ) -> None:
        self.name = arrays.__name__
        self.given, self.results, self._scratch = map(frames.rows_of, typing.get_type_hints(arrays).values())
        self._sizing, self._steps, self._parts_per_worker = sizing, (prepare, work), parts_per_worker
        self._layout = functools.lru_cache(_LAYOUTS_KEPT)(self._lay_out)

    def _encode(self, axes: Axes) -> list[int]:
        codes = [-1 - int(size) if size.isdigit() else self._sizing.names.index(size) for size in axes.sizes.split()]
        facts = axes.rank, np.dtype(axes.dtype).itemsize, axes.optional, axes.zeroed
        return [*facts, *codes, *[0] * (MAX_RANK - axes.rank)]

    @functools.cached_property
    def plan(self) -> int:
        """The address of the frame of its `Plan`."""
        arrays = np.array([self._encode(axes) for axes in (*self.given, *self.results, *self._scratch)], np.int64)
        counts = len(self.given), len(self.results), len(self._sizing.names), self._parts_per_worker
        functions = [
            c_function(function).address if function else 0 for function in (self._sizing.measure, *self._steps)
        ]
        return frames.pinned([arrays, *counts, *functions])

    def filled(self, given: Sequence[object]) -> list[object]:
        """With an empty array, or a zero, in the place of each `None`."""
        pairs = zip(given, self.given, strict=True)
        return [np.zeros((0,) * axes.rank, axes.dtype) if value is None else value for value, axes in pairs]

    def refuse(self, frame: np.ndarray) -> NoReturn:
        """Raises the `ValueError` for a frame that does not `fit`."""
        shapes = [frames.shape_in(row) for row in frame[: len(self.given)]]
        stand_ins = [
            None if axes.optional and not any(shape) else np.broadcast_to(0, shape)
            for shape, axes in zip(shapes, self.given, strict=True)
        ]
        self._sizing.explain(stand_ins)
        raise ValueError(f"{self.name} was given arrays whose shapes do not fit together: {shapes}")

    def _lay_out(self, outline: tuple[_Outline, ...]) -> _Layout:
        """The layout's `scratch_bytes` may be `MISFIT`."""
        count = len(self.given)
        frame = np.zeros((count + len(self.results) + len(self._scratch), COLUMNS), np.int64)
        numbers, sizes = [], np.zeros(len(self._sizing.names), np.int64)
        for row, item, axes in zip(frame, outline, self.given, strict=False):
            if isinstance(item, tuple):
                row[RANK], row[SHAPE:][: len(item)] = len(item), item[:MAX_RANK]
            elif axes.rank:
                row[RANK] = axes.rank
            else:
                numbers.append(np.array(item or 0, axes.dtype))
                row[ADDRESS] = numbers[-1].ctypes.data
        scratch_bytes = fit(self.plan, frame, sizes)
        present = [row for row, item in enumerate(outline) if isinstance(item, tuple)]
        result_rows = range(count, count + len(self.results))
        shapes = [frames.shape_in(frame[row]) for row in result_rows]
        return _Layout(frame, numbers, np.array([*present, *result_rows]), shapes, scratch_bytes, sizes.tolist())

    def _checked_layout(self, outline: Sequence[_Outline]) -> _Layout:
        layout = self._layout(tuple(outline))
        if layout.scratch_bytes == MISFIT:
            self.refuse(layout.frame)
        return layout

    def result_shapes(self, given: Sequence[Tensor]) -> list[list[int | Unknown]]:
        """For a graph. Of a tensor it reads only the `shape`, which may have `None` in it."""
        present = [array for array, value in enumerate(given) if self.given[array].rank and value is not None]
        shapes = {array: list(given[array].shape) for array in present}
        unknowns = [Unknown(array, axis) for array in shapes for axis, size in enumerate(shapes[array]) if size is None]

        def outline(sizes: Sequence[int]) -> tuple[_Outline, ...]:
            for (array, axis), size in zip(unknowns, sizes, strict=True):
                shapes[array][axis] = size
            return tuple(tuple(shapes[array]) if array in shapes else value for array, value in enumerate(given))

        # The kernel's own sizing tells which of the unknown sizes the others must equal.
        stand_ins = {_STAND_IN + number: unknown for number, unknown in enumerate(unknowns)}
        names = [self.given[array].sizes.split()[axis] for array, axis in unknowns]
        known = {
            name: size
            for array, shape in shapes.items()
            for name, size in zip(self.given[array].sizes.split(), shape, strict=True)
            if size is not None
        }
        guesses = [known.get(name, stand_in) for name, stand_in in zip(names, stand_ins, strict=True)]
        sizes = dict(zip(self._sizing.names, self._layout(outline(guesses)).sizes, strict=True))
        layout = self._checked_layout(outline([int(name) if name.isdigit() else sizes[name] for name in names]))
        return [[stand_ins.get(size, size) for size in shape] for shape in layout.result_shapes]

    def __call__(
        self, *given: Tensor, team: Callable[[np.ndarray, int, object], None] = stages.run
    ) -> list[np.ndarray]:
        """Runs it from Python, on arrays, numbers and `None`. `team` finds the threads, as `stages.run` does."""
        arrays: list[np.ndarray] = []
        outline: list[_Outline] = []
        for value, axes in zip(given, self.given, strict=True):
            if axes.sizes and value is not None:
                arrays.append(np.asarray(value, axes.dtype, "C"))
                outline.append(arrays[-1].shape)
            else:
                outline.append(value)
        layout = self._checked_layout(outline)
        results, scratch = [recycled(*shape) for shape in layout.result_shapes], recycled(layout.scratch_bytes // 4)
        frame, workers = layout.frame.copy(), layout.sizes[0]
        frame[layout.array_rows, ADDRESS] = [array.ctypes.data for array in (*arrays, *results)]
        board = np.zeros(stages.HEADER + part_count(workers, self._parts_per_worker), np.int64)
        post(self.plan, frame, scratch.ctypes.data, board)
        team(board, workers, (layout, frame, arrays, results, scratch))
        return results
