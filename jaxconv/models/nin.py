"""Network in Network (Lin, Chen and Yan, 2013), as its authors defined it for ImageNet."""

from functools import partial

from jaxconv.models.convnet import ConvNet, scaled
from jaxconv.models.initial import HE, HEAD, Init, Scheme, pick
from jaxconv.models.layers import AdaptivePool, Conv, Dropout, Flatten, MaxPool, ReLU
from jaxconv.models.table import Table


def NiN(num_classes: int = 1000, width: float = 1.0, init: Scheme = "he") -> ConvNet:
    """No dense layers: the last convolution has a map for each class, which is averaged."""
    n, pool = partial(scaled, width=width), partial(MaxPool, size=3, stride=2, ceil=True)

    def conv(
        name: str, features: int, size: int = 1, stride: int = 1, std: float = 0.05, he: Init = HE
    ) -> Table:
        pad, start = size // 2 * (stride == 1), pick(init, Init("normal", std), he)
        return Conv(name, features, size, stride, pad, init=start), ReLU()

    layers = (
        *conv("conv1", n(96), 11, stride=4, std=0.01), *conv("cccp1", n(96)), *conv("cccp2", n(96)),
        pool(name="pool0"),
        *conv("conv2", n(256), 5), *conv("cccp3", n(256)), *conv("cccp4", n(256)),
        pool(name="pool2"),
        *conv("conv3", n(384), 3, std=0.01), *conv("cccp5", n(384)), *conv("cccp6", n(384)),
        pool(name="pool3"), Dropout(0.5),
        *conv("conv4-1024", n(1024), 3), *conv("cccp7-1024", n(1024)),
        *conv("cccp8-1024", num_classes, std=0.01, he=HEAD), AdaptivePool(name="pool4"), Flatten(),
    )  # fmt: skip
    return ConvNet(layers, image_size=224)
