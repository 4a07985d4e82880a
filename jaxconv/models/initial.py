"""How a layer's weights start."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import gcd, prod
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxconv.errors import UserError

Scheme = Literal["he", "paper"]
"""`he` learns on small data sets too; `paper` is what the network's authors used."""


@dataclass(frozen=True)
class Init:
    """A distribution for the kernel and a constant for the bias.

    `he`: normal, variance 2 / fan-in. `normal`: deviation `std`. `xavier`: Caffe's, uniform with
    variance 1 / fan-in. `torch`: PyTorch's, kernel and bias uniform within 1 / sqrt(fan-in).
    """

    kind: Literal["he", "normal", "xavier", "torch"] = "he"
    std: float = 0.01
    bias: float = 0.0

    def __call__(self, key: Array, shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
        fan_in, dims = prod(shapes["kernel"][:-1]), shapes["kernel"]
        if self.kind == "torch":
            keys = zip(jax.random.split(key), shapes, strict=False)
            return {name: _draw(_uniform, key, shapes[name], fan_in**-0.5) for key, name in keys}
        if self.kind == "xavier":
            kernel = _draw(_uniform, key, dims, (3 / fan_in) ** 0.5)
        else:
            std = (2 / fan_in) ** 0.5 if self.kind == "he" else self.std
            kernel = _draw(jax.random.normal, key, dims, std)
        if "bias" not in shapes:
            return {"kernel": kernel}
        return {"kernel": kernel, "bias": jnp.full(shapes["bias"], self.bias, jnp.float32)}


_uniform = partial(jax.random.uniform, minval=-1, maxval=1)


def _draw(sampler: Callable[..., Array], key: Array, shape: tuple[int, ...], scale: float) -> Array:
    """Large kernels in strips: drawn at once, VGG's fc6 would need four times its own memory."""
    if prod(shape) < 1 << 22:
        return scale * sampler(key, shape, jnp.float32)
    strips = gcd(shape[0], 64)
    strip = shape[0] // strips, *shape[1:]
    keys = jax.random.split(key, strips)
    return jax.lax.map(lambda key: scale * sampler(key, strip, jnp.float32), keys).reshape(shape)


HE = Init()
HEAD = Init("normal")  # small logits: the first loss is that of guessing


def pick(scheme: Scheme, paper: Init, he: Init = HE) -> Init:
    if scheme not in ("he", "paper"):
        raise UserError(f"init is 'he' or 'paper', not {scheme!r}")
    return paper if scheme == "paper" else he
