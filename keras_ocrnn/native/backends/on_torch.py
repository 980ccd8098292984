"""Kernels on torch, which runs them on the tensors' own memory."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.autograd.function import FunctionCtx

from keras_ocrnn.native import choice
from keras_ocrnn.native.function import Call, PullBack, Tensors, replaced
from keras_ocrnn.native.tensor import Tensor

if TYPE_CHECKING:
    from keras_ocrnn.native.operation import Operation

threads = torch.get_num_threads


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is only its numbers: no subclass, no wrapper of a transformation, and no forward-mode tangent."""
    try:
        tensor.data_ptr()
    except RuntimeError:  # A wrapper has no memory of its own.
        return False
    is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    return not is_subclass and torch.autograd.forward_ad.unpack_dual(tensor).tangent is None


def serves(tensors: Tensors) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or choice.requested() == "portable":
        return False
    return all(tensor.is_cpu and _is_plain(tensor) for tensor in tensors)


def run(operation: Operation, *given: object) -> list[Tensor]:
    from keras_ocrnn.native.backends import torch_threads

    arrays = [value.numpy(force=True) if isinstance(value, torch.Tensor) else value for value in given]
    return [torch.from_numpy(array) for array in operation(*arrays, team=torch_threads.run)]


def pull_back(function: Callable[[Tensors], Tensors], tensors: Tensors, upstream: Tensors) -> Tensors:
    return torch.func.vjp(lambda values: list(function(values)), list(tensors))[1](list(upstream))[0]


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(context: FunctionCtx, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        found = call.forward(tensors, keep=True)
        context.call = call
        context.save_for_backward(*tensors, *(found.saved or ()))
        return tuple(found.outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(context: FunctionCtx, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, kept = context.call, context.saved_tensors
        tensors, saved = kept[: len(call.fields)], kept[len(call.fields) :]
        places = [place for place in call.trained if context.needs_input_grad[1 + place]]
        # Gradients are enabled here only if they will be differentiated in their turn.
        if torch.is_grad_enabled() or not all(map(_is_plain, upstream)):
            gradients = call.portable_backward(tensors, upstream, places)
        else:
            gradients = call.backward(tensors, saved, upstream, places)
        return None, *replaced([None] * len(tensors), places, gradients)


def differentiable(call: Call, tensors: Tensors) -> Tensors:
    if torch.is_grad_enabled() and any(tensors[place].requires_grad for place in call.trained):
        return _Kernels.apply(call, *tensors)
    return call.forward(tensors, keep=False).outputs


class _WithGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Callable[..., Tensor], pull_back: PullBack, *tensors: Tensor) -> Tensor:
        return value(*tensors)

    @staticmethod
    def setup_context(context: FunctionCtx, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        _, context.pull_back, *tensors = inputs
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors, output)

    @staticmethod
    def backward(context: FunctionCtx, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.pull_back(context.saved_tensors, upstream)

    @staticmethod
    def jvp(context: FunctionCtx, *tangents: Tensor) -> Tensor:
        """The transpose of the gradient."""
        *tensors, output = context.saved_tensors

        def along_tangents(upstream: Tensor) -> Tensor:
            pairs = zip(context.pull_back(tensors, upstream), tangents[2:], strict=True)
            return sum((gradient * tangent).sum() for gradient, tangent in pairs if gradient is not None)

        return torch.func.grad(along_tangents)(torch.zeros_like(output))


def with_gradient(value: Callable[..., Tensor], pull_back: PullBack, tensors: Tensors) -> Tensor:
    return _WithGradient.apply(value, pull_back, *tensors)


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """torch has only one switch for TF32 in the whole process. If that is on, the product is taken in float64."""
    if torch.backends.cuda.matmul.fp32_precision == "tf32" and b.dtype == torch.float32 and not b.is_mps:
        return (a.double() @ b.double()).float()
    return a @ b
