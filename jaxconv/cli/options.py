"""The flags that shape a network."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from jaxconv.planning.config import unset


@dataclass(frozen=True)
class CommonNetworkOptions:
    """The network."""

    width: float | None = unset(1)
    """Scales the size of every layer."""


@dataclass(frozen=True)
class NetworkOptions(CommonNetworkOptions):
    """The network."""

    variant: Literal["ksh", "caffe", "torchvision"] | None = unset("ksh")
    """Of alexnet."""
    init: Literal["he", "paper"] | None = unset("he")
    batch_norm: bool | None = unset("True for smallcnn, False for VGG")
    blocks: int | None = unset(4)
    """This and the rest are for smallcnn."""
    depth: int | None = unset(1)
    """Convolutions in each block."""
    filters: tuple[int, ...] | None = unset(32)
    """Of the first block, doubling in each later one; or a number for every block."""
    kernel_size: int | None = unset(3)
    padding: Literal["same", "valid"] | None = unset("same")
    activation: Literal["relu", "tanh", "sigmoid"] | None = unset("relu")
    dense: int | None = unset(0)
    """The size of a hidden dense layer; 0 averages the maps instead."""
    dropout: float | None = unset(0.0)

    def given(self) -> dict[str, Any]:
        options = {name: value for name, value in asdict(self).items() if value is not None}
        if self.filters and len(self.filters) == 1:
            return options | {"filters": self.filters[0]}
        return ({"blocks": len(self.filters)} if self.filters else {}) | options
