"""Running a network over many images, in order and on all devices."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv.console import if_slow, progress
from jaxconv.data.loader import ArrayLoader, Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.sampling import in_order, prefetched
from jaxconv.data.screening import ScreeningLoader
from jaxconv.errors import UserError, check_positive
from jaxconv.models.calling import Variables, apply_in_evaluation
from jaxconv.parallel.layout import Layout

_PIXELS_PER_DEVICE = {"cpu": 16 * 224 * 224, "other": 128 * 224 * 224}
_CACHED_PIXELS = 1 << 17

View = tuple[Preprocessing, Any]
"""How to get from a canvas to an input: the preprocessing, and the number of one of its crops."""
Batch = tuple[int, Array | np.ndarray]
"""How many rows count, and the canvases."""


def outputs_of(model: nn.Module, precision: str) -> Callable[..., Array]:
    def outputs(variables: Variables, view: View, canvases: Array) -> Array:
        return apply_in_evaluation(model, precision, variables, view[0].view(canvases, view[1]))

    return outputs


def log_probabilities_of(outputs: Callable[..., Array]) -> Callable[..., Array]:
    def log_probabilities(variables: Variables, view: View, canvases: Array) -> Array:
        return jax.nn.log_softmax(outputs(variables, view, canvases))

    return log_probabilities


def views(layout: Layout, preprocessing: Preprocessing, crops: int = 1) -> list[View]:
    """They are arguments, so that one program serves every crop and any statistics."""
    if crops not in (1, 10):
        raise UserError(f"--crops is 1 or 10, not {crops}")
    placed = layout.place(preprocessing.as_arrays())
    return [(placed, layout.place(np.int32(number))) for number in range(crops)]


class Forward:
    """`function(variables, view, canvases)`, launched on a layout."""

    def __init__(self, layout: Layout, function: Callable[..., Array]) -> None:
        self.layout, self.launch = layout, layout.compile_forward(function)
        self.compiled: dict[tuple[int, ...], Any] = {}

    def compile(self, variables: Variables, view: View, canvases: Any) -> Any:
        if canvases.shape not in self.compiled:
            self.compiled[canvases.shape] = self.launch.lower(variables, view, canvases).compile()
        return self.compiled[canvases.shape]

    def stream(
        self,
        variables: Variables,
        views: list[View],
        batches: Iterable[Batch],
        total: int,
        title: str = "Scoring",
    ) -> Iterator[np.ndarray]:
        """A row for each image. Several views need log-probabilities, which they average."""
        running: deque[tuple[int, Array]] = deque()
        # An accelerator starts on the next batch while the host reads the last one.
        lead, done = int(self.layout.platform != "cpu"), 0
        update = None
        with ExitStack() as stack:
            for count, canvases in batches:
                if not done and count < total:  # one batch may take less time than making a bar
                    update = stack.enter_context(progress(title, total))
                if canvases.shape not in self.compiled:
                    with if_slow("Compiling the network"):
                        self.compile(variables, views[0], canvases)
                rows = [self.compiled[canvases.shape](variables, view, canvases) for view in views]
                running.append((count, _log_of_mean(rows) if rows[1:] else rows[0]))
                done += count
                while len(running) > (lead if done < total else 0):
                    count, oldest = running.popleft()
                    yield np.asarray(oldest)[:count]
                if update:
                    update(done)


@jax.jit
def _log_of_mean(log_probabilities: list[Array]) -> Array:
    """Crops are combined as the papers do: by the mean of their probabilities."""
    return jax.nn.logsumexp(jnp.stack(log_probabilities), 0, b=1 / len(log_probabilities))


def batch_size_for(layout: Layout, pixels: int, count: int, most: int | None = None) -> int:
    """For `count` inputs of so many pixels. Few sizes occur, so that little has to be compiled.

    It does not follow the cores, since the batch bears on a convolution's rounding.
    """
    check_positive(batch_size=most)
    if most is None:
        each = _PIXELS_PER_DEVICE["cpu" if layout.platform == "cpu" else "other"]
        if layout.platform == "cpu":  # a few small images stay in the cache
            each = min(each, max(32 * pixels, _CACHED_PIXELS))
        most = layout.shards * min(max(each // pixels, 1), 256)
    size = min(most, 1 << max(count - 1, 0).bit_length())
    return -(-size // layout.shards) * layout.shards


def batches(
    loader: Loader | ArrayLoader | ScreeningLoader, layout: Layout, size: int
) -> Iterator[Batch]:
    """All of one shape: the last is filled up with copies."""

    def with_copies(indices: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(indices, return_inverse=True)
        return loader(distinct)[places]

    def load(indices: np.ndarray) -> Batch:
        read = loader if len(indices) == size else with_copies
        return len(indices), layout.load_batch(read, np.resize(indices, size))

    if len(loader) == size == layout.mesh.size == 1:
        return iter([(1, loader(np.arange(1)))])  # a launch copies it sooner than `device_put`
    parts = in_order(len(loader), size)
    return prefetched(load, parts, layout.batches_ahead) if len(loader) > size else map(load, parts)
