"""ConvNeXt (Liu et al., 2022), https://arxiv.org/abs/2201.03545, with timm's names.

It has no stochastic depth, which only the paper's 300 epochs on ImageNet need.
"""

from functools import partial

from jaxconv.models.convnet import ConvNet, scaled
from jaxconv.models.initial import HEAD, Init
from jaxconv.models.layers import GELU, AdaptivePool, Conv, Dense, Layer, LayerNorm, Scale
from jaxconv.models.table import Elementwise


def ConvNeXt(depths: tuple[int, ...], num_classes: int = 1000, width: float = 1.0) -> ConvNet:
    """Four stages of `depths` blocks: a depthwise 7x7 layer, then a small MLP on each pixel."""
    conv = partial(Conv, init=Init("normal", std=0.02))
    layers: list[Layer] = [conv("stem.0", scaled(96, width), 4, stride=4), LayerNorm("stem.1")]
    for stage, depth in enumerate(depths):
        name, features = f"stages.{stage}", scaled(96, width) << stage
        if stage:
            layers += [LayerNorm(f"{name}.downsample.0")]
            layers += [conv(f"{name}.downsample.1", features, 2, stride=2)]
        for block in (f"{name}.blocks.{i}" for i in range(depth)):
            residual = (
                conv(f"{block}.conv_dw", features, 7, pad=3, groups=features),
                LayerNorm(f"{block}.norm"),
                conv(f"{block}.mlp.fc1", 4 * features, 1),
                GELU(),
                conv(f"{block}.mlp.fc2", features, 1),
                Scale(f"{block}.gamma", start=1e-6),
            )
            layers += [Elementwise(block, (residual, ()))]
    head = AdaptivePool(name="head.pool"), LayerNorm("head.norm")
    return ConvNet((*layers, *head, Dense("head.fc", num_classes, init=HEAD)), image_size=224)


ConvNeXtTiny = partial(ConvNeXt, (3, 3, 9, 3))
