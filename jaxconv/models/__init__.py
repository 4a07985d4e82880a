"""The networks. Each function returns a `ConvNet`: a Flax module that runs a table of layers."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxconv.errors import UserError
from jaxconv.models.alexnet import AlexNet, CaffeNet
from jaxconv.models.convnet import ConvNet
from jaxconv.models.convnext import ConvNeXtTiny
from jaxconv.models.googlenet import GoogLeNet
from jaxconv.models.lenet import LeNet
from jaxconv.models.nin import NiN
from jaxconv.models.resnet import ResNet18, ResNet34, ResNet50
from jaxconv.models.smallcnn import SmallCNN
from jaxconv.models.vgg import VGG11, VGG13, VGG16, VGG19

__all__ = [
    "VGG11",
    "VGG13",
    "VGG16",
    "VGG19",
    "AlexNet",
    "CaffeNet",
    "ConvNeXtTiny",
    "ConvNet",
    "GoogLeNet",
    "LeNet",
    "NiN",
    "ResNet18",
    "ResNet34",
    "ResNet50",
    "SmallCNN",
    "by_name",
]

_VGGS = {"vgg11": VGG11, "vgg13": VGG13, "vgg16": VGG16, "vgg19": VGG19}
MODELS: dict[str, Callable[..., ConvNet]] = {
    "smallcnn": SmallCNN,
    "lenet": LeNet,
    "alexnet": AlexNet,
    "caffenet": CaffeNet,
    "nin": NiN,
    "googlenet": GoogLeNet,
    "resnet18": ResNet18,
    "resnet34": ResNet34,
    "resnet50": ResNet50,
    "convnext_tiny": ConvNeXtTiny,
    **_VGGS,
    **{f"{name}_bn": partial(vgg, batch_norm=True) for name, vgg in _VGGS.items()},
}


def by_name(name: str, **options: Any) -> ConvNet:
    """The network that `--model` means by this name.

    >>> jaxconv.models.by_name("vgg16", num_classes=10).num_classes
    10
    """
    if not (family := MODELS.get(name.lower())):
        raise UserError(f"there is no model called {name!r}: choose from {', '.join(MODELS)}")
    known = inspect.signature(family).parameters
    if unknown := [option for option in options if option not in known]:
        raise UserError(f"{name} has no option {unknown[0]}: it has {', '.join(known)}")
    return family(**options)
