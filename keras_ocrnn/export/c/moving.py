"""TFLite's operators that only move numbers. Each runs here on the numbers' places, and so leaves no code behind."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from keras_ocrnn.export.c.builder import Piece
from keras_ocrnn.export.c.floating import Floating
from keras_ocrnn.export.c.program import FLOAT, View


class Unsupported(Exception):
    """An operator is used in a way that has no form in C."""


class Use(NamedTuple):
    """One operator of the graph. An optional input that it is not given is left out."""

    arithmetic: Floating
    inputs: list[View]
    options: schema.BuiltinOptions  # Of the operator's own class, or `None`.
    dtype: np.dtype  # That of its output.

    def known(self, place: int) -> np.ndarray:
        """An input that must be a constant."""
        if (value := self.inputs[place].constant) is None:
            raise Unsupported("a shape or a weight depends on the input")
        return value


type Rule = Callable[[Use], View | list[View]]


def rearranged(
    arithmetic: Floating, function: Callable[..., np.ndarray], sources: Sequence[View], filler: View | None = None
) -> View:
    """After a function that builds one array from the entries of several, and pads it with zeros for `filler`."""
    zero = arithmetic.builder.constant(0, FLOAT if sources[0].is_real else sources[0].node.dtype)
    sources = [(filler or zero).reshape(), *sources]
    starts = np.cumsum([0, *(source.places.size for source in sources)])
    numbered = [np.arange(x.places.size).reshape(x.shape) + start for x, start in zip(sources, starts, strict=False)]
    result = np.asarray(function(*numbered[1:]))
    owners, pieces = np.searchsorted(starts, result.ravel(), "right") - 1, []
    for owner in np.unique(owners):
        places, source = np.flatnonzero(owners == owner), sources[owner]
        pieces.append(
            Piece(places, source._replace(places=source.places.ravel()[result.ravel()[places] - starts[owner]]))
        )
    if len(pieces) == 1:
        return pieces[0].values.reshape(*result.shape)
    if all(piece.values.constant is not None for piece in pieces):
        values = np.zeros(result.size, zero.node.dtype)
        for places, part in pieces:
            values[places] = part.constant
        return arithmetic.builder.constant(values.reshape(result.shape))
    peak = max((source.peak for source in sources if source.peak is not None), default=None)
    return arithmetic.joined(pieces).reshape(*result.shape)._replace(peak=peak)


def _on_first_input(function: Callable[..., np.ndarray]) -> Callable[[Use], View]:
    """For a function of that input and of the other inputs' values."""

    def rule(use: Use) -> View:
        others = map(use.known, range(1, len(use.inputs)))
        return rearranged(use.arithmetic, lambda x: function(x, *others), use.inputs[:1])

    return rule


def _strided_slice(use: Use) -> View:
    kinds = {"begin": "begin", "end": "end", "ellipsis": "ellipsis", "new_axis": "newAxis", "shrink_axis": "shrinkAxis"}
    masks = {f"{name}_mask": getattr(use.options, f"{field}Mask") for name, field in kinds.items()}
    return _on_first_input(functools.partial(tf.strided_slice, **masks))(use)


def _split(x: View, parts: int | np.ndarray, axis: np.ndarray) -> list[View]:
    return [x._replace(places=part.numpy()) for part in tf.split(x.places, parts, axis.item())]


def _mirror_pad(use: Use) -> View:
    mode = "reflect" if use.options.mode == schema.MirrorPadMode.REFLECT else "symmetric"
    return use.inputs[0].moved(lambda places: np.pad(places, use.known(1), mode))  # type: ignore[call-overload]


def _gather(use: Use) -> View:
    (table, rows), axis, batch_axes = use.inputs, use.options.axis % len(use.inputs[0].shape), use.options.batchDims
    if rows.constant is not None:
        return table.moved(lambda places: tf.gather(places, rows.constant, axis=axis, batch_dims=batch_axes))
    if any(size != 1 for size in table.shape[:batch_axes]):
        raise Unsupported("it has more than one batch")
    rows, table = rows.reshape(*rows.shape[batch_axes:]), table.moved(lambda places: np.moveaxis(places, axis, 0))
    axes = np.arange(len(rows.shape))
    return use.arithmetic.look_up(table, rows).moved(lambda places: np.moveaxis(places, axes, axes + axis))


RULES: dict[str, Rule] = {
    "RESHAPE": _on_first_input(np.reshape),
    "EXPAND_DIMS": _on_first_input(lambda x, axis: np.expand_dims(x, axis.item())),
    "SQUEEZE": lambda use: use.inputs[0].moved(lambda x: tf.squeeze(x, list(use.options.squeezeDims or ()))),
    "TRANSPOSE": _on_first_input(np.transpose),
    "REVERSE_V2": _on_first_input(tf.reverse),
    "TILE": _on_first_input(np.tile),
    "BROADCAST_TO": _on_first_input(np.broadcast_to),
    "SLICE": _on_first_input(tf.slice),
    "STRIDED_SLICE": _strided_slice,
    "SPACE_TO_BATCH_ND": _on_first_input(tf.space_to_batch),
    "BATCH_TO_SPACE_ND": _on_first_input(tf.batch_to_space),
    "PAD": _on_first_input(np.pad),
    "PADV2": lambda use: rearranged(use.arithmetic, lambda x: np.pad(x, use.known(1)), use.inputs[:1], use.inputs[2]),
    "MIRROR_PAD": _mirror_pad,
    "SPLIT": lambda use: _split(use.inputs[1], use.options.numSplits, use.known(0)),
    "SPLIT_V": lambda use: _split(use.inputs[0], use.known(1), use.known(2)),
    "UNPACK": lambda use: [
        use.inputs[0]._replace(places=np.asarray(part))
        for part in np.unstack(use.inputs[0].places, axis=use.options.axis)
    ],
    "PACK": lambda use: rearranged(use.arithmetic, lambda *parts: np.stack(parts, use.options.axis), use.inputs),
    "CONCATENATION": lambda use: rearranged(
        use.arithmetic, lambda *parts: np.concatenate(parts, use.options.axis), use.inputs
    ),
    "FILL": lambda use: use.inputs[1].moved(lambda places: np.broadcast_to(places, use.known(0))),
    "GATHER": _gather,
}
