"""The record that a cell prepares from its weights, once per sequence."""

from collections.abc import Callable
from typing import NamedTuple

from keras_ocrnn.native.tensor import Tensor


class StepWeights(NamedTuple):
    """What `BaseCell.step` needs, in the recurrence's type.

    Attributes:
        kernel: `(features, units)`. Whoever runs the loop multiplies the input by it.
        matrix: `(sources, units)`. It multiplies the first `sources` units of the state: those that feed back.
        bias: `(units,)`, or `None` for a cell without one.
        activate: Takes `z` and `bias`, and returns what the state moves to.
        carry: `(units,)`, the factor on each unit's own last value in the new state. With `None`, the new
            state is what `activate` returns.
        inflow: `(units,)`, the factor on what `activate` returns. It goes with `carry`.
    """

    kernel: Tensor
    matrix: Tensor
    bias: Tensor | None
    activate: Callable[[Tensor, Tensor | None], Tensor]
    carry: Tensor | None = None
    inflow: Tensor | None = None


def is_method(function: object, owner: object, original: object) -> bool:
    """Whether `function` is `original`, bound to `owner`: neither overridden in a subclass nor replaced."""
    return getattr(function, "__func__", None) is original and getattr(function, "__self__", None) is owner
