"""GoogLeNet (Szegedy et al., 2014), as Caffe's bvlc_googlenet defines it."""

from dataclasses import replace
from functools import partial

from jaxconv.models.alexnet import CAFFE_LRN
from jaxconv.models.convnet import ConvNet, scaled
from jaxconv.models.initial import HEAD, Init, Scheme, pick
from jaxconv.models.layers import AdaptivePool, AvgPool, Conv, Dense, Dropout, MaxPool, ReLU
from jaxconv.models.table import Branches, Table

# 1x1; 3x3 reduce, 3x3; 5x5 reduce, 5x5; pool projection
MODULES = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


def GoogLeNet(
    num_classes: int = 1000, width: float = 1.0, init: Scheme = "he", auxiliary: bool = True
) -> ConvNet:
    """With `auxiliary`, two side classifiers add 0.3 of their loss each in training."""
    hidden, head = pick(init, Init("xavier", bias=0.2)), pick(init, Init("xavier"), he=HEAD)
    pool = partial(MaxPool, size=3, stride=2, ceil=True)

    def conv(name: str, features: int, size: int = 1, stride: int = 1) -> Table:
        return Conv(name, scaled(features, width), size, stride, size // 2, init=hidden), ReLU()

    def inception(tag: str) -> Branches:
        name, (one, to_three, three, to_five, five, pooled) = f"inception_{tag}/", MODULES[tag]
        branches = (
            conv(name + "1x1", one),
            conv(name + "3x3_reduce", to_three) + conv(name + "3x3", three, size=3),
            conv(name + "5x5_reduce", to_five) + conv(name + "5x5", five, size=5),
            (MaxPool(3, stride=1, pad=1, name=name + "pool"), *conv(name + "pool_proj", pooled)),
        )
        return Branches(name + "output", branches)

    def side(name: str) -> Table:
        classifier = (
            AvgPool(5, stride=3, ceil=True, name=f"{name}/ave_pool"), *conv(f"{name}/conv", 128),
            Dense(f"{name}/fc", scaled(1024, width), init=hidden), ReLU(), Dropout(0.7),
            Dense(f"{name}/classifier", num_classes, init=head),
        )  # fmt: skip
        return (Branches(f"{name}/loss", (classifier,), loss_weight=0.3),) if auxiliary else ()

    layers = (
        *conv("conv1/7x7_s2", 64, size=7, stride=2), pool(name="pool1/3x3_s2"),
        replace(CAFFE_LRN, name="pool1/norm1"),
        *conv("conv2/3x3_reduce", 64), *conv("conv2/3x3", 192, size=3),
        replace(CAFFE_LRN, name="conv2/norm2"), pool(name="pool2/3x3_s2"),
        inception("3a"), inception("3b"), pool(name="pool3/3x3_s2"),
        inception("4a"), *side("loss1"), inception("4b"), inception("4c"),
        inception("4d"), *side("loss2"), inception("4e"), pool(name="pool4/3x3_s2"),
        inception("5a"), inception("5b"), AdaptivePool(name="pool5/7x7_s1"), Dropout(0.4),
        Dense("loss3/classifier", num_classes, init=head),
    )  # fmt: skip
    return ConvNet(layers, image_size=224)
