"""Other tools' files: Caffe's, timm's and torchvision's weights, and ONNX."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("caffe", "onnx", "pytorch"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
