"""Features of small image patches, averaged over regions."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ocrnn.hope.layers import positive_integer

_NUMBERS_AT_ONCE = 2**25  # Of patch features, before they are pooled.
_FLAT = 1e-5  # Contrast below this share of a patch's length is rounding.


def _normalize(patches: Any) -> Any:
    """Mean 0 and length 1. A patch of one colour becomes zero."""
    centred = patches - ops.mean(patches, -1, keepdims=True)
    square = ops.sum(centred * centred, -1, keepdims=True)
    lively = ops.cast(square > _FLAT**2 * ops.sum(patches * patches, -1, keepdims=True), patches.dtype)
    return centred * (lively * ops.rsqrt(square + 1e-24))


def sample_patches(images: Any, count: int, patch_size: int = 6, seed: int | None = None) -> np.ndarray:
    """`count` random patches as `PatchFeatures` shows them to its encoder, an array (count, size² x channels).

    Args:
        images: An array (images, height, width) or (images, height, width, channels).
        count: The number of patches. Some may be blank.
        patch_size: The side of a patch, in pixels.
        seed: For the choice of patches.
    """
    images = np.asarray(images)
    if images.ndim not in (3, 4) or not len(images) or min(images.shape[1:3]) < patch_size:
        raise ValueError(f"Expected images of at least {patch_size} x {patch_size}. Received shape {images.shape}.")
    windows = np.lib.stride_tricks.sliding_window_view(
        images.reshape(*images.shape[:3], -1), (patch_size, patch_size), (1, 2)
    )
    chosen = windows[tuple(np.random.default_rng(seed).integers(windows.shape[:3], size=(count, 3)).T)]
    patches = np.moveaxis(chosen, 1, -1).reshape(count, -1)
    return ops.convert_to_numpy(_normalize(ops.convert_to_tensor(patches, "float32")))


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class PatchFeatures(keras.Layer):
    """Encodes every patch of an image, and averages the features over each quadrant.

    Args:
        encoder: A layer from (patches, size² x channels) to (patches, features), such as a `HOPE`
            model fitted to `sample_patches`. Each patch comes with mean 0 and length 1.
        patch_size: The side of a patch, in pixels.
        grid: The regions per side; 2 gives quadrants.

    Call arguments:
        images: (batch, height, width) or (batch, height, width, channels), of a known size.

    Example:

    ```python
    hope = ko.HOPE(400, 20)
    hope.fit(ko.hope.sample_patches(images, 400_000), epochs=5)
    model = keras.Sequential([keras.Input((28, 28)), ko.PatchFeatures(hope)])
    features = model.predict(images)  # (images, 1600)
    ```
    """

    def __init__(self, encoder: keras.Layer, patch_size: int = 6, grid: int = 2, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32"} | kwargs)
        self.encoder = encoder
        self.patch_size, self.grid = positive_integer("patch_size", patch_size), positive_integer("grid", grid)

    def build(self, input_shape: Any) -> None:
        size, smallest = self.patch_size, self.patch_size + self.grid - 1
        if len(input_shape) not in (3, 4) or None in input_shape[1:] or min(input_shape[1:3]) < smallest:
            raise ValueError(
                f"Expected images of a known size, at least {smallest} x {smallest}. Received shape {input_shape}."
            )
        self.input_spec = keras.InputSpec(shape=(None, *input_shape[1:]))
        self._image = (*input_shape[1:], 1)[:3]
        self._numbers = size * size * self._image[2]
        self._features = self.encoder(keras.KerasTensor((None, self._numbers))).shape[-1]
        # Row r of this matrix averages the patches of region r. An odd middle row counts half to each side.
        sides = [np.repeat(np.eye(self.grid), n - size + 1, 1) for n in self._image[:2]]
        sides = [side.reshape(self.grid, -1, self.grid).mean(2) for side in sides]
        self._pooling = np.kron(*(side / side.sum(1, keepdims=True) for side in sides))

    def _encode(self, images: Any) -> Any:
        size, count = self.patch_size, self._pooling.shape[1]
        images = ops.reshape(ops.cast(images, self.compute_dtype), (-1, *self._image))
        rows = ops.concatenate([images[:, :, i : self._image[1] - size + 1 + i] for i in range(size)], -1)
        patches = ops.concatenate([rows[:, i : self._image[0] - size + 1 + i] for i in range(size)], -1)
        features = self.encoder(_normalize(ops.reshape(patches, (-1, self._numbers))))
        features = ops.reshape(features, (-1, count, self._features))
        pooled = ops.matmul(ops.convert_to_tensor(self._pooling, features.dtype), features)
        return ops.reshape(pooled, (-1, self.grid**2 * self._features))

    def call(self, images: Any) -> Any:
        total, step = images.shape[0], max(1, _NUMBERS_AT_ONCE // (self._pooling.shape[1] * self._features))
        if not isinstance(total, int) or total <= step:
            return self._encode(images)
        return ops.concatenate([self._encode(images[i : i + step]) for i in range(0, total, step)])

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return input_shape[0], self.grid**2 * self._features

    def get_config(self) -> dict[str, Any]:
        own = {"encoder": keras.layers.serialize(self.encoder), "patch_size": self.patch_size, "grid": self.grid}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> PatchFeatures:
        return cls(**config | {"encoder": keras.layers.deserialize(config["encoder"])})
