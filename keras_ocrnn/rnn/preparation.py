"""From an orthogonal cell's stored weights to its `StepWeights`, as one function with kernels."""

from typing import NamedTuple

from keras_ocrnn.native.function import Function, Pass, Runner, Tensors, Trace
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.matrix import Matrix, Stored
from keras_ocrnn.rnn.forgetting import Forgetting, Prepared


class Weights(NamedTuple):
    kernel: Tensor
    omega: Tensor
    base: Tensor
    bias: Tensor | None
    shifts: Tensor


class Preparation(Function[Weights]):
    """`Forgetting.apply` after `Matrix`. Its kernels build only the rows of W that feed back.

    The outputs are the fields of a `Prepared`, without an absent bias.
    """

    trained = "kernel", "omega", "bias", "shifts"

    def __init__(self, matrix: Matrix, forgetting: Forgetting) -> None:
        self._matrix = matrix
        self._forgetting = forgetting

    def portable(self, given: Weights) -> Tensors:
        (matrix,) = self._matrix.portable(Stored(given.omega, given.base))
        return [
            part for part in self._forgetting.apply(given.kernel, matrix, given.bias, given.shifts) if part is not None
        ]

    def _problem(self, given: Weights, rows: Tensor) -> tuple[object, ...]:
        return given.kernel, rows, given.bias, given.shifts, self._forgetting.constants, self._forgetting.memory

    def forward(self, runner: Runner, given: Weights, keep: bool) -> Pass:
        from keras_ocrnn.rnn.kernels.forgetting import FORWARD

        saved = self._matrix.first_rows(runner, Stored(given.omega, given.base), self._forgetting.sources)
        prepared = runner.run(FORWARD, *self._problem(given, rows=saved[0]))
        return Pass(prepared[:-1] if given.bias is None else prepared, saved)

    def backward(self, runner: Runner, trace: Trace[Weights]) -> dict[str, Tensor]:
        from keras_ocrnn.rnn.kernels.forgetting import BACKWARD, Gradients

        rows, *factors = trace.saved
        found = Gradients(*runner.run(BACKWARD, *self._problem(trace.given, rows), *Prepared(*trace.upstream)))
        return found._asdict() | {"omega": self._matrix.omega_gradient(runner, factors, found.matrix)}
