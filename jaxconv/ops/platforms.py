"""Choosing an operator's form for the platform that it is compiled for."""

from collections.abc import Callable

from jax import Array, lax

Form = Callable[..., Array]


def by_platform(*arrays: Array, default: Form, **forms: Form) -> Array:
    """`forms` are for `cpu` and `cuda`. All are traced, but only one is lowered."""
    return lax.platform_dependent(*arrays, default=default, **forms)
