"""Choosing an operator's form for the platform that it is compiled for."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")
Form = Callable[..., Any]
_KERNEL_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def choose(
    x: Array, plain: bool, *, definition: Callable[[Array], T], cpu: Form, cuda: Form | None = None
) -> T:
    """One of these functions of x. The CPU's kernels compute in float32, so not in float64."""
    if plain or not x.size:
        return definition(x)
    forms = {"cuda": cuda} if cuda else {}
    if x.dtype in _KERNEL_TYPES and os.name == "posix":
        forms["cpu"] = lambda x: jax.tree.map(lambda y: y.astype(x.dtype), cpu(x))
    return by_platform(x, default=definition, **forms)


def by_platform(x: Array, default: Callable[[Array], T], **forms: Form) -> T:
    """Only one is lowered. All are traced, unless a `shard_map` or `pmap` says where it runs."""
    platform = getattr(jax.sharding.get_abstract_mesh().abstract_device, "platform", None)
    if platform == "cpu":
        return forms.get("cpu", default)(x)  # type: ignore[no-any-return]
    possible = {name: form for name, form in forms.items() if not (platform and name == "cpu")}
    return lax.platform_dependent(x, default=default, **possible)
