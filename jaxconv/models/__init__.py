"""The networks. Each function returns a `ConvNet`: a Flax module that runs a table of layers."""

from jaxconv.models.alexnet import AlexNet, CaffeNet
from jaxconv.models.convnet import ConvNet
from jaxconv.models.lenet import LeNet
from jaxconv.models.vgg import VGG11, VGG13, VGG16, VGG19

__all__ = ["VGG11", "VGG13", "VGG16", "VGG19", "AlexNet", "CaffeNet", "ConvNet", "LeNet"]
