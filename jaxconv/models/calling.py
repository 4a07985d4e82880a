"""One way to call a `ConvNet` and a user's own Linen module."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxconv import ops
from jaxconv.models.convnet import ConvNet

Variables = dict[str, Any]


def mode(model: nn.Module, train: bool) -> dict[str, Any]:
    """The keyword by which this module is told whether it is training, if it has one."""
    keywords = {"train": train, "training": train, "deterministic": not train}
    taken = inspect.signature(model.__call__).parameters
    return {name: value for name, value in keywords.items() if name in taken}


def matmul_precision(precision: str) -> AbstractContextManager:
    """float32 means all of its bits, where a GPU or TPU would by default use fewer."""
    return jax.default_matmul_precision("highest" if precision == "float32" else None)


def initial_variables(model: nn.Module, key: Array, shape: tuple[int, ...]) -> Variables:
    return dict(model.init(key, jnp.zeros((1, *shape), jnp.float32), **mode(model, False)))


def abstract_variables(model: nn.Module, shape: tuple[int, ...]) -> Variables:
    return jax.eval_shape(lambda: initial_variables(model, jax.random.key(0), shape))


def apply_in_training(
    model: nn.Module, variables: Variables, images: Array, key: Array, axis: str | None, ids: Array
) -> tuple[Array, list[tuple[float, Array]], Variables]:
    """Logits, (weight, logits) of auxiliary classifiers, and the updated running statistics."""
    running = [name for name in variables if name != "params"]
    keywords: dict[str, Any] = mode(model, True)
    if isinstance(model, ConvNet):
        keywords |= {"batch_axis": axis, "example_ids": ids}
    else:
        key = jax.random.fold_in(key, ids[0])
    logits: Any
    logits, updated = model.apply(
        variables, images, rngs={"dropout": key}, mutable=[*running, "auxiliary"], **keywords
    )
    sides = [side for sown in updated.get("auxiliary", {}).values() for side in sown]
    statistics = {name: updated[name] for name in running}
    if axis and not isinstance(model, ConvNet):  # its batch norm has seen this device's share only
        statistics = jax.lax.pmean(statistics, axis)
    return ops.widened(logits), sides, statistics
