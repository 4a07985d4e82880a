"""The flags that shape a network."""

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class CommonNetworkOptions:
    width: float | None = None
    """Scales the size of every layer."""


@dataclass(frozen=True)
class NetworkOptions(CommonNetworkOptions):
    variant: Literal["ksh", "caffe", "torchvision"] | None = None
    """Of alexnet."""
    init: Literal["he", "paper"] | None = None
    batch_norm: bool | None = None
    """For smallcnn (on by default) and VGG."""
    blocks: int | None = None
    """This and the rest are for smallcnn."""
    depth: int | None = None
    """Convolutions in each block."""
    filters: tuple[int, ...] | None = None
    """Of the first block, doubling in each later one; or a number for every block."""
    kernel_size: int | None = None
    padding: Literal["same", "valid"] | None = None
    activation: Literal["relu", "tanh", "sigmoid"] | None = None
    dense: int | None = None
    """The size of a hidden dense layer; 0 averages the maps instead."""
    dropout: float | None = None

    def given(self) -> dict[str, Any]:
        options = {name: value for name, value in asdict(self).items() if value is not None}
        if self.filters and len(self.filters) == 1:
            return options | {"filters": self.filters[0]}
        return ({"blocks": len(self.filters)} if self.filters else {}) | options
