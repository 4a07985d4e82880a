"""The residual networks of He et al. (2015), https://arxiv.org/abs/1512.03385.

As in torchvision and timm, whose names the layers have, a bottleneck strides in its 3x3 layer.
"""

from functools import partial

from jaxconv.models.convnet import ConvNet, scaled
from jaxconv.models.initial import HEAD
from jaxconv.models.layers import AdaptivePool, BatchNorm, Conv, Dense, Layer, MaxPool, ReLU
from jaxconv.models.table import Elementwise, Table


def ResNet(
    depths: tuple[int, ...], bottleneck: bool, num_classes: int = 1000, width: float = 1.0
) -> ConvNet:
    """Four stages of `depths` blocks, each of two 3x3 layers or a 1x1, 3x3, 1x1 `bottleneck`."""

    def normalised(conv: str, norm: str, features: int, size: int, stride: int = 1) -> Table:
        return Conv(conv, features, size, stride, size // 2, bias=False), BatchNorm(norm)

    inputs = scaled(64, width)
    layers: list[Layer] = [*normalised("conv1", "bn1", inputs, 7, 2), ReLU()]
    layers += [MaxPool(3, stride=2, pad=1, name="maxpool")]
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name, inner = f"layer{stage + 1}.{block}", scaled(64 << stage, width)
            stride, outputs = 2 if stage and not block else 1, 4 * inner if bottleneck else inner
            sizes = [(inner, 3, stride), (outputs, 3, 1)]
            if bottleneck:
                sizes = [(inner, 1, 1), (inner, 3, stride), (outputs, 1, 1)]
            residual: Table = ()
            for i, size in enumerate(sizes, 1):
                residual += (*normalised(f"{name}.conv{i}", f"{name}.bn{i}", *size), ReLU())
            shortcut: Table = ()
            if stride > 1 or inputs != outputs:
                shortcut = normalised(
                    f"{name}.downsample.0", f"{name}.downsample.1", outputs, 1, stride
                )
            layers += [Elementwise(name, (residual[:-1], shortcut)), ReLU()]
            inputs = outputs
    head = AdaptivePool(name="avgpool"), Dense("fc", num_classes, init=HEAD)
    return ConvNet((*layers, *head), image_size=224)


ResNet18 = partial(ResNet, (2, 2, 2, 2), False)
ResNet34 = partial(ResNet, (3, 4, 6, 3), False)
ResNet50 = partial(ResNet, (3, 4, 6, 3), True)
