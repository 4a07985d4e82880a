"""VGG and AlexNet weights as timm and torchvision publish them."""

import json
import re
from dataclasses import replace
from itertools import groupby
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxconv.classifier import Classifier
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.errors import UserError, first_few, needs_extra, reading
from jaxconv.interop.arrays import default_classes, finite, kernel_from_channels_first
from jaxconv.models import AlexNet, ConvNet, table
from jaxconv.models.calling import abstract_variables, check_shapes
from jaxconv.models.layers import BatchNorm, Layer, Linear, Trainable
from jaxconv.models.vgg import VGG

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "crop_pct": 0.875}
Modules = dict[str, dict[str, np.ndarray]]


def load_from_hub(repository: str) -> Classifier:
    from huggingface_hub import hf_hub_download

    with reading(f"hf:{repository}", "a timm model on the Hugging Face hub"):
        config = json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())
        if not re.match("vgg|alexnet", config["architecture"]):
            raise ValueError(f"it is a {config['architecture']}; VGG and AlexNet can be read")
        return load(Path(hf_hub_download(repository, "model.safetensors")))


def load(path: Path) -> Classifier:
    """A .safetensors or .pth file. timm's config.json beside it gives preprocessing and classes."""
    with reading(path, "VGG or AlexNet weights of timm or torchvision"):
        modules = _modules(path)
        model = _network(modules)
        config = _config(path.with_name("config.json"))
        settings, side = IMAGENET | config.get("pretrained_cfg", {}), model.image_size or 224
        bands = next(iter(modules.values()))["weight"].shape[1]
        if bands != len(settings["mean"]):
            raise ValueError(f"they read {bands} bands: put timm's config.json beside them")
        canvas = Canvas(Bands.all(bands), (int(side / settings["crop_pct"]),) * 2)
        mean, std = (tuple(255 * x for x in settings[name]) for name in ("mean", "std"))
        variables = _variables(model, (side, side, bands), modules, path)
    check_shapes(variables, abstract_variables(model, (side, side, bands)), path)
    classes = config.get("label_names") or default_classes(model.num_classes, imagenet=True)
    if len(classes) != model.num_classes:
        raise UserError(f"{path} has {model.num_classes} classes, and config.json {len(classes)}")
    return Classifier(model, variables, Preprocessing(canvas, (side, side), mean, std), classes)


def _config(path: Path) -> dict[str, Any]:
    with reading(path, "JSON"):
        config = json.loads(path.read_bytes()) if path.exists() else {}
    return config if re.match("vgg|alexnet", str(config.get("architecture"))) else {}


def _modules(path: Path) -> Modules:
    """The arrays of each module, in the network's order."""
    if path.suffix.lower() == ".safetensors":
        arrays = safetensors.numpy.load_file(path)
    else:
        torch = needs_extra("torch", f"Reading {path}", "bench")
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # PyTorch's own message suggests turning the protection off
            raise ValueError("it is damaged, or holds code as well as a state_dict") from error
        state = state.get("state_dict", state.get("model", state))
        arrays = {name: tensor.detach().float().numpy() for name, tensor in state.items()}
    modules: Modules = {}
    for key, array in arrays.items():
        module, _, kind = key.removeprefix("module.").rpartition(".")
        modules.setdefault(module, {})[kind] = array.astype(np.float32, copy=False)
    known = r"(features|classifier)\.\d+|pre_logits\.fc[12]|head\.fc"
    if unknown := [name for name in modules if not re.fullmatch(known, name)]:
        raise ValueError(f"it has other layers: {first_few(sorted(unknown), 3)}")
    parts = ["features", "pre_logits", "classifier", "head"]
    order = sorted(modules, key=lambda name: (parts.index(name.split(".")[0]), len(name), name))
    return {name: modules[name] for name in order}


def _network(modules: Modules) -> ConvNet:
    """The family from the first kernel, VGG's blocks from the gaps that pools leave."""
    kernels = {name: x["weight"] for name, x in modules.items() if x["weight"].ndim > 1}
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
    sizes = map(len, stored)

    def resized(layer: Layer) -> Layer:
        return replace(layer, features=next(sizes, 1)) if isinstance(layer, Linear) else layer

    return model.clone(layers=table.rewrite(model.layers, resized))


def _variables(model: ConvNet, shape: tuple[int, ...], modules: Modules, path: Path) -> dict:
    rows = [(x, given) for x, given in table.walk(model.layers, shape) if isinstance(x, Trainable)]
    if len(rows) != len(modules):
        raise ValueError(f"it has {len(modules)} layers with weights where {len(rows)} are needed")
    variables: dict[str, dict] = {"params": {}}
    for (layer, given), (name, arrays) in zip(rows, modules.items(), strict=True):
        needed = ["weight", "bias"] + ["running_mean", "running_var"] * isinstance(layer, BatchNorm)
        if absent := [kind for kind in needed if kind not in arrays]:
            raise ValueError(f"{name}.{absent[0]} is missing")
        weight, bias, *running = (finite(arrays[kind], name, path) for kind in needed)
        if isinstance(layer, Linear):
            kernel = kernel_from_channels_first(weight, layer, given, path)
            variables["params"][layer.name] = {"kernel": kernel, "bias": bias}
        else:
            variables["params"][layer.name] = {"scale": weight, "bias": bias}
            statistics = {"mean": running[0], "var": running[1]}
            variables.setdefault("batch_stats", {})[layer.name] = statistics
    return variables
