"""From a photograph to the graphs of its tiles, and from node scores back to a picture."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from keras_ocrnn.applications import scoped
from keras_ocrnn.files import PathLike
from spektral_ext import SuperpixelGraph, superpixel_graph

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
TILE, NODES = 227, 256
MIN_SIDE, MAX_PIXELS, MAX_BYTES = 48, 170_000_000, 2**30

Window = tuple[slice, slice]


def check_size(height: int, width: int) -> None:
    if min(height, width) < MIN_SIDE or height * width > MAX_PIXELS:
        raise ValueError(
            f"it has {width} x {height} pixels, and the limits are {MIN_SIDE} a side and {MAX_PIXELS:,} in all"
        )


def read_image(path: PathLike) -> np.ndarray:
    """The upright picture as (height, width, 3) or, if it has more than 8 bits of grey, (height, width).

    What is transparent takes the mean colour of the rest, since it shows nothing of the surface.
    """
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        with scoped.ignoring(category=Image.DecompressionBombWarning):  # `check_size` has the limit.
            opened = Image.open(path, formats=("JPEG", "PNG", "TIFF", "BMP", "WEBP"))
        with opened as file:
            check_size(file.height, file.width)
            ImageOps.exif_transpose(file, in_place=True)
            if file.mode[0] in "IF":
                grey = np.asarray(file)
                if not np.isfinite(grey).all() or grey.min() < 0:
                    raise ValueError("its pixels are negative or not finite")
                return grey if grey.dtype.kind == "u" else grey.astype("float32") / max(grey.max(), 1e-30)
            if not file.has_transparency_data:
                return np.asarray(file.convert("RGB"))
            layer = file.convert("RGBA")
            mean = layer.resize((1, 1), Image.Resampling.BOX).convert("RGB").convert("RGBA")
            return np.asarray(Image.alpha_composite(mean.resize(layer.size), layer).convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as a photograph: {error}") from error


def windows(height: int, width: int) -> list[Window]:
    """The fewest tiles that cover the picture, overlapping evenly."""
    starts = [np.linspace(0, max(n - TILE, 0), math.ceil(n / TILE)).astype(int) for n in (height, width)]
    return [(slice(top, top + TILE), slice(left, left + TILE)) for top in starts[0] for left in starts[1]]


def graph_of(tile: np.ndarray) -> SuperpixelGraph:
    """A smaller tile gets fewer superpixels of the usual size."""
    return superpixel_graph(tile, round(NODES * tile.shape[0] * tile.shape[1] / TILE**2))


def tile_graphs(image: np.ndarray) -> Iterator[SuperpixelGraph]:
    """The graph of each tile of 227 x 227 pixels, in reading order."""
    return (graph_of(image[window]) for window in windows(*image.shape[:2]))


def overlay(image: np.ndarray, heat: np.ndarray) -> Any:
    """A Pillow image in grey, turning red where `heat` rises from 0.6 to 1.2."""
    grey = Image.fromarray(image if image.dtype == np.uint8 else (image * (255 / max(image.max(), 1e-30))).astype("u1"))
    strength = Image.fromarray((np.clip((heat - 0.6) / 0.6, 0, 1) * 170).astype("uint8"))
    return Image.composite(Image.new("RGB", grey.size, "red"), grey.convert("L").convert("RGB"), strength)
