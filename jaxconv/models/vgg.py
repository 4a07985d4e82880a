"""Networks A, B, D and E of Simonyan and Zisserman (2014)."""

from functools import partial

from jaxconv.models.convnet import ConvNet, scaled
from jaxconv.models.initial import HEAD, Init, Scheme, pick
from jaxconv.models.layers import BatchNorm, Conv, Dense, Dropout, Layer, MaxPool, ReLU

BLOCK_WIDTHS = (64, 128, 256, 512, 512)


def VGG(
    depths: tuple[int, ...],
    num_classes: int = 1000,
    width: float = 1.0,
    init: Scheme = "he",
    batch_norm: bool = False,
) -> ConvNet:
    """Five blocks of `depths` 3x3 convolutions. `batch_norm` gives torchvision's variant."""
    start = pick(init, Init("normal", std=0.01))
    layers: list[Layer] = []
    for block, (depth, features) in enumerate(zip(depths, BLOCK_WIDTHS, strict=True), 1):
        for i in range(1, depth + 1):
            layers += [Conv(f"conv{block}_{i}", scaled(features, width), 3, pad=1, init=start)]
            layers += [BatchNorm(f"bn{block}_{i}"), ReLU()] if batch_norm else [ReLU()]
        layers += [MaxPool(2, stride=2, name=f"pool{block}")]
    for name in ("fc6", "fc7"):
        layers += [Dense(name, scaled(4096, width), init=start), ReLU(), Dropout(0.5)]
    return ConvNet((*layers, Dense("fc8", num_classes, init=HEAD)), image_size=224)


VGG11 = partial(VGG, (1, 1, 2, 2, 2))
VGG13 = partial(VGG, (2, 2, 2, 2, 2))
VGG16 = partial(VGG, (2, 2, 3, 3, 3))
VGG19 = partial(VGG, (2, 2, 4, 4, 4))
