"""Cheaper ways to keep a state that is a record of the latest steps.

In the graph such a state is joined to the new steps, and the end of the result is the next state. Here the new steps
are written behind the state, which then moves down. Where only its sum is read, it is a ring and nothing moves.
"""

from collections.abc import Sequence

import numpy as np

from keras_ocrnn.export.c.builder import Builder
from keras_ocrnn.export.c.floating import OPERATIONS
from keras_ocrnn.export.c.program import FLOAT, INT8, INT16, INT32, Call, Member, Node, Reduce, Store, View
from keras_ocrnn.export.c.schedule import needed, readers_of


def _recalling_store(state: Node, following: View, readers: Sequence[Node]) -> Store | None:
    """The one that copies the state to the start of the joined steps, if the state is such a record."""
    joined, store = following.node, readers[0] if len(readers) == 1 else None
    if not (isinstance(store, Store) and store.target is joined and store.operands[0].is_whole_node):
        return None
    kept = np.arange(state.size)
    starts_it, ends_it = (
        np.array_equal(store.places, kept),
        np.array_equal(following.places.ravel(), kept + joined.size - state.size),
    )
    return store if starts_it and ends_it else None


def _is_sum_over_time(node: Node, joined: Node, new_numbers: int) -> bool:
    if not (
        isinstance(node, Reduce) and node.template == OPERATIONS["ADD"].template and joined.dtype in (FLOAT, INT16)
    ):
        return False
    by_channel = np.arange(joined.size).reshape(-1, node.size).T.ravel() if joined.size % node.size == 0 else ()
    return new_numbers % node.size == 0 and np.array_equal(node.operands[0].places, by_channel)


def _as_ring(builder: Builder, state: Node, joined: Node, total: Node) -> Call:
    """`joined` is left with the new steps alone, and the call that is returned takes the place of `total`."""
    width, earlier, in_floats = total.size, state.size, state.dtype == FLOAT
    state.dtype, state.size, joined.size = FLOAT if in_floats else INT8, joined.size, joined.size - earlier
    for store in joined.arrays:
        assert isinstance(store, Store)
        store.places = store.places - earlier
    sums = Member(dtype=total.dtype, size=2 * width, label=f"{state.label}_sums")
    oldest = Member(dtype=INT32, size=1, label=f"{state.label}_oldest")
    kernel, sizes = "slide" if in_floats else "slide_int", f"{state.size // width}, {width}, {joined.size // width}"
    call = Call(
        dtype=total.dtype,
        size=width,
        label=total.label,
        arrays=[state, sums, oldest, joined],
        home=sums,
        lines=[f"{kernel}({{0}}, {{1}}, {{2}}, {sizes}, {{3}});"],
    )
    # Its readers find the sums through it.
    builder.nodes.insert(builder.nodes.index(total), call)
    return call


def commit(builder: Builder, pairs: Sequence[tuple[Node, View]], outputs: Sequence[Node]) -> None:
    """Ends the program by giving each state its next value."""
    following = [values.node for _, values in pairs]
    readers = readers_of(needed(builder.nodes, [*outputs, *following]))
    others, last, moves = [], list(outputs), []
    for state, values in pairs:
        joined, store = values.node, _recalling_store(state, values, readers[state])
        if store is None or state in following or following.count(joined) > 1:
            others.append((state, values))
            continue
        joined.arrays.remove(store)
        new_numbers, reading = joined.size - state.size, readers[joined]
        if len(reading) == 1 and _is_sum_over_time(total := reading[0], joined, new_numbers):
            ring = _as_ring(builder, state, joined, total)
            total.operands, total.home = [], ring
            last.append(ring)
        else:
            moves.append((joined, f"memmove({{0}}, {{0}} + {new_numbers}, {state.size * state.dtype.itemsize});"))
            joined.home, state.size = state, joined.size
    # The other states may still read a record, so they go first.
    done = builder.commit(others, last)
    for joined, line in moves:
        done = builder.call([line], [joined, done])
