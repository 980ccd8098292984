"""Names the arrays that the statements use, and lets those share memory that are never needed together."""

import dataclasses
from collections.abc import Collection

import numpy as np

from keras_ocrnn.export.c.program import BOOL, FLOAT, INT8, INT16, INT32, Constant, Member, Node, Port

SCRATCH = {FLOAT: "floats", INT32: "ints", INT16: "shorts", INT8: "bytes", BOOL: "flags"}


@dataclasses.dataclass
class Lease:
    """A part of a scratch array, from one statement to another."""

    name: str
    first: int
    last: int
    offset: int = 0


class Memory:
    """Learns what is needed while the statements are written.

    Args:
        taken: Names that are in use.

    Attributes:
        statement: The number of the one that is being written.
        constants, members, ports, leases: What the statements so far have used.
    """

    def __init__(self, taken: Collection[str]) -> None:
        self._taken, self.statement = set(taken), 0
        self.constants: dict[Constant, str] = {}
        self._by_content: dict[tuple[np.dtype, bytes], Constant] = {}
        self.members: list[Member] = []
        self.ports: set[Port] = set()
        self.leases: dict[Node, Lease] = {}

    def _new_name(self, stem: str) -> str:
        name = next(name for number in range(1, len(self._taken) + 2) if (name := f"{stem}{number}") not in self._taken)
        self._taken.add(name)
        return name

    def name(self, node: Node) -> str:
        """Of a node's array, for the present statement."""
        node = node.memory()
        if isinstance(node, Port):
            self.ports.add(node)
            return node.label
        if isinstance(node, Member):
            self.members += [node] * (node not in self.members)
            return f"state->{node.label}"
        if isinstance(node, Constant):
            node = self._by_content.setdefault((node.dtype, node.values.tobytes()), node)
            if node not in self.constants:
                self.constants[node] = self._new_name(f"{node.label}_table")
            return self.constants[node]
        if node not in self.leases:
            self.leases[node] = Lease(self._new_name(f"{node.label}_out"), self.statement, self.statement)
        self.leases[node].last = self.statement
        return self.leases[node].name

    def repeat_from(self, start: int) -> None:
        """The statements since this one are a loop, whose every round needs what was there before it."""
        for lease in self.leases.values():
            if lease.first < start <= lease.last:
                lease.last = self.statement

    def place_leases(self) -> dict[np.dtype, int]:
        """Gives each the lowest free offset, from the largest down. Returns the length of each scratch array."""
        placed: list[tuple[Node, Lease]] = []
        lengths: dict[np.dtype, int] = {}
        for node, lease in sorted(self.leases.items(), key=lambda item: -item[0].size):
            for other, rival in sorted(placed, key=lambda item: item[1].offset):
                at_once = other.dtype == node.dtype and rival.first <= lease.last and lease.first <= rival.last
                if at_once and rival.offset < lease.offset + node.size:
                    lease.offset = max(lease.offset, rival.offset + other.size)
            placed.append((node, lease))
            lengths[node.dtype] = max(lengths.get(node.dtype, 0), lease.offset + node.size)
        return lengths
