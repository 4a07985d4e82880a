"""A classifier as an ONNX file, written from its table of layers and checked with onnxruntime."""

from jaxconv.interop.onnx.exporting import Precision, export, log_probabilities

__all__ = ["Precision", "export", "log_probabilities"]
