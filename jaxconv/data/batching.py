"""Training batches without end, from any source. A batch is a function of the seed and the step."""

import itertools
import operator
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv.data import defaults
from jaxconv.data.augmentation import Augmentation
from jaxconv.data.bands import Bands
from jaxconv.data.cache import Storage, as_bytes
from jaxconv.data.canvas import Canvas, as_size
from jaxconv.data.examples import Examples, Holdout, check_trainable, read_examples
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.probe import check_same_in_all, probe
from jaxconv.data.record import TrainingRecord
from jaxconv.data.sampling import in_order, prefetched, training_batch
from jaxconv.data.sources import Data, open_dataset
from jaxconv.data.survey import band_statistics
from jaxconv.errors import UserError, check_divides, check_positive
from jaxconv.files import local_path
from jaxconv.outputs import check_outside
from jaxconv.parallel.layout import Layout
from jaxconv.parallel.peers import ALONE, joined


def batches(
    data: Data,
    batch_size: int,
    image_size: Any = None,
    *,
    seed: int = 0,
    start: int = 0,
    layout: Layout | None = None,
    augment: bool | Augmentation = True,
    holdout: float | None = None,
    bands: str | None = None,
    pretrained: Any = None,
    skip_unreadable: bool = False,
    any_scale: bool = False,
    cache_dir: str | Path | None = None,
    cache_size: str | int | None = None,
) -> "Batches":
    """Normalised, augmented float32 images with their int32 labels, from the train split.

    Every image is read once first, as in `fit`, and is then kept in memory or on disk if it fits.

    Args:
        image_size: N or (height, width). By default the images' own, up to 224.
        start: the step of the first batch. To resume, give `state.step`.
        layout: the batches are then loaded straight onto its devices.
        augment: what `fit` would choose for this data, none, or an `Augmentation`.
        holdout: the share of train to set aside as the `val` split, if the data has none.
        pretrained: a `Classifier` to fine-tune, whose sizes, bands and scaling are used.
        bands, skip_unreadable, any_scale, cache_dir, cache_size: as in `TrainConfig`.

    >>> stream = jaxconv.data.batches(jaxconv.data.digits(), batch_size=64, seed=0)
    >>> images, labels = next(stream)
    >>> images.shape, labels.shape, len(stream.classes)
    ((64, 28, 28, 1), (64,), 10)
    """
    check_positive(batch_size=batch_size)
    check_divides(batch_size, layout.shards if layout else 1)
    seed, start = operator.index(seed), operator.index(start)
    if not 0 <= seed < 2**31 or start < 0:
        raise UserError("seed is from 0 to 2 billion, and start is 0 or more")
    check_trainable(dataset := open_dataset(data))
    if holdout is not None and ("val" in dataset.splits or not 0 < holdout < 1):
        raise UserError("holdout is a share between 0 and 1, for data that has no val split")
    size = as_size("image_size", image_size)
    if pretrained and (bands or size not in (None, pretrained.preprocessing.crop)):
        raise UserError("the pretrained model sets the bands and the size: leave them out")

    peers = joined() if layout and layout.spans_processes else ALONE
    check_same_in_all(dataset, peers)
    chosen, depth, shapes = probe(
        dataset.splits["train"].images, Bands.parse(bands) if bands else None, peers
    )
    if pretrained:
        canvas, size = pretrained.preprocessing.canvas, pretrained.preprocessing.crop
    else:
        size = size or defaults.input_size(shapes, 224)
        canvas = Canvas(chosen, defaults.canvas_size(shapes, size) if augment else size, depth)
    if augment and not isinstance(augment, Augmentation):
        augment = Augmentation(
            crop=True,
            shift=defaults.SHIFT if canvas.size == size else 0.0,
            mirror=defaults.suits_mirror(dataset.classes, shapes),
            flip=defaults.suits_flip(dataset.classes, shapes),
        )
    if folder := local_path(cache_dir) if cache_dir else None:
        check_outside(folder, dataset.inputs)
    examples = read_examples(
        Storage(folder, as_bytes(cache_size), peers=peers).with_caches(
            dataset, [(name, canvas) for name in dataset.splits]
        ),
        canvas,
        Holdout(holdout, seed) if holdout else None,
        pretrained.trained_on if pretrained else TrainingRecord(),
        skip_unreadable=skip_unreadable,
        any_scale=any_scale,
        peers=peers,
    )
    standard = Preprocessing(canvas, size, *band_statistics(examples.records))
    preprocessing, train = (
        pretrained.preprocessing if pretrained else standard,
        examples.splits["train"],
    )
    source = BatchSource(
        Loader(train.images, preprocessing), train.labels, batch_size, seed, layout
    )
    return Batches(examples, preprocessing, augment or Augmentation(), source, start)


