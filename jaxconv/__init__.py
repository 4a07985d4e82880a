"""The classic convolutional networks in JAX. Names load on first use, so importing is free."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxconv.api import boost, cross_validate, evaluate, fit, load
    from jaxconv.classifier import Classifier
    from jaxconv.errors import UserError
    from jaxconv.training.config import TrainConfig

__all__ = [
    "Classifier",
    "TrainConfig",
    "UserError",
    "boost",
    "cross_validate",
    "evaluate",
    "fit",
    "load",
]

_HOMES = {"Classifier": "classifier", "TrainConfig": "training.config", "UserError": "errors"}


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(f"jaxconv.{_HOMES.get(name, 'api')}"), name)
    if name in ("data", "interop", "models", "ops"):
        return import_module(f"jaxconv.{name}")
    raise AttributeError(f"module 'jaxconv' has no attribute {name!r}")
