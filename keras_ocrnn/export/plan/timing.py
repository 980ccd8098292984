"""When a stream's values arrive.

A streaming file fills the same number of slots of each sequence at every call. The first slots may hold
nothing, because a layer has not seen enough input yet. Times are counted in slots of the file's input.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class Clock(NamedTuple):
    """The timing of a sequence.

    Attributes:
        period: The time from one of its steps to the next.
        lag: Slot `lag` holds the step that Keras numbers 0.
        length: How many steps Keras gives it for an input of the plan's nominal length.
        window: Likewise, for an input of one window. It is `None` if no window is known.
        zeros_before: Whether all slots before `lag` count as zeros. Only then can `lag` be negative.
    """

    period: Fraction
    lag: int
    length: int
    window: int | None
    zeros_before: bool = False

    def arrived(self, time: int) -> int:
        """How many of Keras's steps have been computed by then."""
        return math.floor(time / self.period) - self.lag

    def time_of(self, steps: int) -> Fraction:
        """When that many have been."""
        return (self.lag + steps) * self.period

    def delay(self, nominal_time: int) -> Fraction:
        """How long the sequence trails Keras's, which pads the end where a stream has to wait."""
        return (self.length - self.arrived(nominal_time)) * self.period


class Latest(NamedTuple):
    """The timing of a value that sums up the stream so far, and is computed once at each call.

    Attributes:
        ready: The time from which it means something.
        delay: As that of the sequence that it sums up.
        hop: What a call's length must be a multiple of.
    """

    ready: Fraction
    delay: Fraction
    hop: Fraction

    @classmethod
    def joined(cls, parts: Sequence[Latest]) -> Latest:
        """That of a value which is computed from these."""
        return cls(*map(max, zip(*parts, strict=True)))


# A value that does not depend on the stream has no timing.
type Timing = Clock | Latest | None
