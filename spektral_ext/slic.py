"""SLIC, the thesis's Algorithm 4. The kernels release the GIL, so threads can share out images."""

from pathlib import Path

import numpy as np

import ocrnn_kernel_cache

_ITERATIONS = 5
_RGB_TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
_RGB_TO_XYZ = (_RGB_TO_XYZ / _RGB_TO_XYZ.sum(1, keepdims=True)).astype("float32")
_STEPS = 16383
_RAMP = np.linspace(0, 1, _STEPS + 1)
_LINEAR = np.where(_RAMP > 0.04045, ((_RAMP + 0.055) / 1.055) ** 2.4, _RAMP / 12.92).astype("float32")
_ROOT = np.where(_RAMP > 0.008856, np.cbrt(_RAMP), 7.787 * _RAMP + 16 / 116).astype("float32")

_SOURCES = ocrnn_kernel_cache.fingerprint([Path(__file__)])
kernel = ocrnn_kernel_cache.njit(_SOURCES, nogil=True, error_model="numpy", fastmath={"nnan", "nsz", "reassoc"})


@kernel
def _look_up(table: np.ndarray, value: float) -> float:
    return table[int(min(max(value, 0), 1) * _STEPS + 0.5)]


@kernel
def to_lab(image: np.ndarray, gain: float) -> np.ndarray:
    """CIELAB planes (3, height, width) of `gain * image`, an sRGB image with white at 1."""
    lab, m = np.empty((3, *image.shape[:2]), np.float32), _RGB_TO_XYZ
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            r = _look_up(_LINEAR, gain * image[i, j, 0])
            g = _look_up(_LINEAR, gain * image[i, j, 1])
            b = _look_up(_LINEAR, gain * image[i, j, 2])
            x = _look_up(_ROOT, m[0, 0] * r + m[0, 1] * g + m[0, 2] * b)
            y = _look_up(_ROOT, m[1, 0] * r + m[1, 1] * g + m[1, 2] * b)
            z = _look_up(_ROOT, m[2, 0] * r + m[2, 1] * g + m[2, 2] * b)
            lab[0, i, j], lab[1, i, j], lab[2, i, j] = 116 * y - 16, 500 * (x - y), 200 * (y - z)
    return lab


@kernel
def _cluster(lab: np.ndarray, rows: int, columns: int, compactness: float) -> np.ndarray:
    _, height, width = lab.shape
    tall, wide = height / rows, width / columns
    weight = np.float32(compactness**2 / (tall * wide))
    labels = np.empty((height, width), np.int32)
    for i in range(height):
        for j in range(width):
            labels[i, j] = i * rows // height * columns + j * columns // width
    nearest, xs = np.empty((height, width), np.float32), np.arange(width).astype(np.float32)
    for _ in range(_ITERATIONS):
        sums = np.zeros((rows * columns, 6))
        for i in range(height):
            for j in range(width):
                k = labels[i, j]
                sums[k, 0] += lab[0, i, j]
                sums[k, 1] += lab[1, i, j]
                sums[k, 2] += lab[2, i, j]
                sums[k, 3] += i
                sums[k, 4] += j
                sums[k, 5] += 1
        nearest[:] = np.inf
        for k in np.flatnonzero(sums[:, 5]):
            light, red, yellow, y, x = (sums[k, :5] / sums[k, 5]).astype(np.float32)
            left, right = max(int(x - wide), 0), min(int(x + wide) + 1, width)
            for i in range(max(int(y - tall), 0), min(int(y + tall) + 1, height)):
                # Slices that start at zero let the compiler use vector instructions.
                ls, rs, ys = lab[0, i, left:right], lab[1, i, left:right], lab[2, i, left:right]
                best, owners, places = nearest[i, left:right], labels[i, left:right], xs[left:right]
                across = (np.float32(i) - y) ** 2
                for j in range(right - left):
                    distance = (ls[j] - light) ** 2 + (rs[j] - red) ** 2 + (ys[j] - yellow) ** 2
                    distance += weight * (across + (places[j] - x) ** 2)
                    owners[j] = np.int32(k) if distance < best[j] else owners[j]
                    best[j] = min(distance, best[j])
    return labels


@kernel
def _root(parents: np.ndarray, p: int) -> int:
    while parents[p] != p:
        parents[p] = parents[parents[p]]
        p = parents[p]
    return p


@kernel
def _connect(labels: np.ndarray, count: int) -> np.ndarray:
    """Keeps each cluster's largest piece, and joins every other piece to the one before it in reading order."""
    width, flat = labels.shape[1], labels.ravel()
    parents = np.arange(flat.size)
    for i in range(labels.shape[0]):
        for j in range(width):
            p = i * width + j
            if j and flat[p - 1] == flat[p]:
                parents[p] = parents[p - 1]
            if i and flat[p - width] == flat[p]:
                one, other = _root(parents, p), _root(parents, p - width)
                parents[max(one, other)] = min(one, other)
    sizes, largest = np.zeros(flat.size, np.int32), np.zeros(count, np.int64)
    for p in range(flat.size):
        parents[p] = parents[parents[p]]
        sizes[parents[p]] += 1
    for p in np.flatnonzero(sizes):
        if flat[largest[flat[p]]] != flat[p] or sizes[p] > sizes[largest[flat[p]]]:
            largest[flat[p]] = p
    result, found = np.empty(flat.size, np.int32), 0
    for p in range(flat.size):
        if parents[p] != p:
            result[p] = result[parents[p]]
        elif p == 0 or (largest[flat[p]] == p and found < count):  # The first piece has none before it.
            result[p], found = found, found + 1
        else:
            result[p] = result[p - 1 if p % width else p - width]
    return result.reshape(labels.shape)


def slic(image: np.ndarray, segments: int, compactness: float) -> np.ndarray:
    """Labels 0, 1, ... of at most `segments` connected regions of a float32 RGB image.

    The image is first scaled to a fixed mean, so that the regions do not depend on exposure.
    """
    height, width = image.shape[:2]
    rows = int(np.clip(round((segments * height / width) ** 0.5), 1, min(height, segments)))
    columns = min(segments // rows, width)
    lab = to_lab(image, 0.5 / max(float(image.mean()), 1e-6))
    return _connect(_cluster(lab, rows, columns, float(compactness)), rows * columns)
