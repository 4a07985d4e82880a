"""A network as JSON, and back. A table is stored whole, and a user's own code only by its name."""

from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxconv.errors import UserError
from jaxconv.models import layers
from jaxconv.models.calling import Variables, apply_in_evaluation
from jaxconv.models.convnet import ConvNet
from jaxconv.models.layers import Layer
from jaxconv.models.table import BUILT_IN, is_built_in

_CHECKED_OUTPUTS = 16
_OUTPUT_TOLERANCE = 0.05  # of the largest: a module may compute in bfloat16, on other hardware


class _NeedsCode(Exception):
    pass


def describe(model: nn.Module) -> dict[str, Any]:
    if isinstance(model, ConvNet):
        return {"image_size": model.image_size, "layers": to_json(model.layers)}
    return {"module": type(model).__qualname__}


def rebuild(description: dict[str, Any], source: object) -> ConvNet:
    try:
        if "module" in description:
            raise _NeedsCode(f"your own module {description['module']}")
        return ConvNet(from_json(description["layers"]), description["image_size"])
    except _NeedsCode as what:
        raise UserError(
            f"{source} holds weights for {what}. Its code is not stored, so open it in Python "
            "with jaxconv.load(path, model=your_model)"
        ) from None


def to_json(value: Any) -> Any:
    """Of a table, or of a module's attributes. What JSON cannot hold is only named, as `code`."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, type) or not (is_dataclass(value) or isinstance(value, Layer)):
        return {"code": getattr(value, "__name__", type(value).__name__)}
    names = [x.name for x in fields(value) if x.init] if is_dataclass(value) else vars(value)
    settings = {name: to_json(getattr(value, name)) for name in names if name != "parent"}
    return {"type": type(value).__name__, **settings} | (
        {} if is_built_in(value) else {"own": True}
    )


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(from_json(item) for item in value)
    if not isinstance(value, dict):
        return value
    if "type" not in value:
        raise _NeedsCode(f"a layer that holds your own {value['code']}")
    name = value["type"]
    # Nothing is imported here, so that opening a model never runs code that it names.
    own = {kind.__name__: kind for kind in layers.DEFINED if kind not in BUILT_IN.values()}
    if not (kind := (own if value.get("own") else own | BUILT_IN).get(name)):
        raise _NeedsCode(f"your own layer {name}, which has not been imported")
    return kind(**{k: from_json(item) for k, item in value.items() if k not in ("type", "own")})


def sample_outputs(model: nn.Module, variables: Variables, shape: tuple[int, ...]) -> list[float]:
    """Some logits for a fixed input, by which to tell later whether the code has changed."""
    noise = np.random.RandomState(0).standard_normal((1, *shape)).astype(np.float32)
    logits = jax.jit(partial(apply_in_evaluation, model, "float32"))(variables, noise)
    return np.asarray(logits)[0, :_CHECKED_OUTPUTS].tolist()  # type: ignore[no-any-return]


def check_outputs(found: list[float], stored: list[float], source: object) -> None:
    if np.abs(np.subtract(found, stored)).max() > _OUTPUT_TOLERANCE * np.abs(stored).max():
        raise UserError(
            f"{source} was trained with other code: with the same weights, this module or layer "
            "gives other outputs than it did then. Give the one that was trained"
        )
