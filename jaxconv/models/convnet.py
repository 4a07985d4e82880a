"""The one Flax module behind every model."""

from dataclasses import replace

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxconv import ops
from jaxconv.errors import UserError
from jaxconv.models import table
from jaxconv.models.layers import Layer, Linear, Pass
from jaxconv.models.table import Branches, Table


class ConvNet(nn.Module):
    """Runs a table of layers on NHWC images, in the images' own floating-point type.

    Attributes:
        layers: the table.
        image_size: the side of the input that the network was designed for, if there is one.
        plain_ops: use the operators' plain definitions, which forward-mode differentiation needs.
    """

    layers: Table
    image_size: int | None = None
    plain_ops: bool = False

    @nn.compact
    def __call__(
        self,
        images: Array,
        train: bool = False,
        *,
        batch_axis: str | None = None,
        example_ids: Array | None = None,
    ) -> Array:
        """Logits, in at least float32.

        When a batch is spread over devices, `batch_axis` names the axis for batch norm, and
        `example_ids` gives each image's place in the whole batch for dropout.
        """
        x = jnp.asarray(images)
        if x.ndim != 4:
            raise UserError(f"images must be (batch, height, width, bands), not {x.shape}")
        table.check_input(self.layers, x.shape[1:])
        if not jnp.issubdtype(x.dtype, jnp.floating):
            x = x.astype(jnp.float32)
        ids = jnp.arange(len(x)) if example_ids is None else example_ids
        plain = self.plain_ops or self.is_initializing()  # only shapes count, so trace little
        x = table.apply(self.layers, x, Pass(self, train, plain, batch_axis, ids))
        return ops.widened(x)

    @property
    def heads(self) -> list[Linear]:
        """The layers with one output per class: the auxiliary classifiers' first, then the last."""
        sides = [x for x in self.layers if isinstance(x, Branches) and x.loss_weight]
        tables = [*(branch for side in sides for branch in side.tables), self.layers]
        return [[x for x in table.flatten(rows) if isinstance(x, Linear)][-1] for rows in tables]

    @property
    def num_classes(self) -> int:
        return self.heads[-1].features

    @nn.nowrap
    def with_classes(self, count: int) -> "ConvNet":
        heads = self.heads

        def resize(layer: Layer) -> Layer:
            is_head = isinstance(layer, Linear) and layer in heads
            return replace(layer, features=count) if is_head else layer  # type: ignore[type-var]

        return self.clone(layers=table.rewrite(self.layers, resize))

    @nn.nowrap
    def up_to(self, name: str) -> "ConvNet":
        """The network that ends at a named layer. It runs on the whole network's variables."""
        if not name or not (layers := table.up_to(self.layers, name)):
            names = filter(None, (getattr(x, "name", "") for x in table.flatten(self.layers)))
            raise UserError(f"no layer is called {name!r}; choose from {', '.join(names)}")
        return self.clone(layers=layers)


def scaled(features: int, width: float) -> int:
    """A layer's size in a narrower or wider network: even, so that it splits into two towers."""
    if not width > 0:
        raise UserError(f"width must be above 0, not {width}")
    return 2 * max(1, round(features * width / 2))
