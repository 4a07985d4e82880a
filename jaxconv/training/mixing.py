"""Mixup (https://arxiv.org/abs/1710.09412) and CutMix (https://arxiv.org/abs/1905.04899)."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random


class Targets(NamedTuple):
    """A mixed image shows a `share` of its own label, and the rest of its partner's."""

    labels: Any
    partner_labels: Any = None
    share: Array | None = None


def mix(
    keys: Array, images: Array, labels: Any, mixup: float, cutmix: float, axis: str | None
) -> tuple[Array, Targets]:
    """Each image's partner is the next of the whole batch, on whichever device that is."""
    partners, partner_labels = jax.tree.map(lambda x: _next_in_batch(x, axis), (images, labels))
    own = jax.vmap(partial(_own_share, images.shape[1:3], mixup, cutmix))(keys)[..., None]
    mixed = own * images + (1 - own) * partners
    return mixed, Targets(labels, partner_labels, own.mean((1, 2, 3)))


def _next_in_batch(x: Array, axis: str | None) -> Array:
    first = x[:1]
    if axis:
        count = lax.axis_size(axis)
        first = lax.ppermute(first, axis, [(i, (i - 1) % count) for i in range(count)])
    return jnp.concatenate([x[1:], first])


def _own_share(size: tuple[int, ...], mixup: float, cutmix: float, key: Array) -> Array:
    """How much of each pixel stays its own. Given both ways, an image takes either."""
    coin_key, share_key, centre_key = random.split(key, 3)
    cuts = random.bernoulli(coin_key) if mixup and cutmix else bool(cutmix)
    alpha = jnp.where(cuts, cutmix, mixup)
    share = random.beta(share_key, alpha, alpha, dtype=jnp.float32)
    centre, half_side = random.uniform(centre_key, (2,)), jnp.sqrt(1 - share) / 2
    rows, columns = (
        jnp.abs((jnp.arange(length) + 0.5) / length - middle) < half_side
        for length, middle in zip(size, centre, strict=True)
    )
    return jnp.where(cuts, ~jnp.outer(rows, columns), share)
