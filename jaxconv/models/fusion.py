"""Joining neighbouring layers that one operator computes in a single pass over the maps."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from jax import Array

from jaxconv.models.layers import BatchNorm, Conv, Dense, Layer, MaxPool, Pass, ReLU


def fused(layers: Sequence[Layer]) -> Iterator[Callable[[Array, Pass], Array]]:
    """A user's subclass may compute something else, so only these very types are joined."""
    rest: list[Any] = list(layers)

    def take(*kinds: type) -> list[Any]:
        """The next layers, if they are of these kinds."""
        taken = rest[: len(kinds)] if tuple(map(type, rest[: len(kinds)])) == kinds else []
        del rest[: len(taken)]
        return taken

    while rest:
        # A ReLU and max pooling commute, gradients included, and the pooled map is the smaller.
        if found := take(BatchNorm, ReLU, MaxPool):
            yield partial(found[2], norm=found[0], relu=True)
        elif found := take(ReLU, MaxPool):
            yield partial(found[1], relu=True)
        elif found := take(Conv, ReLU, MaxPool):
            yield from (found[0], partial(found[2], relu=True))
        elif found := take(Conv, ReLU) or take(Dense, ReLU):
            yield partial(found[0], relu=True)
        else:
            yield rest.pop(0)
