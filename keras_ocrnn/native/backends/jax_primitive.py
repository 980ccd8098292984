"""A JAX primitive with two implementations, which chooses between them when it is compiled.

Only then does JAX know the platform, and whether the program is an export that must run without this package.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_ocrnn.native.function import Tensors, replaced
from keras_ocrnn.native.tensor import Tensor

type ListFunction = Callable[[Tensors], Tensors]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ways:
    """A function of a list of arrays.

    Attributes:
        results: The shape and type of each result.
        portable: What any platform can run. Batches and derivatives come from it too.
        tuned: What the CPU runs in this process.
        derivative: Takes the arrays, the places of those that move, and their tangents. Returns the results and
            their tangents.
        transposed: For a function that is linear in its last arrays. Takes the others and the results' cotangents.
    """

    results: Sequence[jax.ShapeDtypeStruct]
    portable: ListFunction
    tuned: ListFunction | None = None
    derivative: Callable[[Tensors, Sequence[int], Tensors], tuple[Tensors, Tensors]] | None = None
    transposed: Callable[[Tensors, Tensors], Tensors] | None = None

    def __call__(self, arrays: Tensors) -> Tensors:
        return _primitive.bind(*arrays, ways=self)


def _evaluate(*arrays: Tensor, ways: Ways) -> Tensors:
    return (ways.tuned or ways.portable)(arrays)


def _lower(context: mlir.LoweringRuleContext, *operands: object, ways: Ways) -> Sequence[object]:
    module = context.module_context
    # JAX does not publish `lowering_parameters`; tests/test_on_jax.py guards it.
    stays = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    chosen = ways.tuned if stays and ways.tuned else ways.portable
    return mlir.lower_fun(lambda *arrays: chosen(arrays))(context, *operands)


def _differentiate(arrays: Tensors, tangents: Tensors, *, ways: Ways) -> tuple[Tensors, Tensors]:
    places = [place for place, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    moving = [tangents[place] for place in places]
    if ways.derivative:
        return ways.derivative(arrays, places, moving)
    point = [arrays[place] for place in places]
    return jax.jvp(lambda values: ways.portable(replaced(arrays, places, values)), [point], [moving])


def _transpose(cotangents: Tensors, *arrays: Tensor, ways: Ways) -> Tensors:
    fixed = [array for array in arrays if not ad.is_undefined_primal(array)]
    assert ways.transposed
    return [None] * len(fixed) + list(ways.transposed(fixed, [ad.instantiate_zeros(value) for value in cotangents]))


def _batch(arrays: Tensors, axes: Sequence[int | None], *, ways: Ways) -> tuple[Tensors, list[int]]:
    results = jax.vmap(lambda *values: ways.portable(values), tuple(axes))(*arrays)
    return results, [0] * len(results)


_primitive = Primitive("keras_ocrnn")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *_, ways: [jax.core.ShapedArray(kind.shape, kind.dtype) for kind in ways.results])
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
