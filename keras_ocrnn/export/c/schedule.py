"""Decides which nodes share a loop. A value that stays within its loop needs no memory."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from keras_ocrnn.export.c.program import Map, Node, Store


def needed(nodes: Sequence[Node], roots: Iterable[Node]) -> list[Node]:
    """Those that the roots depend on, in their order."""
    wanted = set(roots)
    for node in reversed(nodes):
        if node in wanted:
            wanted.update(node.inputs())
    return [node for node in nodes if node in wanted]


def readers_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """A node that reads another twice is listed twice."""
    readers = collections.defaultdict(list)
    for node in nodes:
        for read in node.inputs():
            readers[read].append(node)
    return readers


class _Cone(NamedTuple):
    """What a node waits for: maps that can run in its loop, and nodes that have to run before."""

    members: set[Node]
    earlier: list[Node]


class Schedule:
    """The order of one block.

    Attributes:
        readers: Of each node.
        groups: Each is the nodes of one loop, or one node that is no loop's.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        nodes = needed(nodes, nodes[-1:])
        self.readers = readers_of(nodes)
        self._waiting = {node: place for place, node in enumerate(nodes)}
        for node in reversed(nodes):
            self._draw_in_operands(node)
        self.groups: list[list[Node]] = []
        for node in nodes:
            if not isinstance(node, Map):
                self._add(node)

    def _draw_in_operands(self, node: Node) -> None:
        """A map with one reader computes only the entries that it reads, and in its order. So they can share a loop."""
        for place, operand in enumerate(node.operands):
            source = operand.node
            is_own = isinstance(source, Map) and source in self._waiting and len(self.readers[source]) == 1
            if is_own and operand.places.size <= source.size:
                source.operands = [x._replace(places=x.places[operand.places]) for x in source.operands]
                source.size = operand.places.size
                node.operands[place] = operand._replace(places=np.arange(source.size))

    def _cone(self, node: Node, loop: set[Node]) -> _Cone:
        """Beyond the maps that are in this loop already."""
        cone, unvisited = _Cone({node}, []), [node]
        while unvisited:
            reader = unvisited.pop()
            cone.earlier.extend(array for array in reader.arrays if array in self._waiting)
            for operand in (operand for operand in reader.operands if operand.node in self._waiting):
                if not (isinstance(operand.node, Map) and operand.is_whole_node):
                    cone.earlier.append(operand.node)
                elif operand.node not in cone.members and operand.node not in loop:
                    cone.members.add(operand.node)
                    unvisited.append(operand.node)
        return cone

    def _add(self, node: Node) -> None:
        for earlier in self._cone(node, set()).earlier:
            if earlier in self._waiting:
                self._add(earlier)
        if node not in self._waiting:
            return
        loop = self._cone(node, set()).members
        # Later nodes that read the loop's values join it, if they wait for nothing else.
        unvisited = sorted(loop, key=self._waiting.__getitem__, reverse=True)
        while unvisited:
            member = unvisited.pop()
            for reader in self.readers[member] if isinstance(member, Map) else ():
                if (
                    isinstance(reader, Map | Store)
                    and reader not in loop
                    and not (cone := self._cone(reader, loop)).earlier
                ):
                    loop |= cone.members
                    unvisited += sorted(cone.members, key=self._waiting.__getitem__, reverse=True)
        self.groups.append(sorted(loop, key=self._waiting.pop))
