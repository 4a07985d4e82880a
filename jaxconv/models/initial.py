"""How a layer's weights start."""

from dataclasses import dataclass
from math import prod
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
        def uniform(key: Array, name: str, bound: float) -> Array:
            return jax.random.uniform(key, shapes[name], jnp.float32, -bound, bound)

        fan_in = prod(shapes["kernel"][:-1])
        if self.kind == "torch":
            keys = zip(jax.random.split(key), shapes, strict=False)
            return {name: uniform(key, name, fan_in**-0.5) for key, name in keys}
        if self.kind == "xavier":
            kernel = uniform(key, "kernel", (3 / fan_in) ** 0.5)
        else:
            std = (2 / fan_in) ** 0.5 if self.kind == "he" else self.std
            kernel = std * jax.random.normal(key, shapes["kernel"], jnp.float32)
        if "bias" not in shapes:
            return {"kernel": kernel}
        return {"kernel": kernel, "bias": jnp.full(shapes["bias"], self.bias, jnp.float32)}


HE = Init()
HEAD = Init("normal")  # small logits: the first loss is that of guessing


def pick(scheme: Scheme, paper: Init, he: Init = HE) -> Init:
    if scheme not in ("he", "paper"):
        raise UserError(f"init is 'he' or 'paper', not {scheme!r}")
    return paper if scheme == "paper" else he
