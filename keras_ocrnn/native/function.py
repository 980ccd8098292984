"""What a function with a tuned kernel declares, and what it may ask of a backend."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from keras_ocrnn.native.tensor import Tensor

if TYPE_CHECKING:
    from keras_ocrnn.native.operation import Operation

type Tensors = Sequence[Tensor]
type PullBack = Callable[[Tensors, Tensor], Sequence[Tensor | None]]


class Runner(Protocol):
    """Runs kernels on a backend's tensors."""

    def run(self, operation: Operation, *given: object) -> list[Tensor]:
        """The results of a CPU kernel for tensors, NumPy arrays and numbers. `None` stands for an absent array."""

    def threads(self) -> int:
        """How many cores a CPU kernel may use."""


class Pass(NamedTuple):
    """What a forward kernel returns."""

    outputs: Tensors
    saved: Tensors | None = ()  # For the backward kernel. With `None`, the forward one must run again to save it.


class Trace[Given](NamedTuple):
    """What a backward kernel works from."""

    given: Given
    saved: Tensors
    upstream: Tensors  # The gradient for each output.
    wanted: Collection[str]  # The fields of `given` whose gradients will be read.


class Function[Given: NamedTuple](abc.ABC):
    """A differentiable function of a record of tensors, both in `keras.ops` and as CPU kernels.

    Its methods may run long after the layer's call, so they must take every weight from the record. They import
    their kernels themselves, because loading Numba takes time.

    Attributes:
        trained: The fields of the record that have a gradient.
        expects_gradient: A hint for backends that cannot tell whether the forward kernel should save anything.
    """

    trained: ClassVar[tuple[str, ...]]
    expects_gradient = False

    @abc.abstractmethod
    def portable(self, given: Given) -> Tensors:
        """The outputs. Forward-mode derivatives and those of higher order always come from here."""

    @abc.abstractmethod
    def forward(self, runner: Runner, given: Given, keep: bool) -> Pass:
        """The outputs, and if `keep`, what `backward` needs."""

    def backward(self, runner: Runner, trace: Trace[Given]) -> Mapping[str, Tensor]:
        """The gradients by field. Unless this is overridden, they come from `portable`."""
        raise NotImplementedError


class Backend(Runner, Protocol):
    """A module of `native.backends`."""

    def serves(self, tensors: Tensors) -> bool:
        """Whether a kernel on these tensors will run on this process's CPU, and `use_path` allows it."""

    def differentiable(self, call: Call, tensors: Tensors) -> Tensors:
        """The outputs of the call's kernels, as one step for the backend's automatic differentiation."""

    def pull_back(self, function: Callable[[Tensors], Tensors], tensors: Tensors, upstream: Tensors) -> Tensors:
        """The gradient for each tensor, from that for each of the function's outputs."""

    def with_gradient(self, value: Callable[..., Tensor], pull_back: PullBack, tensors: Tensors) -> Tensor:
        """`value(*tensors)`, whose gradients are `pull_back(tensors, upstream)`."""

    def exact_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """`a @ b` without the 10-bit products (TF32) that GPUs may use for float32."""


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A `Function` as backends see it: of a list of tensors, without the absent ones.

    Attributes:
        record: The class of the function's record.
        fields: The names of the tensors.
    """

    backend: Backend
    function: Function
    record: type
    fields: Sequence[str]

    @property
    def trained(self) -> list[int]:
        """The places of the tensors that have a gradient."""
        return [place for place, field in enumerate(self.fields) if field in self.function.trained]

    def _given(self, tensors: Tensors) -> NamedTuple:
        absent = dict.fromkeys(self.record._fields)  # type: ignore[attr-defined]
        return self.record(**absent | dict(zip(self.fields, tensors, strict=True)))

    def portable(self, tensors: Tensors) -> Tensors:
        return list(self.function.portable(self._given(tensors)))

    def portable_in(self, tensors: Tensors, places: Sequence[int]) -> Callable[[Tensors], Tensors]:
        """`portable` as a function of the tensors at these places alone."""
        return lambda values: self.portable(replaced(tensors, places, values))

    def portable_backward(self, tensors: Tensors, upstream: Tensors, places: Sequence[int]) -> Tensors:
        return self.backend.pull_back(self.portable_in(tensors, places), [tensors[i] for i in places], upstream)

    def forward(self, tensors: Tensors, keep: bool) -> Pass:
        return self.function.forward(self.backend, self._given(tensors), keep)

    def backward(self, tensors: Tensors, saved: Tensors | None, upstream: Tensors, places: Sequence[int]) -> Tensors:
        """The gradients for the tensors at these places."""
        if type(self.function).backward is Function.backward:
            return self.portable_backward(tensors, upstream, places)
        if saved is None:
            saved = self.forward(tensors, keep=True).saved or ()
        wanted = [self.fields[place] for place in places]
        found = self.function.backward(self.backend, Trace(self._given(tensors), saved, upstream, wanted))
        return [found[name] for name in wanted]


def replaced[Item](items: Sequence[Item], places: Sequence[int], values: Sequence[Item]) -> list[Item]:
    """The items, with these values at these places."""
    new = dict(zip(places, values, strict=True))
    return [new.get(place, item) for place, item in enumerate(items)]
