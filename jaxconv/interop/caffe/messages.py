"""Reading Caffe's text and binary files, and seeing both of its layer syntaxes alike."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from jaxconv.data.sources.text import read_text
from jaxconv.errors import UserError, reading
from jaxconv.interop.caffe.schema import Net

DATA_KINDS = ("data", "imagedata", "input")
_KINDS = (
    *DATA_KINDS,
    *("convolution", "innerproduct", "pooling", "lrn", "relu", "tanh", "sigmoid", "dropout"),
    *("concat", "flatten", "split", "softmax", "softmaxloss", "accuracy", "silence"),
)


def parse_text(path: Path, message: Any, only_known: bool = True) -> Any:
    with reading(path, "a Caffe prototxt that jaxconv supports"):
        return text_format.Parse(read_text(path), message, allow_unknown_field=not only_known)


def parse_binary(path: Path, kind: Any, title: str) -> Any:
    with reading(path, title):
        return kind.FromString(path.read_bytes())


def parse_net(path: Path) -> Any:
    """An unknown layer is named before any of its unknown fields."""
    loose = Net()
    with suppress(UserError):  # the strict pass says what is wrong
        parse_text(path, loose, only_known=False)
    check_kinds(loose, path)
    return parse_text(path, Net())


def check_kinds(net: Any, source: Path) -> None:
    for layer in layers_of(net):
        if layer.HasField("type") and kind_of(layer) not in _KINDS:
            raise UserError(f"{source}: layer {layer.name} has the unsupported type {_type(layer)}")


def layers_of(net: Any) -> list[Any]:
    return [*net.layer, *net.layers]


def kind_of(layer: Any) -> str:
    """`InnerProduct` and `INNER_PRODUCT` are both `innerproduct`."""
    return _type(layer).lower().replace("_", "").replace("withloss", "loss")


def _type(layer: Any) -> str:
    enum = layer.DESCRIPTOR.fields_by_name["type"].enum_type
    return str(enum.values_by_number[layer.type].name if enum else layer.type)


def array_of(blob: Any) -> np.ndarray:
    values = np.frombuffer(b"".join(blob.data or blob.double_data), "<f4" if blob.data else "<f8")
    legacy = ("num", "channels", "height", "width")
    is_legacy = any(blob.HasField(name) for name in legacy)
    shape = [getattr(blob, name) for name in legacy] if is_legacy else list(blob.shape.dim)
    return values.astype(np.float32, copy=False).reshape(shape)
