"""Classifying a scene, patch by patch."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import product
from math import log, prod
from typing import Any

import numpy as np

from jaxconv.analysis.class_maps import ClassMap
from jaxconv.analysis.scenes import Axis, Scene, power_of_two_within
from jaxconv.classifier import Classifier
from jaxconv.console import note, progress
from jaxconv.data import scales
from jaxconv.data.canvas import Canvas, Size
from jaxconv.data.images import Arrays
from jaxconv.data.picture import Picture
from jaxconv.data.sampling import in_background, spread
from jaxconv.data.screening import OR_ANY_SCALE
from jaxconv.errors import UserError
from jaxconv.evaluation import pictures

_BYTES_AT_ONCE, _PREVIEW_SIDE, _SAMPLED_SIDE = 32 << 20, 1000, 6
_LIKE_RESOLUTION = 1.2


def classify_scene(
    classifier: Classifier, scene: Scene, stride: int | None, patch_size: Size | None
) -> ClassMap:
    """Each patch goes the way of an array through `predict`."""
    patch, shape = patch_size or _patch_size(classifier), scene.file.shape
    if patch[0] > shape[0] or patch[1] > shape[1]:
        raise UserError(
            f"{scene.path} has {shape[0]}x{shape[1]} pixels, and one patch {patch[0]}x{patch[1]}"
        )
    down, across = (Axis.of(n, side, stride or side) for n, side in zip(shape, patch, strict=True))
    _check_like_training(classifier, scene, down, across)
    classifier, grid = replace(classifier, any_scale=True), (len(down.starts), len(across.starts))
    classes, confidence = np.full(grid, -1, np.int32), np.zeros(grid, np.float32)
    reader = _Patches(classifier, scene, down, across)
    with (
        progress("Mapping", classes.size, is_alone=True) as update,
        closing(in_background(reader.in_parts())) as parts,
    ):
        for cells, pixels in parts:
            images = Arrays(pixels, f"{scene.path}, patch")
            scores = np.concatenate([*classifier.log_probabilities(images)])
            if np.isnan(scores).any():
                raise UserError("the model's outputs are not finite: its weights have diverged")
            classes.flat[cells], confidence.flat[cells] = scores.argmax(1), np.exp(scores.max(1))
            update(reader.done)
    if (classes < 0).all():
        raise UserError(f"{scene.path}: every pixel is missing")
    file = scene.file
    georeference = {"crs": file.crs, "transform": file.transform}
    if file.gcps[0] and not file.crs:
        georeference = {"gcps": file.gcps[0], "crs": file.gcps[1]}
    if (areas := scene.pixel_areas(down.edges[:-1] + np.diff(down.edges) / 2)) is None:
        note(f"{scene.path} has no coordinate system and scale, so areas are only in pixels")
    return ClassMap(
        classifier.classes,
        classes,
        confidence,
        down,
        across,
        valid=reader.valid,
        counts=reader.counts,
        pixel_areas=areas,
        georeference=georeference,
        preview=reader.preview,
        preview_step=reader.step,
    )


class _Patches:
    """Gives each cell that has data, with its patch. On the way it notes what the map needs.

    Attributes:
        valid: a bit for each pixel that is not missing; `counts` has their number in each cell.
    """

    def __init__(self, classifier: Classifier, scene: Scene, down: Axis, across: Axis) -> None:
        self.preprocessing = classifier.preprocessing
        self.scene, self.down, self.across = scene, down, across
        height, width = scene.file.shape
        self.valid = np.zeros((height, -(-width // 8)), np.uint8)
        self.counts, self.done = np.zeros((len(down.starts), len(across.starts)), np.int32), 0
        self.step = -(-max(height, width) // _PREVIEW_SIDE)
        self.preview = np.zeros((-(-height // self.step), -(-width // self.step), 3), np.uint8)

    def in_parts(self) -> Iterator[tuple[list[int], Any]]:
        """Cells and their patches, in whole batches. Those with missing pixels go apart."""
        shape = self.down.side, self.across.side, self.scene.count
        kind = np.dtype(self.scene.file.dtypes[0])
        count = max(power_of_two_within(_BYTES_AT_ONCE // (prod(shape) * kind.itemsize)), 8)
        cells, pixels, masked = list[int](), np.empty((count, *shape), kind), {}
        for cell, patch in self._patches():
            if np.ma.isMaskedArray(patch):
                masked[cell] = patch.copy()
            else:
                pixels[len(cells)] = patch
                cells.append(cell)
            if len(cells) == count:
                yield cells, pixels
                cells, pixels = [], np.empty_like(pixels)
            if len(masked) == count:
                yield [*masked], [*masked.values()]
                masked = {}
        rest = (cells, pixels[: len(cells)]), ([*masked], [*masked.values()])
        yield from (part for part in rest if part[0])

    def _patches(self) -> Iterator[tuple[int, np.ndarray]]:
        down, across, (height, width) = self.down, self.across, self.scene.window_shape
        for cell_rows, rows in down.parts(height):
            top, bottom = down.edges[[cell_rows.start, cell_rows.stop]]
            valid = np.ones((rows.stop - rows.start, across.edges[-1]), bool)
            for cell_columns, columns in across.parts(width):
                window = self.scene.read(rows, columns)
                if (missing := self.preprocessing.canvas.missing_bands(window.missing)) is not None:
                    valid[:, columns] = ~_in_all_bands(missing)
                self._add_to_preview(window, rows, columns)
                for i, j in product(
                    range(cell_rows.start, cell_rows.stop),
                    range(cell_columns.start, cell_columns.stop),
                ):
                    (y0, y1), (x0, x1) = down.edges[i : i + 2] - rows.start, across.edges[j : j + 2]
                    self.counts[i, j], self.done = (
                        np.count_nonzero(valid[y0:y1, x0:x1]),
                        self.done + 1,
                    )
                    y, x = down.starts[i] - rows.start, across.starts[j] - columns.start
                    if self.counts[i, j]:
                        yield (
                            i * len(across.starts) + j,
                            _cut(window, np.s_[y : y + down.side, x : x + across.side]),
                        )
            self.valid[top:bottom] = np.packbits(valid[top - rows.start : bottom - rows.start], 1)

    def _add_to_preview(self, window: Picture, rows: slice, columns: slice) -> None:
        step, canvas = self.step, self.preprocessing.canvas
        part = _cut(window, np.s_[-rows.start % step :: step, -columns.start % step :: step])
        if part.size:
            pixels = canvas.prepare_unscaled(
                Picture.of(part), str(self.scene.path), self.preprocessing.mean
            )
            place = self.preview[-(-rows.start // step) :, -(-columns.start // step) :]
            place[: len(part), : part.shape[1]] = pictures.visible(pixels, self.preprocessing)


def _in_all_bands(missing: np.ndarray) -> np.ndarray:
    """`missing.all(2)`, which is slow along so short an axis."""
    return (
        np.ascontiguousarray(missing).view(f"S{missing.shape[2]}")[..., 0]
        == b"\1" * missing.shape[2]
    )  # type: ignore[no-any-return]


def _cut(window: Picture, place: tuple[slice, slice]) -> np.ndarray:
    """Masked, if it has missing pixels."""
    pixels = window.pixels[place]
    if window.missing is None or not (missing := window.missing[place]).any():
        return pixels
    return np.ma.array(pixels, mask=np.broadcast_to(missing, pixels.shape))


def _patch_size(classifier: Classifier) -> Size:
    if not (size := classifier.trained_on.patch_size):
        size = classifier.preprocessing.canvas.size
        note(
            f"The model had no tiles of one size. Patches are {size[0]}x{size[1]}: see --patch-size"
        )
    return size


def _check_like_training(classifier: Classifier, scene: Scene, down: Axis, across: Axis) -> None:
    """The scene is judged as a whole, since a single patch may be cloud or shadow."""
    ours, theirs = scene.resolution, classifier.trained_on.resolution
    tile = (classifier.trained_on.patch_size or [down.side])[0]
    if ours and theirs and abs(log(ours * down.side / (theirs * tile))) > log(_LIKE_RESOLUTION):
        note(
            f"{scene.path} has a resolution of {ours:.3g} m a pixel, and the training tiles had "
            f"{theirs:.3g} m. A patch covers {ours * down.side:,.0f} m, and a tile "
            f"{theirs * tile:,.0f} m: give --patch-size {max(round(tile * theirs / ours), 1)}"
        )
    canvas, sample = classifier.preprocessing.canvas, []
    starts = (axis.starts[spread(len(axis.starts), _SAMPLED_SIDE)] for axis in (down, across))
    for y, x in product(*starts):
        patch = scene.read(slice(y, y + down.side), slice(x, x + across.side))
        sample.append(_levels_of(patch, canvas, str(scene.path)))
    levels, trained = [*filter(np.any, sample)], classifier.levels
    if not levels or trained is None:
        return
    if cause := scales.wrong_as_a_whole(np.stack(levels), trained[..., canvas.bands.measured]):
        raise UserError(f"{scene.path}: {cause}. {OR_ANY_SCALE}")


def _levels_of(patch: Picture, canvas: Canvas, name: str) -> np.ndarray:
    """The mean and deviation of each band that is read, without its missing pixels."""
    prepared = canvas.prepare_unscaled(patch, name, None)
    pixels = np.ma.masked_invalid(prepared[..., canvas.bands.measured])
    return np.ma.array([pixels.mean((0, 1)), pixels.std((0, 1))]).filled(0)  # type: ignore[no-any-return]
