"""Crack detection, learned from photographs of sound surfaces alone."""

from keras_ocrnn.applications import needing

with needing("cracks"):
    from keras_ocrnn.applications.cracks.detector import Detector, Finding, evaluate, train
    from keras_ocrnn.applications.cracks.images import read_image, tile_graphs

__all__ = ["Detector", "Finding", "evaluate", "read_image", "tile_graphs", "train"]
