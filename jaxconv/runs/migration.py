"""Runs of formats 1 and 2, read as those of today."""

from typing import Any

import jax
import numpy as np

from jaxconv.data.batching import augmentation_key
from jaxconv.planning.config import AUGMENTATIONS, SCHEDULE_SETTINGS

_OPTIMIZER, _FORMER_OPTIMIZER = "opt_state:1:", "optimizer:"
_NEWLY_FROM_SOLVERS = (
    *("lr_mult", "decay_mult", "momentum2", "delta"),
    *("batch_size", "mirror", "image_size", "fit"),
)


def config_of(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's config.json."""
    if "code" in stored:
        return stored
    asked, settings = stored["asked"], dict(stored["settings"])
    # --holdout used to have a value, and no effect, beside a test split.
    has_choices = settings["early_stopping"] or settings["schedule"] == "plateau"
    if "test" in stored["data"] and not has_choices:
        settings["holdout"] = None
    # Recipes used to fill these in where they now leave them unset.
    unsure: tuple[str, ...] = (
        "resize",
        *SCHEDULE_SETTINGS,
        *(AUGMENTATIONS if asked["augment"] is False else ()),
    )
    unsure += _NEWLY_FROM_SOLVERS if asked["solver"] else ()
    return (
        {"split_rule": 1, "code": {}} | stored | {"settings": settings, "recipe_may_differ": unsure}
    )


def under_former_names(arrays: dict[str, Any]) -> dict[str, Any]:
    return {_renamed(name, _OPTIMIZER, _FORMER_OPTIMIZER): x for name, x in arrays.items()}


def arrays_of(stored: dict[str, Any], like: dict[str, Any], seed: int) -> dict[str, Any]:
    """A checkpoint's. They had no random key, and the count of drops is in the history too."""
    if "drops" not in stored:
        return stored
    arrays = {_renamed(name, _FORMER_OPTIMIZER, _OPTIMIZER): x for name, x in stored.items()}
    del arrays["drops"]
    key = np.asarray(augmentation_key(seed))
    placed = jax.make_array_from_callback(key.shape, like["key"].sharding, key.__getitem__)
    return arrays | {"key": placed}


def _renamed(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name
