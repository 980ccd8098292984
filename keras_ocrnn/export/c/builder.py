"""Adds nodes to a program, whatever their numbers mean."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from keras_ocrnn.export.c.loops import Nest, wrapped
from keras_ocrnn.export.c.program import INT16, INT32, Buffer, Call, Constant, Map, Node, Reduce, Store, View


class Piece(NamedTuple):
    """A part of a tensor that is joined from several."""

    places: np.ndarray
    values: View


def table_of(places: np.ndarray) -> np.ndarray:
    return places.astype(INT16 if np.abs(places).max() < 2**15 else INT32)


def pointer(array: str, offset: object) -> str:
    return array if str(offset) == "0" else f"{array} + ({offset})" if " " in str(offset) else f"{array} + {offset}"


class Builder:
    """Collects nodes in an order in which they can run.

    Attributes:
        label: That of the nodes that are added next.
        nodes: Those of the block that is open.
    """

    def __init__(self) -> None:
        self.label, self.nodes = "model", list[Node]()
        self._constants: dict[object, Constant] = {}
        self._maps: dict[object, Map] = {}

    def add[Kind: Node](self, node: Kind) -> Kind:
        self.nodes.append(node)
        return node

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Node]]:
        """Collects the nodes of a loop's body, which nothing outside it may read."""
        outer, outer_maps = self.nodes, self._maps
        self.nodes, self._maps = [], {}
        yield self.nodes
        self.nodes, self._maps = outer, outer_maps

    def constant(self, values: ArrayLike, dtype: np.dtype | None = None) -> View:
        array = np.asarray(values, dtype)
        node = Constant(dtype=array.dtype, size=array.size, label=self.label, values=array.ravel())
        return self._constants.setdefault((array.dtype, array.tobytes()), node).view(*array.shape)

    def positions(self, count: int) -> View:
        """0, 1, ...."""
        return self.constant(np.arange(count), INT32)

    def map(self, template: str, dtype: np.dtype, *operands: View, arrays: Sequence[Node] = ()) -> View:
        """The operands are broadcast against each other. The same computation is added only once."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        flat = [View(operand.node, np.broadcast_to(operand.places, shape).ravel()) for operand in operands]
        key = (template, dtype, *arrays, *((operand.node, operand.places.tobytes()) for operand in flat))
        if key not in self._maps:
            size = flat[0].places.size
            node = Map(dtype=dtype, size=size, label=self.label, operands=flat, arrays=[*arrays], template=template)
            self._maps[key] = self.add(node)
        return self._maps[key].view(*shape)

    def copy(self, values: View) -> View:
        return self.map("{0}", values.node.dtype, values)._replace(fixed=values.fixed, peak=values.peak)

    def packed(self, values: View) -> View:
        """The same tensor, as the whole of an array."""
        if (constant := values.constant) is not None:
            return self.constant(constant)._replace(fixed=values.fixed)
        return values if values.is_whole_node else self.copy(values)

    def reduce(self, template: str, dtype: np.dtype, initial: float, values: View) -> View:
        """Over the last axis."""
        size, operands = values.places[..., 0].size, [values.reshape(-1)]
        node = Reduce(dtype=dtype, size=size, label=self.label, operands=operands, template=template, initial=initial)
        return self.add(node).view(*values.shape[:-1])

    def store(self, target: Node, piece: Piece) -> Store:
        size, operands = piece.places.size, [piece.values.reshape(-1)]
        return self.add(
            Store(
                dtype=target.dtype, size=size, label=self.label, operands=operands, target=target, places=piece.places
            )
        )

    def joined(self, pieces: Sequence[Piece]) -> View:
        """Flat. The pieces must have one type."""
        first = pieces[0].values
        buffer = Buffer(dtype=first.node.dtype, size=sum(piece.places.size for piece in pieces), label=self.label)
        buffer.arrays = [self.store(buffer, piece) for piece in pieces]
        return self.add(buffer).view(-1)._replace(fixed=first.fixed)

    def call(self, lines: list[str], arrays: Sequence[Node], dtype: np.dtype = INT32, size: int = 0) -> Call:
        return self.add(Call(dtype=dtype, size=size, label=self.label, arrays=[*arrays], lines=lines))

    def over_rows(
        self, calls: Callable[[str, str], list[str]], tables: Sequence[View], x: View, dtype: np.dtype, width: int
    ) -> View:
        """Runs kernels on each row along the last axis of `x`.

        Args:
            calls: From the pointers to a row and to its result, to statements. They have the tables as `{0}`, ....
            tables: Constants.
            x: A row that does not lie in one piece, such as a convolution's patch, is gathered first.
            dtype: That of the result.
            width: The length of its rows.
        """
        rows = x.places.reshape(-1, x.shape[-1])
        if np.ptp(rows - rows[:, :1], 0).any():
            return self.over_rows(calls, tables, self.copy(x), dtype, width)
        arrays, source = [*(table.node for table in tables), x.node], f"{{{len(tables)}}}"

        def named(node: Node) -> str:
            arrays.append(node)
            return f"{{{len(arrays) - 1}}}"

        def table(places: np.ndarray) -> str:
            return named(self.constant(table_of(places)).node)

        starts, results = rows.min(1), np.arange(len(rows)) * width
        nest, pattern, in_order = (
            Nest([starts, results], table, prefix="row_"),
            rows[0] - starts[0],
            np.arange(x.shape[-1]),
        )
        row, body = pointer(source, nest.place(starts)), []
        if not np.array_equal(pattern, in_order):
            patch = named(self.add(Buffer(dtype=x.node.dtype, size=len(pattern), label=self.label)))
            inner = Nest([pattern], table)
            line = f"{patch}[{inner.place(in_order)}] = ({row})[{inner.place(pattern)}];"
            row, body = patch, wrapped(inner.counters, [line])
        lines = wrapped(nest.counters, body + calls(row, pointer("{out}", nest.place(results))))
        return self.call(lines, arrays, dtype, len(rows) * width).view(*x.shape[:-1], width)

    def commit(self, pairs: Sequence[tuple[Node, View]], after: Sequence[Node] = ()) -> Call:
        """Overwrites each array with its next value, once all of those are computed and `after` has run."""
        lines, arrays = [], list[Node]()
        for target, values in pairs:
            source = values if isinstance(values.node, Map) and values.is_whole_node else self.copy(values)
            lines.append(f"memcpy({{{len(arrays)}}}, {{{len(arrays) + 1}}}, {target.size * target.dtype.itemsize});")
            arrays += [target, source.node]
        return self.call(lines, [*arrays, *after])
