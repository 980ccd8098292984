"""An image as a graph of superpixels."""

from typing import Any, NamedTuple

import numpy as np

from spektral_ext.slic import kernel, slic

MAX_SEGMENTS = 16384  # The adjacency is dense: 1 GB at this size.


class SuperpixelGraph(NamedTuple):
    """What `superpixel_graph` returns.

    Attributes:
        x: (nodes, 15): the mean, standard deviation, maximum, minimum and median, each for R, G and B.
        a: (nodes, nodes): 1 where two superpixels touch, by a side or a corner.
        labels: (height, width): the node of each pixel.
    """

    x: np.ndarray
    a: np.ndarray
    labels: np.ndarray


@kernel
def _median(values: np.ndarray, low: Any, high: Any) -> float:
    """By bisection on the value, since counting runs in vector registers and sorting does not."""
    half = len(values) // 2
    while low < high:  # Both stay among the values, around the one of rank `half`.
        pivot = np.float32((np.float64(low) + high) / 2)
        pivot = low if pivot == high else pivot
        count, below, above = 0, low, high
        for v in values:
            count += v <= pivot
            below = max(below, v if v <= pivot else low)
            above = min(above, high if v <= pivot else v)
        low, high = (low, below) if count > half else (above, high)
    count, below = 0, np.float32(-np.inf)
    for v in values:
        count += v < low
        below = max(below, v if v < low else np.float32(-np.inf))
    return (low + below) / 2 if count == half and len(values) % 2 == 0 else low


@kernel
def _describe(image: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    height, width = labels.shape
    sizes = np.bincount(labels.ravel())
    places, grouped = np.cumsum(sizes) - sizes, np.empty((3, labels.size), np.float32)
    x, a = np.empty((len(sizes), 5, 3), np.float32), np.zeros((len(sizes), len(sizes)), np.float32)
    for i in range(height):
        for j in range(width):
            k = labels[i, j]
            for c in range(3):
                grouped[c, places[k]] = image[i, j, c]
            places[k] += 1
            up, left, right = max(i - 1, 0), max(j - 1, 0), min(j + 1, width - 1)
            for other in labels[i, left], labels[up, left], labels[up, j], labels[up, right]:
                if other != k:
                    a[k, other] = a[other, k] = 1
    for k, end in enumerate(places):
        for c in range(3):
            values = grouped[c, end - sizes[k] : end]
            total, squares, low, high = 0.0, 0.0, values[0], values[0]
            for v in values:
                offset = np.float64(v) - values[0]
                total, squares, low, high = total + offset, squares + offset * offset, min(low, v), max(high, v)
            mean = total / sizes[k]
            x[k, 0, c], x[k, 1, c] = values[0] + mean, np.sqrt(max(squares / sizes[k] - mean * mean, 0))
            x[k, 2, c], x[k, 3, c], x[k, 4, c] = high, low, _median(values, low, high)
    return x.reshape(-1, 15), a


def superpixel_graph(image: Any, n_segments: int = 256, compactness: float = 10.0) -> SuperpixelGraph:
    """Cuts an image into SLIC superpixels, and describes each and its neighbours.

    Args:
        image: An RGB, RGBA or grey array. Unsigned integers are scaled to 0 to 1; alpha is ignored.
        n_segments: The most superpixels. There may be a few less.
        compactness: Higher values give squarer superpixels, lower ones follow colour more closely.

    Example:

    ```python
    x, a, labels = superpixel_graph(image)  # (nodes, 15), (nodes, nodes), (height, width)
    ```
    """
    image = np.asarray(image)
    if image.ndim not in (2, 3) or not image.size or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"Expected an image of shape (height, width) or (height, width, 3). Received {image.shape}.")
    if not (1 <= n_segments <= MAX_SEGMENTS and compactness > 0):
        raise ValueError(
            f"Expected `n_segments` from 1 to {MAX_SEGMENTS} and a positive `compactness`. "
            f"Received: n_segments={n_segments}, compactness={compactness}"
        )
    white = np.iinfo(image.dtype).max if image.dtype.kind == "u" else 1
    image = np.broadcast_to(np.atleast_3d(image)[..., :3], (*image.shape[:2], 3))
    image = np.divide(image, white, dtype="float32", order="C")
    if not np.isfinite(image).all():
        raise ValueError("The image holds NaN or infinity.")
    labels = slic(image, int(n_segments), compactness)
    x, a = _describe(image, labels)
    return SuperpixelGraph(x, a, labels)
