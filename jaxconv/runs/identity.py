"""What must be the same when a run is resumed, beside its settings."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Sequence
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, ShapeDtypeStruct

from jaxconv import training
from jaxconv.console import note
from jaxconv.data.examples import Examples
from jaxconv.models import ConvNet, description
from jaxconv.models.calling import has_own_code
from jaxconv.planning.plan import Plan
from jaxconv.runs.callbacks import Callback, with_state
from jaxconv.runs.storage import by_name

_PARTS = {"model": "your own module or layers", "optimizer": "`optimizer=`", "loss": "`loss=`"}


class _SumOfWeights(nn.Module):
    def __call__(self, images: Array) -> Array:
        return images[:, 0, 0] * jnp.arange(2)[None] * optax.tree.sum(self.variables["params"])


def of_inputs(plan: Plan, examples: Examples) -> dict[str, Any]:
    given, new = plan.network.variables or {}, plan.network.new_layers
    old_layers = {name: x for name, x in given.get("params", {}).items() if name not in new}
    arrays = jax.tree.leaves({**given, "params": old_layers})
    weights = sum(zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data) for array in arrays)
    network = description.describe(plan.network.model)
    return {"data": examples.identity, "network": network, "weights": weights}


def of_own_code(
    plan: Plan,
    optimizer: optax.GradientTransformation | None,
    loss: training.Loss | None,
    callbacks: Sequence[Callback],
) -> dict[str, Any]:
    """A user's code is known by the program that it traces to, so comments and names may change."""
    model, shape, code = plan.network.model, plan.preprocessing.input_shape, dict[str, Any]()
    labels = ShapeDtypeStruct((2,), np.int32)
    if has_own_code(model):

        def first_step(key: Array, images: Array, labels: Array) -> Any:
            state = training.init_state(model, optax.identity(), key, shape)
            step = training.make_train_step(model, optax.identity(), precision="float32")
            return step(state, images, labels)

        images = ShapeDtypeStruct((2, *shape), np.float32)
        code["model"] = _digest(first_step, jax.random.key(0), images, labels)
        code["attributes"] = None if isinstance(model, ConvNet) else description.to_json(model)
    if optimizer is not None:
        # With a stand-in of the same shapes for the model, only the optimizer is traced.
        params = plan.network.trained_shapes
        opt_state = jax.eval_shape(optimizer.init, params)
        state = training.TrainState(
            jnp.int32(0), jax.random.PRNGKey(0), params, opt_state, {"params": {}}
        )
        step = training.make_train_step(_SumOfWeights(), optimizer, precision="float32")

        def start_and_step(state: training.TrainState, labels: Array) -> Any:
            return optimizer.init(state.params), step(state, jnp.ones((2, 1, 1, 1)), labels)

        code["optimizer"] = _digest(start_and_step, state, labels)
        code["optimizer_state"] = zlib.crc32(repr(list(by_name(opt_state))).encode())
    if loss is not None:
        logits = ShapeDtypeStruct((2, plan.network.classes), np.float32)
        code["loss"] = _digest(jax.value_and_grad(lambda x, y: jnp.sum(loss(x, y))), logits, labels)
    if code:
        code["traced_with"] = _libraries()
    return {"code": code | {"callbacks": len(with_state(callbacks))}}


def first_change(stored: dict[str, Any], now: dict[str, Any], is_extended: bool) -> str | None:
    """In words. A longer run may give its optimizer other numbers, for a longer schedule."""
    now = json.loads(json.dumps(now))
    for key in ("data", "network", "weights"):
        if change := _difference(stored[key], now[key], key):
            return change
    old, new = stored["code"], now["code"]
    if old.get("attributes") and (
        change := _difference(old["attributes"], new.get("attributes"), "network")
    ):
        return change
    if (count := old.get("callbacks", 0)) != new["callbacks"]:
        return f"it was begun with {count} callbacks that have a state_dict, not {new['callbacks']}"
    is_comparable = old.get("traced_with") == new.get("traced_with")
    for part, name in _PARTS.items():
        if part != "model" and (part in old) != (part in new):
            return f"it was begun {'with' if part in old else 'without'} {name}"
        aspect = "form" if part == "optimizer" and is_extended else "whole"
        if is_comparable and part in old and old[part][aspect] != new[part][aspect]:
            return f"what {name} computed has changed"
    if old.get("optimizer_state") != new.get("optimizer_state"):
        return "`optimizer=` has another kind of state"
    if "traced_with" in old and not is_comparable:
        note("The libraries or the devices have changed, so your own code cannot be compared")
    return None


def _digest(function: Callable, *arguments: Any) -> dict[str, str]:
    """Of the whole program, and of its form without the constants."""
    with jax.default_matmul_precision("highest"):
        program = jax.jit(function).lower(*arguments).as_text()
    program = re.sub(r"work = dense<[^>]*>", "", program)  # a CPU kernel's blocks follow the cores
    texts = {"whole": program, "form": re.sub(r"dense<[^>]*>", "", program)}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}


def _libraries() -> str:
    """The same code traces to another program under other versions, and then cannot be compared."""
    package = Path(training.__file__).parents[1]
    sources = sorted(
        x for part in ("ops", "models", "training") for x in package.glob(f"{part}/**/*.py")
    )
    own = zlib.crc32(b"".join(source.read_bytes() for source in sources))
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "jaxlib", "flax", "optax"))
    return f"{versions}, jaxconv {own:08x}, {jax.default_backend()}"


def _difference(old: Any, new: Any, where: str) -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        # Formats 1 and 2 did not mark a user's own layers.
        parts = [(key, old.get(key), new.get(key)) for key in old | new if key != "own"]
    elif isinstance(old, list) and isinstance(new, list):
        pairs = enumerate(zip_longest(old, new))
        parts = [(a.get("name") or i if isinstance(a, dict) else i, a, b) for i, (a, b) in pairs]
    else:
        return None if old == new else f"{where} was {old} and is now {new}"
    changes = (_difference(before, after, f"{where}/{key}") for key, before, after in parts)
    return next(filter(None, changes), None)
