"""What Caffe's and PyTorch's weights have in common: channels-first kernels, and ImageNet."""

from importlib.resources import files

import numpy as np

from jaxconv.data import workers
from jaxconv.errors import UserError
from jaxconv.models.layers import Conv, Linear, Shape


def kernel_from_channels_first(
    stored: np.ndarray, layer: Linear, given: Shape, source: object
) -> np.ndarray:
    """From (out, in, height, width), or (out, in) over maps flattened channel by channel."""
    ours = layer.kernel_shape(given)
    inputs = ours[:-1] if isinstance(layer, Conv) else given
    theirs = (layer.features, inputs[-1], *inputs[:-1])
    accepted = [theirs] if isinstance(layer, Conv) else [theirs, ours[::-1]]
    if _without_ones(stored.shape) not in map(_without_ones, accepted):
        raise UserError(
            f"{source}: the weights of {layer.name} have shape {stored.shape}, and the network "
            f"needs {accepted[-1]}. Are they for another network or input size?"
        )
    kernel = np.moveaxis(stored.reshape(theirs), (0, 1), (-1, -2))
    result = np.empty(kernel.shape, kernel.dtype)

    def copy(start: int) -> None:  # a few outputs at a time stay in the cache
        part = np.s_[..., start : start + 16]
        result[part] = finite(kernel[part], layer.name, source)

    list(workers.pool().map(copy, range(0, layer.features, 16)))
    return result.reshape(ours)


def finite(array: np.ndarray, layer: str, source: object) -> np.ndarray:
    if not np.isfinite(array).all():
        raise UserError(f"{source}: the weights of {layer} are not finite: the file is damaged")
    return array


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def default_classes(count: int, imagenet: bool) -> list[str]:
    """ImageNet's 1,000 WordNet ids, each with its first word (Princeton's WordNet); or numbers."""
    if imagenet and count == 1000:
        return files(__package__).joinpath("imagenet_classes.txt").read_text("ascii").splitlines()
    return [str(number) for number in range(count)]
