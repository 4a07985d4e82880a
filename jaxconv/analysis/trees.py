"""Gradient-boosted trees (XGBoost) on arrays of features."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxconv.console import progress
from jaxconv.errors import needs_extra

Examples = tuple[np.ndarray, np.ndarray]
_ROWS_AT_ONCE = 8192


def grow(
    train: Examples,
    classes: int,
    rounds: int,
    val: Examples | None = None,
    patience: int = 20,
    **settings: Any,
) -> Any:
    """A booster. With `val` it is cut at the round with the lowest validation loss."""
    xgboost = needs_extra("xgboost", "Boosting")
    on_gpu = jax.default_backend() == "gpu" and xgboost.build_info().get("USE_CUDA")
    settings = {"eta": 0.1, "max_depth": 6, "max_bin": 64} | settings
    settings |= {"objective": "multi:softprob", "num_class": classes}
    settings |= {"device": "cuda" if on_gpu else "cpu"}

    class InParts(xgboost.DataIter):  # type: ignore[name-defined]
        """So that 8-bit pixels are never all in memory as floats."""

        def __init__(self, examples: Examples) -> None:
            self.examples, self.start = examples, 0
            super().__init__()

        def reset(self) -> None:
            self.start = 0

        def next(self, take: Callable) -> bool:
            features, labels = (x[self.start : self.start + _ROWS_AT_ONCE] for x in self.examples)
            self.start += _ROWS_AT_ONCE
            if len(labels):
                take(data=features.astype(np.float32), label=labels)
            return len(labels) > 0

    matrix = xgboost.QuantileDMatrix(InParts(train), max_bin=settings["max_bin"])
    watched = [(xgboost.DMatrix(*val), "val")] if val else []
    with progress("Boosting", rounds) as update:

        class Shown(xgboost.callback.TrainingCallback):  # type: ignore[name-defined]
            def after_iteration(self, _: Any, epoch: int, log: Any) -> bool:
                update(epoch + 1)
                return False

        stop = [xgboost.callback.EarlyStopping(rounds=patience, save_best=True)] if val else []
        return xgboost.train(
            settings, matrix, rounds, evals=watched, callbacks=[Shown(), *stop], verbose_eval=False
        )


def log_probabilities(booster: Any, features: np.ndarray) -> np.ndarray:
    margins = booster.inplace_predict(features.astype(np.float32), predict_type="margin")
    return np.asarray(margins - np.logaddexp.reduce(margins, 1, keepdims=True))
