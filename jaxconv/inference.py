"""Running a network over many images, in order and on all devices."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv.console import progress
from jaxconv.data.batches import in_order, prefetched
from jaxconv.data.loader import Loader, Ready
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.errors import UserError, check_positive
from jaxconv.models.calling import Variables, mode
from jaxconv.parallel.layout import Layout

_PIXELS_PER_DEVICE = {"cpu": 16 * 224 * 224, "other": 128 * 224 * 224}


def outputs_of(
    layout: Layout, preprocessing: Preprocessing, precision: str = "float32"
) -> Callable[..., Array]:
    """`(variables, canvases, view=0)` to the network's outputs for that crop."""

    def outputs(variables: Variables, canvases: Array, view: int | Array = 0) -> Array:
        inputs = preprocessing.view(canvases, view).astype(precision)
        with jax.default_matmul_precision("highest" if precision == "float32" else None):
            return jnp.asarray(layout.model.apply(variables, inputs, **mode(layout.model, False)))

    return outputs


def log_probabilities_of(outputs: Callable[..., Array], crops: int = 1) -> Callable[..., Array]:
    """Ten crops are combined as the papers do: by the mean of their probabilities."""
    if crops not in (1, 10):
        raise UserError(f"--crops is 1 or 10, not {crops}")

    def log_probabilities(variables: Variables, canvases: Array) -> Array:
        def of_view(view: int | Array) -> Array:
            return jax.nn.log_softmax(outputs(variables, canvases, view).astype(jnp.float32))

        if crops == 1:
            return of_view(0)
        return jax.nn.logsumexp(jax.lax.map(of_view, jnp.arange(crops)), 0) - np.log(crops).item()

    return log_probabilities


def stream(
    forward: Callable[..., Array],
    variables: Variables,
    loader: Loader | Ready,
    layout: Layout,
    batch_size: int | None = None,
    title: str = "Scoring",
) -> Iterator[np.ndarray]:
    """The rows that a launched `forward` gives for each image, a batch at a time."""
    if batch_size is None:
        pixels = _PIXELS_PER_DEVICE["cpu" if layout.platform == "cpu" else "other"]
        batch_size = layout.shards * min(max(pixels // loader.pixels, 1), 256)
    check_positive(batch_size=batch_size)
    # One shape for all batches, from few choices, so that little has to be compiled.
    size = min(batch_size, 1 << max(len(loader) - 1, 0).bit_length())
    padded = -(-size // layout.shards) * layout.shards

    def load(indices: np.ndarray) -> tuple[np.ndarray, Array]:
        return indices, layout.load_batch(loader, np.resize(indices, padded))

    with progress(title, len(loader)) as update:
        for indices, canvases in prefetched(load, in_order(len(loader), size)):
            yield np.asarray(forward(variables, canvases))[: len(indices)]
            update(indices[-1] + 1)
