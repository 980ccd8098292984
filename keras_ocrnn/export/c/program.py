"""A step function as nodes, each of which is a flat array.

Shapes live in views. A reshape, a slice or a transposition is thus another view of the same node, and costs nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

FLOAT, INT32, INT16, INT8, BOOL = map(np.dtype, ("float32", "int32", "int16", "int8", "bool"))
C_TYPES = {FLOAT: "float", INT32: "int32_t", INT16: "int16_t", INT8: "int8_t", BOOL: "uint8_t"}
LAST_LABEL = "next_state"  # That of the nodes which end a step.


class Fixed(NamedTuple):
    """Integers that stand for `integer * 2 ** exponent`. On no input does that pass `bound` in magnitude."""

    exponent: int
    bound: float


class View(NamedTuple):
    """A tensor.

    Attributes:
        node: The array that has its numbers.
        places: In the tensor's shape, the place of each number in that array.
        fixed: For real numbers that are kept as integers, their format.
        peak: The largest magnitude that calibration saw, if it looked.
    """

    node: Node
    places: np.ndarray
    fixed: Fixed | None = None
    peak: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.places.shape

    @property
    def is_real(self) -> bool:
        return self.fixed is not None or self.node.dtype == FLOAT

    @property
    def is_whole_node(self) -> bool:
        """Whether it has all of the node's numbers, in their order."""
        return self.places.size == self.node.size and np.array_equal(self.places.ravel(), np.arange(self.node.size))

    @property
    def constant(self) -> np.ndarray | None:
        return np.asarray(self.node.values[self.places]) if isinstance(self.node, Constant) else None

    def moved(self, function: Callable[[np.ndarray], np.ndarray]) -> View:
        """After a function that only rearranges, picks or repeats the entries of an array."""
        return self._replace(places=np.asarray(function(self.places)))

    def reshape(self, *shape: int) -> View:
        return self._replace(places=self.places.reshape(shape))


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Node:
    """An array that the step computes.

    Attributes:
        label: An identifier that says which layer it belongs to.
        operands: What it reads entry by entry.
        arrays: What it reads through a pointer, or has to wait for.
        home: The node whose memory it takes over, if it has none of its own.
    """

    dtype: np.dtype
    size: int
    label: str
    operands: list[View] = dataclasses.field(default_factory=list)
    arrays: list[Node] = dataclasses.field(default_factory=list)
    home: Node | None = None

    def view(self, *shape: int) -> View:
        return View(self, np.arange(self.size).reshape(shape))

    def inputs(self) -> list[Node]:
        return [*(operand.node for operand in self.operands), *self.arrays, *([self.home] if self.home else [])]

    def memory(self) -> Node:
        return self.home.memory() if self.home else self


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Constant(Node):
    values: np.ndarray


class Port(Node):
    """An argument of the step function. Its label is its name."""


class Member(Node):
    """A part of the state, which outlasts the call. Its label is its name."""


class Buffer(Node):
    """Memory that others fill. It is complete once its `arrays` are."""


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Map(Node):
    """Each entry is `template`, with that entry of each operand as `{0}`, ..., and the arrays after them."""

    template: str


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Reduce(Node):
    """Each entry sums up a run of the operand's. `template` has the result so far as `{0}`, and the next as `{1}`."""

    template: str
    initial: float


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Store(Node):
    """Writes its operand to these `places` of `target`."""

    target: Node
    places: np.ndarray


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Call(Node):
    """Statements of their own, with the arrays as `{0}`, ..., and this node as `{out}`."""

    lines: list[str]


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class While(Node):
    """Runs the nodes of `body` until one of them breaks out. Its arrays are what they read from outside."""

    body: list[Node]


class Argument(NamedTuple):
    """An input or an output of the step function. Its shape lacks the batch."""

    name: str
    port: Port
    shape: tuple[int, ...]
    fixed: Fixed | None

    @property
    def scale(self) -> float | None:
        return 2.0**self.fixed.exponent if self.fixed else None


class Program(NamedTuple):
    """The nodes are in an order in which they can run, and the last one depends on all that matter."""

    inputs: list[Argument]
    outputs: list[Argument]
    nodes: list[Node]
