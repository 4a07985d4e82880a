"""A network and its weights as a `Classifier`."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data.sources.lists import read_class_names
from jaxconv.errors import UserError, first_few, reading
from jaxconv.files import local_path
from jaxconv.interop.arrays import default_classes, finite, kernel_from_channels_first
from jaxconv.interop.caffe import inputs, messages
from jaxconv.interop.caffe.network import table_of
from jaxconv.interop.caffe.schema import Net
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import (
    BatchNorm,
    Conv,
    Dense,
    Flatten,
    Linear,
    Power,
    Scale,
    Shape,
    Trainable,
)
from jaxconv.models.table import Table

_USUAL_SIDES = (227, 224, 28, 32, 256, 64, 128)


def load(
    prototxt: str | Path | None,
    caffemodel: str | Path,
    mean: str | Path | None = None,
    labels: str | Path | None = None,
    fallback: ConvNet | None = None,
    order: Literal["bgr", "rgb"] | None = None,
) -> Classifier:
    """The weights keep their band order, mostly blue first; `predict` takes ordinary images.

    Args:
        prototxt: without one, the network that the snapshot itself describes.
        mean: a .binaryproto or .npy mean image, or numbers such as "104,117,123".
        labels: a text file with a class name on each line.
        fallback: the network, if there is no prototxt and the file holds only weights.
        order: of the colours that the net reads. By default its mean and its data tell.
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
            net, layers, scales = (
                snapshot,
                fallback.with_classes(head[-1].size).layers,
                dict[str, str](),
            )
        else:
            net = net or snapshot
            messages.check_kinds(net, source)
            layers, scales = table_of(net)
        layers, settings = _with_scale_moved(layers, inputs.data_settings("TEST", net, snapshot))
        needed = [x.name for x in table.flatten(layers) if isinstance(x, Trainable)]
        if absent := [name for name in (*needed, *scales.values()) if name not in blobs]:
            raise UserError(f"{weights} has no weights for {absent[0]}, only {', '.join(blobs)}")
        shape = inputs.declared_shape(net) or _fitting_shape(layers, blobs, settings)
        model = ConvNet(_ending_flat(layers, shape), image_size=shape[0])
        variables: dict[str, dict] = {"params": {}}
        for layer, given in table.walk(model.layers, shape):
            if isinstance(layer, Linear):
                is_transposed = _is_transposed(net, layer.name)
                found = _params(layer, given, blobs[layer.name], is_transposed, weights)
            elif isinstance(layer, Scale):
                found = _gains(layer, given, blobs[layer.name], weights)
            elif isinstance(layer, BatchNorm):
                running = _statistics(layer, given, blobs[layer.name], weights)
                variables.setdefault("batch_stats", {})[layer.name] = running
                found = _gains(layer, given, blobs.get(scales.get(layer.name, ""), []), weights)
            else:
                continue
            variables["params"][layer.name] = found
        count = table.output_shape(model.layers, shape)[0]
        imagenet = count == 1000 and shape[2] == 3 and shape[0] >= 224
        preprocessing = inputs.preprocessing_for(shape, settings, mean, order, source, imagenet)
    classes = (
        _distinct(read_class_names(local_path(labels)))
        if labels
        else default_classes(count, imagenet)
    )
    if len(classes) != count:
        raise UserError(f"{labels} names {len(classes)} classes, and the network has {count}")
    return Classifier(model, variables, preprocessing, classes, numbered=True)


def _distinct(names: list[str]) -> list[str]:
    """ImageNet has two kinds of crane, and an output must not be taken for another."""
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    if renamed := [new for new, old in zip(result, names, strict=True) if new != old]:
        note(f"Repeated class names are numbered: {first_few(renamed)}")
    return result


def _with_scale_moved(layers: Table, settings: dict[str, Any]) -> tuple[Table, dict[str, Any]]:
    """A Power layer that only scales the input, as in DIGITS' nets, is preprocessing."""
    first = layers[0]
    if isinstance(first, Power) and (first.power, first.shift) == (1, 0) and first.scale > 0:
        return layers[1:], settings | {"scale": settings.get("scale", 1) * first.scale}
    return layers, settings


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


def _gains(
    layer: Trainable, given: Shape, blobs: list[np.ndarray], source: Path
) -> dict[str, np.ndarray]:
    """Caffe's batch norm has none of its own, and a Scale layer need not have a bias."""
    names, channels = layer.parameter_shapes(given), given[-1]
    if isinstance(layer, Scale) and len(blobs) != len(names):
        raise UserError(f"{source}: the bias of {layer.name} does not fit the network")
    arrays = [*blobs, *[np.ones(channels, "f4"), np.zeros(channels, "f4")][len(blobs) :]]
    return {
        name: _by_channel(x, layer, channels, source)
        for name, x in zip(names, arrays, strict=False)
    }


def _statistics(
    layer: BatchNorm, given: Shape, blobs: list[np.ndarray], source: Path
) -> dict[str, np.ndarray]:
    """Caffe stores two sums, and the weight to divide them by."""
    if len(blobs) != 3 or blobs[2].size != 1:
        raise UserError(
            f"{source}: {layer.name} is not the BatchNorm of Caffe 1.0, with three blobs"
        )
    factor = 1 / weight if (weight := blobs[2].item()) else 0
    sums = zip(("mean", "var"), blobs, strict=False)
    return {name: _by_channel(factor * x, layer, given[-1], source) for name, x in sums}


def _by_channel(blob: np.ndarray, layer: Trainable, channels: int, source: Path) -> np.ndarray:
    if blob.size != channels:
        raise UserError(f"{source}: {layer.name} has {blob.size} values for {channels} channels")
    return finite(blob.ravel(), layer.name, source)
