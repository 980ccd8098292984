"""Synthetic defects, painted onto photographs of sound surfaces."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


def _line(size, width, rng):
    """The coverage, 0 to 1, of a wandering line across the image."""
    heading = rng.uniform(0, np.pi) + rng.normal(0, 0.5, 40)
    points = np.cumsum(np.c_[np.cos(heading), np.sin(heading)] * size / 28, 0)
    points += rng.uniform(0.3, 0.7, 2) * size - points[20]
    canvas = Image.new("L", (size * 2, size * 2))
    for start, end in zip(points * 2, points[1:] * 2, strict=False):
        ImageDraw.Draw(canvas).line([*start, *end], 255, max(1, round(2 * width * rng.uniform(0.6, 1.4))))
    return np.asarray(canvas.resize((size, size)).filter(ImageFilter.GaussianBlur(0.2 + width / 8)))[..., None] / 255


def _patch(size, rng):
    """A disc of 40 to 70 pixels across."""
    y, x = np.indices((size, size)) - rng.uniform(0.2, 0.8, (2, 1, 1)) * size
    return np.clip(rng.uniform(20, 35) - np.hypot(y, x), 0, 1)[..., None]


def paint(image, kind, rng):
    """A square 8-bit RGB image with one defect of a kind in `KINDS`."""
    size, x = len(image), image.astype(float)
    if kind in ("dark", "hairline"):
        x *= 1 - _line(size, rng.uniform(4, 14) if kind == "dark" else 1.5, rng) * rng.uniform(0.45, 0.75)
    elif kind == "bright":  # On a darker copy, since most of the concrete is too pale to get much brighter.
        x *= 110 / x.mean() * (1 + _line(size, rng.uniform(4, 14), rng) * rng.uniform(0.6, 1))
    elif kind == "coloured":  # At the same mean brightness.
        x *= 1 + _patch(size, rng) * 0.2 * np.cos(rng.uniform(0, 2 * np.pi) + np.arange(3) * 2 * np.pi / 3)
    else:  # Grain at the same mean colour.
        x *= 1 + _patch(size, rng) * rng.normal(0, 0.2, (size, size, 1))
    return np.clip(x, 0, 255).round().astype("uint8")


KINDS = ("dark", "hairline", "bright", "coloured", "texture")
