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
    *("batchnorm", "scale", "eltwise", "power"),
)
_HDF5 = b"\x89HDF"
_USUAL_STAGES = {"TRAIN": ("train",), "TEST": ("deploy", "val", "test")}


def parse_text(path: Path, message: Any, only_known: bool = True) -> Any:
    with reading(path, "a Caffe prototxt that jaxconv supports"):
        return text_format.Parse(read_text(path), message, allow_unknown_field=not only_known)


def parse_binary(path: Path, kind: Any, title: str) -> Any:
    with reading(path, title):
        if (content := path.read_bytes()).startswith(_HDF5):
            raise UserError(
                f"{path} is an HDF5 snapshot, which jaxconv does not read. Save it as a binary "
                "one in Caffe: caffe.Net(prototxt, path, caffe.TEST).save('net.caffemodel')"
            )
        return kind.FromString(content)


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


def layers_in(net: Any, phase: str) -> list[Any]:
    """Those that Caffe's `include` and `exclude` rules leave in the TRAIN or the TEST phase.

    Unless the net states its stages, it has the usual one of that phase, as DIGITS gives it.
    """
    rules = [rule for layer in layers_of(net) for rule in (*layer.include, *layer.exclude)]
    named = {stage for rule in rules for stage in (*rule.stage, *rule.not_stage)}
    stages = set(net.state.stage or [x for x in _USUAL_STAGES[phase] if x in named][:1])

    def is_met(rule: Any) -> bool:
        return (
            (not rule.HasField("phase") or ("TRAIN", "TEST")[rule.phase] == phase)
            and (not rule.HasField("min_level") or net.state.level >= rule.min_level)
            and (not rule.HasField("max_level") or net.state.level <= rule.max_level)
            and stages.issuperset(rule.stage)
            and stages.isdisjoint(rule.not_stage)
        )

    return [
        layer
        for layer in layers_of(net)
        if (
            any(map(is_met, layer.include))
            if layer.include
            else not any(map(is_met, layer.exclude))
        )
    ]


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
