"""The supervised layers: an orthogonal projection, then a mixture layer."""

import math
import numbers
from typing import Any

import keras
from keras import ops

from keras_ocrnn.hope.penalty import OrthogonalPenalty

_PARTS = {
    "activation": keras.activations,
    "projection_initializer": keras.initializers,
    "kernel_initializer": keras.initializers,
    "bias_initializer": keras.initializers,
    "projection_regularizer": keras.regularizers,
    "kernel_regularizer": keras.regularizers,
    "bias_regularizer": keras.regularizers,
    "kernel_constraint": keras.constraints,
    "bias_constraint": keras.constraints,
}


def positive_integer(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"Argument `{name}` must be a positive integer. Received: {name}={value!r}")
    return int(value)


def add_projection(layer: Any, shape: tuple[Any, ...], initializer: Any, regularizer: Any) -> Any:
    """A weight of `layer.projection_dim` vectors of `shape`, each of length 1."""
    if None in shape or math.prod(shape) < layer.projection_dim:
        raise ValueError(
            f"Layer '{layer.name}' needs at least `projection_dim`={layer.projection_dim} numbers in each input "
            f"vector, to have that many orthogonal directions. Received vectors of shape {shape}."
        )
    unit = keras.constraints.UnitNorm(list(range(len(shape))))
    return layer.add_weight(
        (*shape, layer.projection_dim),
        lambda shape, dtype: unit(initializer(shape, dtype)),
        regularizer=regularizer,
        constraint=unit,
        name="projection",
    )


class HOPELayer(keras.Layer):
    """What `HOPEDense` and `HOPEConv2D` share. A subclass gives `project` and `vector_shape`."""

    def __init__(
        self,
        width: int,
        projection_dim: int,
        activation: Any = "relu",
        use_bias: bool = True,
        projection_initializer: Any = "orthogonal",
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        projection_regularizer: Any = OrthogonalPenalty(),  # noqa: B008 (it holds no state)
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._width, self.use_bias = width, use_bias
        self.projection_dim = positive_integer("projection_dim", projection_dim)
        self.activation = keras.activations.get(activation)
        self.projection_initializer = keras.initializers.get(projection_initializer)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.projection_regularizer = keras.regularizers.get(projection_regularizer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)

    def vector_shape(self, input_shape: Any) -> tuple[Any, ...]:
        """The shape of one projection vector."""
        raise NotImplementedError

    def project(self, inputs: Any, vectors: Any) -> Any:
        """The inner products of `inputs` with each of `vectors`."""
        raise NotImplementedError

    def build(self, input_shape: Any) -> None:
        self.projection = add_projection(
            self, self.vector_shape(input_shape), self.projection_initializer, self.projection_regularizer
        )
        self.kernel = self.add_weight(
            (self.projection_dim, self._width),
            self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
            name="kernel",
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                (self._width,),
                self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
                name="bias",
            )

    def activate(self, z: Any) -> Any:
        return self.activation(z + self.bias if self.use_bias else z)

    def call(self, inputs: Any) -> Any:
        return self.activate(ops.matmul(self.project(inputs, self.projection), self.kernel))

    def _merge_into(self, kind: Any, **options: Any) -> Any:
        if not self.built:
            raise ValueError(f"Layer '{self.name}' has no weights to merge yet. Build or call it first.")
        kernel = self.projection.numpy() @ self.kernel.numpy()
        layer = kind(
            self._width, activation=self.activation, use_bias=self.use_bias, dtype=self.dtype_policy, **options
        )
        layer.build((None,) * (len(kernel.shape) - 1) + (kernel.shape[-2],))
        layer.set_weights([kernel, self.bias] if self.use_bias else [kernel])
        return layer

    def get_config(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in _PARTS}
        config = {name: part and _PARTS[name].serialize(part) for name, part in parts.items()}
        return super().get_config() | config | {"projection_dim": self.projection_dim, "use_bias": self.use_bias}


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class HOPEDense(HOPELayer):
    """`activation(x @ projection @ kernel + bias)`, where the projection's columns are orthonormal.

    Args:
        units: The size of the output.
        projection_dim: The number of projection vectors, at most the size of the input.
        activation: Defaults to `"relu"`, the mixture's threshold.
        **kwargs: Those of `keras.layers.Dense`, and `projection_initializer` (`"orthogonal"`) and
            `projection_regularizer` (`OrthogonalPenalty()`).

    Example:

    ```python
    layer = ko.HOPEDense(1000, 200)
    y = layer(np.ones((32, 784)))  # (32, 1000)
    dense = layer.to_dense()
    ```
    """

    def __init__(self, units: int, projection_dim: int, activation: Any = "relu", **kwargs: Any) -> None:
        super().__init__(positive_integer("units", units), projection_dim, activation, **kwargs)
        self.units, self.supports_masking = int(units), True

    def vector_shape(self, input_shape: Any) -> tuple[Any, ...]:
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})
        return (input_shape[-1],)

    def project(self, inputs: Any, vectors: Any) -> Any:
        return ops.matmul(inputs, vectors)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape[:-1], self.units)

    def to_dense(self) -> keras.layers.Dense:
        """A new, built `Dense` layer that gives the same outputs."""
        return self._merge_into(keras.layers.Dense)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units}


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class HOPEConv2D(HOPELayer):
    """`HOPEDense` on every window of an image whose channels come last.

    Args:
        filters: The number of output channels.
        kernel_size: The window, as for `keras.layers.Conv2D`.
        projection_dim: The number of projection vectors, at most the numbers in a window.
        strides: As for `Conv2D`.
        padding: As for `Conv2D`.
        dilation_rate: As for `Conv2D`.
        **kwargs: Those of `HOPEDense`.

    Example:

    ```python
    y = ko.HOPEConv2D(64, 5, projection_dim=12)(np.ones((8, 28, 28, 1)))  # (8, 24, 24, 64)
    ```
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Any,
        projection_dim: int,
        strides: Any = 1,
        padding: str = "valid",
        dilation_rate: Any = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(positive_integer("filters", filters), projection_dim, **kwargs)
        stock = keras.layers.Conv2D(filters, kernel_size, strides, padding, dilation_rate=dilation_rate)  # Checks them.
        self.filters, self.kernel_size = int(filters), stock.kernel_size
        self.strides, self.padding, self.dilation_rate = stock.strides, stock.padding, stock.dilation_rate

    def _geometry(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("strides", "padding", "dilation_rate")}

    def vector_shape(self, input_shape: Any) -> tuple[Any, ...]:
        self.input_spec = keras.InputSpec(ndim=4, axes={-1: input_shape[-1]})
        return (*self.kernel_size, input_shape[-1])

    def project(self, inputs: Any, vectors: Any) -> Any:
        return ops.conv(inputs, vectors, data_format="channels_last", **self._geometry())

    def to_conv2d(self) -> keras.layers.Conv2D:
        """A new, built `Conv2D` layer that gives the same outputs."""
        return self._merge_into(
            keras.layers.Conv2D, kernel_size=self.kernel_size, data_format="channels_last", **self._geometry()
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._geometry() | {"filters": self.filters, "kernel_size": self.kernel_size}
