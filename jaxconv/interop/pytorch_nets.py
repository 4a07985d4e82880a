"""Which network a PyTorch state_dict is for, and which of its modules each layer has."""

import re
from dataclasses import replace
from itertools import groupby
from math import isqrt

import numpy as np

from jaxconv.errors import first_few
from jaxconv.models import AlexNet, ConvNet, table
from jaxconv.models.convnext import ConvNeXt
from jaxconv.models.layers import Conv, Layer, Linear, Trainable
from jaxconv.models.resnet import ResNet
from jaxconv.models.vgg import VGG

Modules = dict[str, dict[str, np.ndarray]]
"""For each module, its arrays by the last part of their keys."""

_CONVNEXT_PARTS = {"0": "conv_dw", "2": "norm", "3": "mlp.fc1", "5": "mlp.fc2"}


def network_of(arrays: dict[str, np.ndarray]) -> tuple[str, ConvNet, Modules]:
    """The family, the network, and its modules under the names of its layers."""
    is_torchvisions_convnext = any(key.endswith("layer_scale") for key in arrays)
    modules: Modules = {}
    for key, array in arrays.items():
        key = _as_in_timm(key) if is_torchvisions_convnext else key
        module, _, kind = (f"{key}.weight" if key.endswith(".gamma") else key).rpartition(".")
        modules.setdefault(module, {})[kind] = array
    if "layer1.0.conv1" in modules:
        family, model = (
            "resnet",
            ResNet(_depths(modules, "layer"), bottleneck="layer1.0.conv3" in modules),
        )
    elif "stages.0.blocks.0.conv_dw" in modules:
        family, model = "convnext", ConvNeXt(_depths(modules, r"stages\.", r"\.blocks"))
    else:
        model, modules = _plain_network(modules)
        family = "alexnet" if "conv1" in modules else "vgg"
    names = [x.name for x in table.flatten(model.layers) if isinstance(x, Trainable)]
    if unknown := sorted(set(modules) - set(names)):
        raise ValueError(f"it has other layers: {first_few(unknown, 3)}")
    if absent := [name for name in names if "weight" not in modules.get(name, ())]:
        raise ValueError(f"it has no weights for {first_few(absent, 3)}")

    def resized(layer: Layer) -> Layer:
        if not isinstance(layer, Linear):
            return layer
        features = len(modules[layer.name]["weight"])
        if isinstance(layer, Conv) and layer.groups == layer.features:
            layer = replace(layer, groups=features)
        return replace(layer, features=features)

    return family, model.clone(layers=table.rewrite(model.layers, resized)), modules


def _depths(modules: Modules, before: str, between: str = "") -> tuple[int, ...]:
    """How many blocks each stage has."""
    found = (re.match(rf"{before}(\d+){between}\.(\d+)\.", name) for name in modules)
    blocks = sorted({(int(x[1]), int(x[2])) for x in found if x})
    return tuple(len(list(group)) for _, group in groupby(blocks, lambda block: block[0]))


def _as_in_timm(key: str) -> str:
    """torchvision numbers ConvNeXt's parts: the stem, then stages and downsampling in turns."""
    match key.split("."):
        case ["features", "0", *rest]:
            parts = ["stem", *rest]
        case ["features", place, block, "layer_scale"]:
            parts = [f"stages.{int(place) // 2}.blocks", block, "gamma"]
        case ["features", place, block, "block", part, kind]:
            parts = [
                f"stages.{int(place) // 2}.blocks",
                block,
                _CONVNEXT_PARTS.get(part, part),
                kind,
            ]
        case ["features", place, *rest]:
            parts = [f"stages.{int(place) // 2}.downsample", *rest]
        case ["classifier", place, kind]:
            parts = ["head", "norm" if place == "0" else "fc", kind]
        case parts:
            pass
    return ".".join(parts)


def _plain_network(modules: Modules) -> tuple[ConvNet, Modules]:
    """AlexNet or VGG, whose modules are numbered. Pools leave gaps between VGG's blocks."""
    known = r"(features|classifier)\.\d+|pre_logits\.fc[12]|head\.fc"
    if unknown := [name for name in modules if not re.fullmatch(known, name)]:
        raise ValueError(f"it has other layers: {first_few(sorted(unknown), 3)}")
    parts = ["features", "pre_logits", "classifier", "head"]
    order = sorted(modules, key=lambda name: (parts.index(name.split(".")[0]), len(name), name))
    kernels = {name: modules[name]["weight"] for name in order if modules[name]["weight"].ndim > 1}
    places = [int(name.split(".")[1]) for name in kernels if name.startswith("features")]
    stored = list(kernels.values())
    if len(stored) != len(places) + 3 or not places:
        raise ValueError("it does not have convolutions and then three dense layers")
    if stored[0].shape[-1] == 11:
        model = AlexNet(variant="torchvision")
    else:
        batch_norm = len(kernels) < len(modules)
        blocks = [place - (2 + batch_norm) * i for i, place in enumerate(places)]
        if sorted(set(blocks)) != [0, 1, 2, 3, 4]:
            raise ValueError(f"its convolutions, features.{places}, are not those of a VGG")
        depths = tuple(len(list(group)) for _, group in groupby(blocks))
        side = 32 * isqrt(stored[-3][0].size // len(stored[-4]))
        model = VGG(depths, batch_norm=batch_norm).clone(image_size=side)
    names = [x.name for x in table.flatten(model.layers) if isinstance(x, Trainable)]
    if len(names) != len(order):
        raise ValueError(f"it has {len(order)} layers with weights where {len(names)} are needed")
    return model, {name: modules[key] for name, key in zip(names, order, strict=True)}
