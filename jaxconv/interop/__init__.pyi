from . import caffe, onnx, pytorch

__all__ = ["caffe", "onnx", "pytorch"]
