"""Grad-CAM (Selvaraju et al., 2017), https://arxiv.org/abs/1610.02391, for any table of layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv.classifier import Classifier
from jaxconv.errors import UserError
from jaxconv.models import ConvNet, table
from jaxconv.models.calling import Variables, apply_in_evaluation
from jaxconv.models.layers import Conv, Shape, Sliding
from jaxconv.models.table import Branches, Table

_LEAST_SIDE = 3  # of maps that can still say where


@dataclass(frozen=True, eq=False)
class GradCAM:
    """At a named `layer`, or at the last convolution or block whose maps are at least 3x3.

    A table without convolutions gets its gradient times its input.
    """

    classifier: Classifier
    layer: str | None = None

    def __post_init__(self) -> None:
        if type(self.classifier) is not Classifier:
            raise UserError("trees have no gradient: explain the network that they were grown on")
        if not isinstance(self.classifier.model, ConvNet):
            raise UserError("only a network made from a table of layers can be explained")
        if self.layer and self.layer not in self._ends:
            raise UserError(f"--layer {self.layer}: choose from {', '.join(self._ends)}")

    def heat(self, canvases: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """(N, height, width) over the network's input: the evidence for each class, up to 1."""
        coarse = np.asarray(self._coarse(self._variables, canvases, classes))
        shape = self.classifier.preprocessing.input_shape
        first, apart = _grid(self._model.layers[: self._depth], shape)
        down, across = map(_interpolation, shape[:2], coarse.shape[1:], first, apart)
        heat = down @ coarse @ across.T
        return (heat / heat.max((1, 2), keepdims=True).clip(1e-30)).astype(np.float32)  # type: ignore[no-any-return]

    @property
    def _model(self) -> Any:
        return self.classifier.model

    @cached_property
    def _ends(self) -> dict[str, tuple[int, Shape]]:
        """For each convolution or block: how many layers lead to its maps, and their shape."""
        layers, shape, found = self._model.layers, self.classifier.preprocessing.input_shape, {}
        for layer in layers:
            shape = layer.output_shape(shape)
            convolves = any(isinstance(x, Conv) for x in table.flatten((layer,)))
            if convolves and len(shape) == 3 and not getattr(layer, "loss_weight", 0):
                found[layer.name] = len(table.up_to(layers, layer.name)), shape
        return found

    @cached_property
    def _depth(self) -> int:
        ends = [self._ends[self.layer]] if self.layer else [*self._ends.values()]
        large = [end for end in ends if min(end[1][:2]) >= _LEAST_SIDE]
        return (large or ends[:1] or [(0, ())])[-1][0]

    @cached_property
    def _variables(self) -> Variables:
        return jax.device_put(self.classifier.variables)  # type: ignore[no-any-return]

    @cached_property
    def _coarse(self) -> Callable[..., Array]:
        model, depth, preprocessing = self._model, self._depth, self.classifier.preprocessing
        front, back = (model.clone(layers=x) for x in (model.layers[:depth], model.layers[depth:]))

        def grad_cam(variables: Variables, canvases: Array, classes: Array) -> Array:
            def score(maps: Array) -> Array:
                logits = apply_in_evaluation(back, "float32", variables, maps)
                return jnp.take_along_axis(logits, classes[:, None], 1).sum()

            maps = apply_in_evaluation(front, "float32", variables, preprocessing.view(canvases))
            weights = jax.grad(score)(maps)
            weights = weights.mean((1, 2), keepdims=True) if depth else weights
            return jax.nn.relu((weights * maps).sum(3))

        return jax.jit(grad_cam)


def _grid(layers: Table, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """By axis, the pixel at the centre of the first position's field, and the pixels between two.

    Without padding, the maps cover only the middle of the picture.
    """
    first, apart = np.zeros(2), np.ones(2)
    for layer in layers:
        after = layer.output_shape(shape)
        start: Any
        if isinstance(layer, Sliding):
            start, step = (layer.size - 1) / 2 - layer.pad, np.array(layer.stride)
        elif isinstance(layer, Branches) and not layer.loss_weight:
            start, step = _grid(layer.tables[0], shape)
        else:
            step = np.divide(shape[:2], after[:2])
            start = (step - 1) / 2
        first, apart, shape = first + start * apart, apart * step, after
    return first, apart


def _interpolation(pixels: int, positions: int, first: float, apart: float) -> np.ndarray:
    """(pixels, positions) of linear weights."""
    places = ((np.arange(pixels) - first) / apart).clip(0, positions - 1)
    return (1 - abs(places[:, None] - np.arange(positions))).clip(0)  # type: ignore[no-any-return]
