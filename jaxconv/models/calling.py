"""One way to call a `ConvNet` and a user's own Linen module."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxconv import ops
from jaxconv.errors import UserError
from jaxconv.models import table
from jaxconv.models.convnet import ConvNet
from jaxconv.models.layers import Trainable

Variables = dict[str, Any]

_TRUE_IN_TRAINING = ("train", "training", "is_train", "is_training")
_FALSE_IN_TRAINING = ("deterministic", "use_running_average")


def check_module(model: object) -> None:
    """Refuse what is not a Linen module that can be called with a batch of images."""
    # NNX's bridge to Linen is refused too: it cannot pass on whether the module is training.
    if any(kind.__module__.startswith("flax.nnx") for kind in type(model).__mro__):
        raise UserError(
            f"{type(model).__name__} is an NNX module, and jaxconv trains Linen modules. Write it "
            "with flax.linen, or train it with NNX's own step on jaxconv.data.batches"
        )
    if isinstance(model, type) or inspect.isfunction(model):
        raise UserError(f"give a model and not what makes one: {model.__name__}(...)")
    if not isinstance(model, nn.Module):
        raise UserError(f"a model is a flax.linen module, not a {type(model).__name__}")
    try:
        inspect.signature(model.__call__).bind(None, **_mode_of(model, True)[1])
    except TypeError as error:
        raise UserError(
            f"{type(model).__name__} cannot be called with images alone ({error}). Its mode must "
            f"be called one of {', '.join(_TRUE_IN_TRAINING + _FALSE_IN_TRAINING)}"
        ) from None


def has_own_code(model: nn.Module) -> bool:
    layers = table.flatten(model.layers) if isinstance(model, ConvNet) else [model]
    return not all(map(table.is_built_in, layers))


def _mode_of(model: nn.Module, train: bool) -> tuple[nn.Module, dict[str, Any]]:
    """A keyword tells a module its mode. An attribute stays as it was set while it trains."""
    mode = dict.fromkeys(_TRUE_IN_TRAINING, train) | dict.fromkeys(_FALSE_IN_TRAINING, not train)
    taken = inspect.signature(model.__call__).parameters
    if keywords := {name: value for name, value in mode.items() if name in taken}:
        return model, keywords
    attributes = {name: value for name, value in mode.items() if name in vars(model) and not train}
    return (model.clone(**attributes) if attributes else model), {}  # type: ignore[arg-type]


def has_mode(model: nn.Module) -> bool:
    return bool(_mode_of(model, True)[1])


def matmul_precision(precision: str) -> AbstractContextManager:
    """float32 means all of its bits, where a GPU or TPU would by default use fewer."""
    return jax.default_matmul_precision("highest" if precision == "float32" else None)


def initial_variables(model: nn.Module, key: Array, shape: tuple[int, ...]) -> Variables:
    check_module(model)
    model, mode = _mode_of(model, False)
    variables = nn.meta.unbox(model.init(key, jnp.zeros((1, *shape), jnp.float32), **mode))
    # What `sow` collects is a tuple of one call's values, and no part of the state.
    kept = {path: x for path, x in flatten_dict(variables).items() if not isinstance(x, tuple)}
    return unflatten_dict(kept)  # type: ignore[no-any-return]


def abstract_variables(model: nn.Module, shape: tuple[int, ...]) -> Variables:
    """Built-in layers state their shapes, which is far quicker than tracing their initialisers."""
    if type(model) is not ConvNet or has_own_code(model):
        return jax.eval_shape(lambda: initial_variables(model, jax.random.key(0), shape))
    table.check_input(model.layers, shape)
    shapes = {
        (collection, layer.name, name): jax.ShapeDtypeStruct(size, jnp.float32)
        for layer, given in table.walk(model.layers, shape)
        if isinstance(layer, Trainable)
        for collection, arrays in layer.variable_shapes(given).items()
        for name, size in arrays.items()
    }
    return unflatten_dict(dict(sorted(shapes.items())))  # type: ignore[no-any-return]


def check_shapes(found: Variables, expected: Variables, source: object, whole: bool = True) -> None:
    """Unless it must be `whole`, `found` may lack some of the network's variables."""
    if found and not set(found) & set(expected):
        raise UserError(f"{source} must be as `model.init` gives them: {{'params': {{...}}}}")
    has, needs = (
        {"/".join(path): value.shape for path, value in flatten_dict(variables).items()}
        for variables in (found, expected)
    )
    for name in needs | has if whole else has:
        if has.get(name) != needs.get(name):
            raise UserError(
                f"{source} does not fit the network: for {name} it has {has.get(name, 'nothing')} "
                f"and the network needs {needs.get(name, 'nothing')}"
            )


def check_width(model: nn.Module, shape: tuple[int, ...], classes: int) -> None:
    """Too few outputs would leave classes unlearned, and too many would have no names."""
    images = jax.ShapeDtypeStruct((2, *shape), jnp.float32)
    if isinstance(model, ConvNet):
        found: object = 2, model.num_classes
    else:
        variables = abstract_variables(model, shape)
        logits = jax.eval_shape(lambda v, x: _outputs(model, v, x), variables, images)
        found = getattr(logits, "shape", f"a {type(logits).__name__}")
    if found != (2, classes):
        raise UserError(
            f"the data has {classes} classes, so for 2 images {type(model).__name__} must give "
            f"logits of shape (2, {classes}), and it gives {found}"
        )


def _outputs(model: nn.Module, variables: Variables, images: Array) -> Any:
    model, mode = _mode_of(model, False)
    return model.apply(variables, images, **mode)


def apply_in_evaluation(
    model: nn.Module, precision: str, variables: Variables, images: Array
) -> Array:
    with matmul_precision(precision):
        return jnp.asarray(_outputs(model, variables, images.astype(precision)), jnp.float32)


def apply_in_training(
    model: nn.Module, variables: Variables, images: Array, key: Array, axis: str | None, ids: Array
) -> tuple[Array, list[tuple[float, Array]], Variables]:
    """Logits, (weight, logits) of auxiliary classifiers, and the updated running statistics."""
    running = [name for name in variables if name != "params"]
    model, keywords = _mode_of(model, True)
    if isinstance(model, ConvNet):
        keywords |= {"batch_axis": axis, "example_ids": ids}
        rngs = {"dropout": key}
    else:  # Flax draws from `params` for any stream that is not given
        key = jax.random.fold_in(key, ids[0])
        rngs = {"dropout": key, "params": jax.random.fold_in(key, 0)}
    logits: Any
    logits, updated = model.apply(
        variables, images, rngs=rngs, mutable=[*running, "auxiliary"], **keywords
    )
    sown = updated.get("auxiliary", {}).values()
    sides = [(weight, ops.widened(side)) for pairs in sown for weight, side in pairs]
    statistics = {name: updated[name] for name in running}
    if axis and not isinstance(model, ConvNet):  # its batch norm has seen this device's share only
        statistics = jax.tree.map(lambda x: _mean_if_float(x, axis), statistics)
    return ops.widened(logits), sides, statistics


def _mean_if_float(x: Array, axis: str) -> Array:
    return jax.lax.pmean(x, axis) if jnp.issubdtype(x.dtype, jnp.floating) else x
