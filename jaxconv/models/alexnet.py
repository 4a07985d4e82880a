"""The network of Krizhevsky, Sutskever and Hinton (2012), and its three well-known relatives."""

from dataclasses import replace
from functools import partial
from typing import Literal

from jaxconv.errors import UserError
from jaxconv.models.convnet import ConvNet, scaled
from jaxconv.models.initial import HEAD, Init, Scheme, pick
from jaxconv.models.layers import LRN, AdaptivePool, Conv, Dense, Dropout, MaxPool, ReLU
from jaxconv.models.table import Table

PAPER_LRN = LRN(size=5, scale=1e-4, beta=0.75, k=2.0, groups=2)
CAFFE_LRN = LRN(size=5, scale=1e-4 / 5, beta=0.75, k=1.0)


def AlexNet(
    num_classes: int = 1000,
    variant: Literal["ksh", "caffe", "torchvision"] = "ksh",
    width: float = 1.0,
    init: Scheme = "he",
) -> ConvNet:
    """The paper's two towers (`ksh`), Caffe's bvlc_alexnet, or torchvision's single tower."""
    if variant == "ksh":
        conv1, *rest = _two_groups(num_classes, width, init, PAPER_LRN, bias=1.0, dense_std=0.01)
        # Rounding up, as Krizhevsky's code does, takes 224 pixels to the paper's 55x55 maps.
        return ConvNet((replace(conv1, ceil=True), *rest), image_size=224)  # type: ignore[type-var]
    if variant == "caffe":
        return ConvNet(_two_groups(num_classes, width, init, CAFFE_LRN, bias=0.1), image_size=227)
    if variant == "torchvision":
        return ConvNet(_one_tower(num_classes, width, init), image_size=224)
    raise UserError(f"variant is 'ksh', 'caffe' or 'torchvision', not {variant!r}")


def CaffeNet(num_classes: int = 1000, width: float = 1.0, init: Scheme = "he") -> ConvNet:
    """Caffe's reference network: AlexNet with pooling before normalisation."""
    layers = _two_groups(num_classes, width, init, CAFFE_LRN, bias=1.0, pool_first=True)
    return ConvNet(layers, image_size=227)


def _two_groups(
    classes: int,
    width: float,
    init: Scheme,
    lrn: LRN,
    bias: float,
    dense_std: float = 0.005,
    pool_first: bool = False,
) -> Table:
    n = partial(scaled, width=width)
    unbiased, biased = pick(init, Init("normal")), pick(init, Init("normal", bias=bias))
    dense = pick(init, Init("normal", dense_std, bias))
    pool = partial(MaxPool, size=3, stride=2, ceil=True)

    def norm_and_pool(stage: int) -> Table:
        pair = replace(lrn, name=f"norm{stage}"), pool(name=f"pool{stage}")
        return pair[::-1] if pool_first else pair

    return (
        Conv("conv1", n(96), size=11, stride=4, init=unbiased), ReLU(), *norm_and_pool(1),
        Conv("conv2", n(256), size=5, pad=2, groups=2, init=biased), ReLU(), *norm_and_pool(2),
        Conv("conv3", n(384), size=3, pad=1, init=unbiased), ReLU(),  # reads both towers
        Conv("conv4", n(384), size=3, pad=1, groups=2, init=biased), ReLU(),
        Conv("conv5", n(256), size=3, pad=1, groups=2, init=biased), ReLU(), pool(name="pool5"),
        Dense("fc6", n(4096), init=dense), ReLU(), Dropout(0.5),
        Dense("fc7", n(4096), init=dense), ReLU(), Dropout(0.5),
        Dense("fc8", classes, init=HEAD),
    )  # fmt: skip


def _one_tower(classes: int, width: float, init: Scheme) -> Table:
    n = partial(scaled, width=width)
    start = pick(init, Init("torch"))
    conv, pool = partial(Conv, init=start), partial(MaxPool, size=3, stride=2)
    return (
        conv("conv1", n(64), size=11, stride=4, pad=2), ReLU(), pool(name="pool1"),
        conv("conv2", n(192), size=5, pad=2), ReLU(), pool(name="pool2"),
        conv("conv3", n(384), size=3, pad=1), ReLU(),
        conv("conv4", n(256), size=3, pad=1), ReLU(),
        conv("conv5", n(256), size=3, pad=1), ReLU(), pool(name="pool5"), AdaptivePool(6, 6),
        Dropout(0.5), Dense("fc6", n(4096), init=start), ReLU(),
        Dropout(0.5), Dense("fc7", n(4096), init=start), ReLU(),
        Dense("fc8", classes, init=pick(init, start, he=HEAD)),
    )  # fmt: skip
