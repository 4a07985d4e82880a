"""Weights as timm and torchvision publish them: AlexNet, VGG, ResNet and ConvNeXt."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.errors import UserError, needs_extra, reading
from jaxconv.interop.arrays import default_classes, finite, kernel_from_channels_first
from jaxconv.interop.pytorch_nets import Modules, network_of
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import BatchNorm, Linear, Shape, Trainable

SUFFIXES = ".safetensors", ".pth", ".pt", ".bin", ".pth.tar"
IMAGENET = {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bilinear",
}
SAFE_PYTORCH = 2, 10
"""Earlier ones can run code even with `weights_only` (CVE-2025-32434, CVE-2026-24747)."""
_ARCHITECTURES = r"vgg\d+(_bn)?|alexnet|(wide_)?resnet\d+(_2)?|convnext_(tiny|small|base|x*large)"
_KEYS = {"kernel": "weight", "scale": "weight", "bias": "bias"}


def load_from_hub(repository: str) -> Classifier:
    with reading(f"hf:{repository}", "a timm model on the Hugging Face hub"):
        config = json.loads(_from_hub(repository, "config.json").read_bytes())
        if not re.fullmatch(_ARCHITECTURES, name := config.get("architecture", "not of timm")):
            raise ValueError(f"it is {name}; AlexNet, VGG, ResNet and ConvNeXt can be read")
        return load(_from_hub(repository, "model.safetensors"))


def _from_hub(repository: str, name: str) -> Path:
    """A file that has been downloaded is used as it is, so no network is needed again."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repository, name), str):
        return Path(cached)
    # Without a network this fails at once, where a download would try again and again.
    size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=5).size or 0
    if size > 10**6:
        note(f"Downloading {size / 10**6:,.0f} MB from {hub.constants.ENDPOINT}/{repository}")
    return Path(hub.hf_hub_download(repository, name))


def load(path: Path) -> Classifier:
    """A .safetensors or .pth file. timm's config.json beside it gives preprocessing and classes."""
    with reading(path, "weights of timm or torchvision"):
        family, model, modules = network_of(_arrays(path))
        config = _config(path.with_name("config.json"), family)
        first = next(x for x in model.layers if isinstance(x, Linear))
        bands = modules[first.name]["weight"].shape[1]
        preprocessing = _preprocessing(IMAGENET | config.get("pretrained_cfg", {}), model, bands)
        model = model.clone(image_size=preprocessing.crop[0])
        variables = _variables(model, preprocessing.input_shape, modules, path)
    classes = config.get("label_names") or default_classes(model.num_classes, imagenet=True)
    if len(classes) != model.num_classes:
        raise UserError(f"{path} has {model.num_classes} classes, and config.json {len(classes)}")
    return Classifier(model, variables, preprocessing, classes)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    if path.suffix.lower() == ".safetensors":
        arrays = safetensors.numpy.load_file(path)
    else:
        arrays = {name: x.detach().float().numpy() for name, x in _unpickled(path).items()}
    # DataParallel and torch.compile each wrap a model, and so lengthen its keys.
    return {
        re.sub(r"(^|(?<=\.))(module|_orig_mod)\.", "", key): array.astype(np.float32, copy=False)
        for key, array in arrays.items()
    }


def _unpickled(path: Path) -> dict[str, Any]:
    torch = needs_extra("torch", f"Reading {path}", "bench")
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < SAFE_PYTORCH:
        raise UserError(
            f"{path} is a pickle, from which PyTorch {torch.__version__} can be made to run code: "
            "upgrade to 2.10 or later, or give a .safetensors file"
        )
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # a training script's flags
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # PyTorch's own message suggests turning the protection off
        raise ValueError("it is damaged, or holds code as well as a state_dict") from error
    inner = (state[key] for key in ("state_dict", "model_state_dict", "model") if key in state)
    return next(inner, state)  # type: ignore[no-any-return]


def _config(path: Path, family: str) -> dict[str, Any]:
    """A file of that name may be another model's, or another program's."""
    with reading(path, "JSON"):
        config: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    if family not in (name := str(config.get("architecture"))):
        return {}
    if not re.fullmatch(_ARCHITECTURES, name):  # it may have the same keys, and other activations
        raise ValueError(f"config.json says that they are for a {name}")
    return config


def _preprocessing(settings: dict[str, Any], model: ConvNet, bands: int) -> Preprocessing:
    if bands != len(settings["mean"]):
        raise ValueError(f"they read {bands} bands: put timm's config.json beside them")
    fit: Any = {"center": "crop", "squash": "warp"}.get(settings["crop_mode"])
    if not fit or settings["interpolation"] not in ("bilinear", "bicubic"):
        raise ValueError(
            f"{settings['interpolation']} {settings['crop_mode']} resizing is not known"
        )
    side: Any = settings["input_size"][-1] if "input_size" in settings else model.image_size
    resized = int(side / settings["crop_pct"])
    # With a margin that divides by four, cutting the canvas and then the crop rounds as one cut.
    kept = resized - (resized - side) % 4 if fit == "crop" else resized
    scaled_to = None if kept == resized else (resized, resized)
    canvas = Canvas(
        Bands.all(bands), (kept, kept), "uint8", fit, settings["interpolation"], scaled_to
    )
    mean, std = (tuple(255 * x for x in settings[name]) for name in ("mean", "std"))
    return Preprocessing(canvas, (side, side), mean, std)


def _variables(model: ConvNet, shape: Shape, modules: Modules, path: Path) -> dict[str, Any]:
    def array(layer: Trainable, key: str, given: Shape, wanted: Shape) -> np.ndarray:
        if (stored := modules[layer.name].pop(key, None)) is None:
            raise ValueError(f"the {key} of {layer.name} is missing")
        if isinstance(layer, Linear) and key == "weight":
            return kernel_from_channels_first(stored, layer, given, path)
        if stored.size != wanted[0]:
            raise ValueError(f"the {key} of {layer.name} has {stored.size} values, not {wanted[0]}")
        return finite(stored, layer.name, path).reshape(wanted)

    variables: dict[str, Any] = {"params": {}}
    for layer, given in table.walk(model.layers, shape):
        if isinstance(layer, Trainable):
            shapes = layer.parameter_shapes(given).items()
            variables["params"][layer.name] = {
                k: array(layer, _KEYS[k], given, x) for k, x in shapes
            }
        if isinstance(layer, BatchNorm):
            running = {k: array(layer, f"running_{k}", given, given[-1:]) for k in ("mean", "var")}
            variables.setdefault("batch_stats", {})[layer.name] = running
    for name, left in modules.items():
        if unused := set(left) - {"num_batches_tracked"}:
            raise ValueError(f"the network has no place for {name}.{unused.pop()}")
    return variables
