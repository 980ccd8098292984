"""From a trained model to TF Serving, LiteRT and microcontrollers.

The names load on first use, so that importing the layers loads neither LiteRT nor, on the JAX
backend, TensorFlow.
"""

import importlib
from typing import Any

_MODULES = {
    "CReport": "keras_ocrnn.export.plain_c",
    "ExportError": "keras_ocrnn.export.report",
    "MicroReport": "keras_ocrnn.export.micro",
    "PerStep": "keras_ocrnn.export.plan.steps",
    "Recurrent": "keras_ocrnn.export.plan.steps",
    "Report": "keras_ocrnn.export.report",
    "Sliding": "keras_ocrnn.export.plan.steps",
    "StreamingRunner": "ocrnn_runner",
    "Windowed": "keras_ocrnn.export.plan.steps",
    "register_rule": "keras_ocrnn.export.plan.rules",
    "to_c": "keras_ocrnn.export.plain_c",
    "to_c_header": "keras_ocrnn.export.micro",
    "to_saved_model": "keras_ocrnn.export.saved_model",
    "to_tflite": "keras_ocrnn.export.tflite",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