@dataclass(frozen=True, eq=False)
class BatchSource:
    """The examples and labels of each step, as they are stored: not yet augmented."""

    load: Callable[[np.ndarray], np.ndarray]
    labels: np.ndarray
    batch_size: int
    seed: int
    layout: Layout | None

    def indices(self, step: int) -> np.ndarray:
        return training_batch(self.seed, step, self.batch_size, len(self.labels))

    def from_step(self, start: int, stop: int | None = None) -> Generator:
        """Several batches are loaded and copied to the devices while a step runs."""

        def examples(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self.load(indices), self.labels[indices]

        def on_devices(step: int) -> Any:
            if self.layout is None:
                return jax.block_until_ready(jax.device_put(examples(self.indices(step))))
            return jax.block_until_ready(self.layout.load_batch(examples, self.indices(step)))

        steps = itertools.count(start) if stop is None else range(start, stop)
        return prefetched(on_devices, steps, self.layout.batches_ahead if self.layout else 2)


def augmentation_key(seed: int) -> Array:
    """That of a state that was made with `jax.random.key(seed)`."""
    return jax.random.PRNGKey(seed + 1)


def augmented(
    layout: Layout | None, to_inputs: Callable, key: Array, step: Array, examples: Array
) -> Array:
    """`to_inputs(keys, examples)`, with a key for each place in the batch of this step.

    `to_inputs` is a `jax.tree_util.Partial`, so the statistics in it can be a program's arguments.
    """
    step_key = jax.random.split(jax.random.fold_in(key, step))[0]
    keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.arange(len(examples)))
    if layout is None:
        return to_inputs(keys, examples)  # type: ignore[no-any-return]
    return layout.map_rows(lambda function, rows: function(*rows), to_inputs, (keys, examples))  # type: ignore[no-any-return]


_augmented, _view = jax.jit(augmented, static_argnums=0), jax.jit(Preprocessing.view)


@dataclass(eq=False, repr=False)
class Batches:
    """An endless iterator of (images, labels). `Classifier.from_state` reads what it knows.

    Attributes:
        step: the number of the next batch.
    """

    examples: Examples
    preprocessing: Preprocessing
    augmentation: Augmentation
    source: BatchSource
    step: int = 0
    _loaded: Iterator[tuple[Array, Array]] = field(init=False)

    def __post_init__(self) -> None:
        self._loaded = self.source.from_step(self.step)
        place = self.source.layout.place if self.source.layout else jax.device_put
        to_inputs, key = (
            self.augmentation.of(self.preprocessing),
            augmentation_key(self.source.seed),
        )
        self._augment = partial(_augmented, self.source.layout, *place((to_inputs, key)))

    @property
    def classes(self) -> list[str]:
        return self.examples.classes

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.preprocessing.input_shape

    @property
    def steps_per_epoch(self) -> float:
        return len(self.source.labels) / self.source.batch_size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Array, Array]:
        canvases, labels = next(self._loaded)
        images = self._augment(np.int32(self.step), canvases)
        self.step += 1
        return images, labels

    def in_order(self, split: str = "val") -> Iterator[tuple[Array, np.ndarray]]:
        """A split's centre crops, once. The last batch may be smaller.

        Copies of training images are left out of val and test, as in every score.
        """
        if split not in self.examples.splits:
            cure = ". Pass holdout=0.1 to set some images aside" if split == "val" else ""
            raise UserError(
                f"there is no {split} split, only {', '.join(self.examples.splits)}{cure}"
            )
        part, learned = self.examples.splits[split], self.examples.learned.get(split)
        if learned is not None and not learned.all():
            part = part.take(np.flatnonzero(~learned))
        load = Loader(part.images, self.preprocessing)
        arrays, rows = self.preprocessing.as_arrays(), in_order(len(part), self.source.batch_size)
        loaded = prefetched(lambda indices: (load(indices), part.labels[indices]), rows)
        return ((_view(arrays, canvases), labels) for canvases, labels in loaded)
