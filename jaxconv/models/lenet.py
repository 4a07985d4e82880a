"""LeNet, as Caffe's MNIST example defines it."""

from jaxconv.models.convnet import ConvNet, scaled
from jaxconv.models.initial import Init, Scheme, pick
from jaxconv.models.layers import Conv, Dense, MaxPool, ReLU


def LeNet(num_classes: int = 10, width: float = 1.0, init: Scheme = "he") -> ConvNet:
    """431,080 parameters on 28x28 grey images. No activation follows the convolutions."""
    xavier = Init("xavier")  # which is He's rule for a layer without a ReLU
    layers = (
        Conv("conv1", scaled(20, width), size=5, init=xavier),
        MaxPool(2, stride=2, ceil=True, name="pool1"),
        Conv("conv2", scaled(50, width), size=5, init=xavier),
        MaxPool(2, stride=2, ceil=True, name="pool2"),
        Dense("ip1", scaled(500, width), init=pick(init, xavier)),
        ReLU(),
        Dense("ip2", num_classes, init=xavier),
    )
    return ConvNet(layers, image_size=28)
