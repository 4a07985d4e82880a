"""A network and its weights as a `Classifier`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.data.sources.lists import read_class_names
from jaxconv.errors import UserError, reading
from jaxconv.files import local_path
from jaxconv.interop.arrays import default_classes, finite, kernel_from_channels_first
from jaxconv.interop.caffe import inputs, messages
from jaxconv.interop.caffe.network import table_of
from jaxconv.interop.caffe.schema import Net
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import Conv, Dense, Flatten, Linear, Shape
from jaxconv.models.table import Table

_USUAL_SIDES = (227, 224, 28, 32, 256, 64, 128)


def load(
    prototxt: str | Path | None,
    caffemodel: str | Path,
    mean: str | Path | None = None,
    labels: str | Path | None = None,
    fallback: ConvNet | None = None,
) -> Classifier:
    """The weights keep Caffe's band order, blue first; `predict` takes ordinary images.

    Args:
        prototxt: without one, the network that the snapshot itself describes.
        mean: a .binaryproto or .npy mean image, or numbers such as "104,117,123".
        labels: a text file with a class name on each line.
        fallback: the network, if there is no prototxt and the file holds only weights.
    """
    weights, source = local_path(caffemodel), local_path(prototxt or caffemodel)
    net = messages.parse_net(source) if prototxt else None
    snapshot = messages.parse_binary(weights, Net, "a whole caffemodel")
    with reading(weights, "a caffemodel"):
        stored = {x.name: x for x in messages.layers_of(snapshot) if x.blobs}
        blobs = {name: [messages.array_of(b) for b in x.blobs] for name, x in stored.items()}
        if not blobs:
            raise ValueError("it has no weights; files from before 2014 need Caffe's upgrade tool")
    with reading(source, "a Caffe network that jaxconv supports"):
        if net is None and not any(layer.bottom for layer in stored.values()):
            if not fallback:
                raise ValueError("it holds only weights: use jaxconv import with its prototxt")
            head = blobs.get(fallback.heads[-1].name, [np.empty(fallback.num_classes)])
            net, layers = snapshot, fallback.with_classes(head[-1].size).layers
        else:
            net = net or snapshot
            messages.check_kinds(net, source)
            layers = table_of(net)
        settings = inputs.data_settings(net, snapshot)
        if absent := [x.name for x in _linear(layers) if x.name not in blobs]:
            raise UserError(f"{weights} has no weights for {absent[0]}, only {', '.join(blobs)}")
        shape = inputs.declared_shape(net) or _fitting_shape(layers, blobs, settings)
        model = ConvNet(_ending_flat(layers, shape), image_size=shape[0])
        params = {
            x.name: _params(x, given, blobs[x.name], _is_transposed(net, x.name), weights)
            for x, given in table.walk(model.layers, shape)
            if isinstance(x, Linear)
        }
        count = table.output_shape(model.layers, shape)[0]
        imagenet = count == 1000 and shape[2] == 3 and shape[0] >= 224
        preprocessing = inputs.preprocessing_for(shape, settings, mean, source, imagenet)
    classes = read_class_names(local_path(labels)) if labels else default_classes(count, imagenet)
    if len(classes) != count:
        raise UserError(f"{labels} names {len(classes)} classes, and the network has {count}")
    return Classifier(model, {"params": params}, preprocessing, classes)


def _linear(layers: Table) -> list[Linear]:
    return [layer for layer in table.flatten(layers) if isinstance(layer, Linear)]


def _fitting_shape(layers: Table, blobs: dict[str, list], settings: dict[str, Any]) -> Shape:
    """A training net does not state its input's shape, but its weights fit only a few."""
    first = _linear(layers)[0]
    if not isinstance(first, Conv):
        raise ValueError("its input's shape is not stated: give the deploy prototxt")
    bands = blobs[first.name][0].shape[1] * first.groups
    if side := settings.get("crop_size"):
        return side, side, bands
    if "new_height" in settings:
        return settings["new_height"], settings["new_width"], bands
    has_dense = any(isinstance(layer, Dense) for layer in layers)
    usual = _USUAL_SIDES if has_dense and first.size == 11 else _USUAL_SIDES[1:]
    for side in (*usual, *range(512, 0, -1)):
        with suppress(UserError):
            table.check_input(layers, shape := (side, side, bands))
            rows = [(x, given) for x, given in table.walk(layers, shape) if isinstance(x, Dense)]
            if all(np.prod(x.kernel_shape(given)) == blobs[x.name][0].size for x, given in rows):
                return shape
    raise ValueError("no square input fits its weights: give the deploy prototxt")


def _ending_flat(layers: Table, shape: Shape) -> Table:
    """Dense layers flatten by themselves, so only a map at the very end needs `Flatten`."""
    table.check_input(layers, shape)
    layers = table.rewrite(layers, lambda x: None if isinstance(x, Flatten) else x)
    output = table.output_shape(layers, shape)
    if output[:-1] not in ((), (1, 1)):
        raise ValueError(f"it ends in a map of {output}, not in a score for each class")
    return (*layers, Flatten()) if output[:-1] else layers


def _is_transposed(net: Any, name: str) -> bool:
    return any(x.inner_product_param.transpose for x in messages.layers_of(net) if x.name == name)


def _params(
    layer: Linear, given: Shape, blobs: list[np.ndarray], transposed: bool, source: Path
) -> dict[str, np.ndarray]:
    kernel = kernel_from_channels_first(
        blobs[0].T if transposed else blobs[0], layer, given, source
    )
    if [blob.size for blob in blobs[1:]] != [layer.features] * layer.bias:
        raise UserError(f"{source}: the bias of {layer.name} does not fit the network")
    if not layer.bias:
        return {"kernel": kernel}
    return {"kernel": kernel, "bias": finite(blobs[1].ravel(), layer.name, source)}
