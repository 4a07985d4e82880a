"""The one pass over every image before training: faults, duplicates and statistics."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxconv.console import note, progress
from jaxconv.data.batches import decoders, in_order
from jaxconv.data.canvas import Canvas, depth_of, missing_pixels
from jaxconv.data.dataset import Dataset
from jaxconv.data.decoding import Hints
from jaxconv.data.images import Images
from jaxconv.data.manifest import Manifest
from jaxconv.errors import UserError

_CHUNK = 256
_SAMPLED_SIDE = 64


@dataclass(frozen=True, eq=False)
class Survey:
    """A record for each image (see `_record_type`), and a message for each unusable one."""

    records: np.ndarray
    faults: dict[int, str]

    @property
    def usable(self) -> np.ndarray:
        return np.delete(np.arange(len(self.records)), list(self.faults))


def survey(images: Images, canvas: Canvas | None, title: str, least_bands: int = 0) -> Survey:
    """Decode what the manifest does not know. Without a canvas no statistics are taken."""
    records, faults = np.zeros(len(images), _record_type(canvas)), {}
    hints = canvas.hints if canvas else Hints(_SAMPLED_SIDE, least_bands)
    examine = partial(_examine, images, canvas, hints)
    with Manifest((canvas, hints)) as manifest, progress(title, len(images)) as update:
        for indices in in_order(len(images), _CHUNK):
            if canvas and (ready := canvas.paint_all(images, indices, None)) is not None:
                missing = np.isnan(ready).sum((1, 2, 3))
                records[indices] = _describe(ready, canvas, ready.shape[1:], canvas.depth, missing)
                continue
            stamps = {index: images.stamp(index) for index in indices.tolist()}
            known = manifest.get(stamps)
            records[list(known)] = np.frombuffer(b"".join(known.values()), records.dtype)
            unknown = [index for index in stamps if index not in known]
            found = dict(zip(unknown, decoders().map(examine, unknown), strict=True))
            for index, result in found.items():
                if isinstance(result, str):
                    faults[index] = result
                else:
                    records[index] = result[0]
            manifest.put({stamps[i]: records[i].tobytes() for i in unknown if i not in faults})
            update(indices[-1] + 1)
    return Survey(records, faults)


def readable(images: Images, canvas: Canvas) -> np.ndarray:
    """The indices of the images that can be used. The others are named in a note."""
    found = survey(images, canvas, "Reading")
    for fault in found.faults.values():
        note(f"Skipping {fault}")
    if not len(found.usable):
        raise UserError("none of the images can be used")
    return found.usable


def without_unreadable(dataset: Dataset, canvas: Canvas) -> Dataset:
    splits = {name: x.take(readable(x.images, canvas)) for name, x in dataset.splits.items()}
    return replace(dataset, splits=splits)


def digests(images: Images, canvas: Canvas) -> np.ndarray:
    found = survey(images, canvas, "Reading")
    if found.faults:
        raise UserError("\n".join(found.faults.values()))
    return found.records["digest"]


def _record_type(canvas: Canvas | None) -> np.dtype:
    facts = [("shape", "<i4", 3), ("depth", "S7"), ("missing", "<i8"), ("digest", "<u8")]
    if not canvas:
        return np.dtype(facts)
    moments = [(name, "<f4", canvas.shape[2:]) for name in ("valid", "mean", "variance")]
    return np.dtype([*facts, *moments, ("colour", "<f4", (3, 3))])


def _examine(images: Images, canvas: Canvas | None, hints: Hints, index: int) -> np.ndarray | str:
    try:
        picture = images.read(index, hints)
        pixels = picture.pixels
        seen = canvas.paint(picture, images.name(index), None) if canvas else pixels
    except UserError as error:
        return str(error)
    shape = *(picture.full_size or pixels.shape[:2]), pixels.shape[2]
    missing = missing_pixels(pixels, picture.nodata)
    count = 0 if missing is None else missing.sum()
    return _describe(seen[None], canvas, shape, depth_of(pixels.dtype), count)


def _describe(
    pixels: np.ndarray, canvas: Canvas | None, shape: tuple, depth: str, missing: np.ndarray | int
) -> np.ndarray:
    records = np.zeros(len(pixels), _record_type(canvas))
    records["shape"], records["depth"], records["missing"] = shape, depth, missing
    digests = (
        hashlib.sha1(image.tobytes(), usedforsecurity=False).digest()[:8] for image in pixels
    )
    records["digest"] = np.frombuffer(b"".join(digests), "<u8")
    if not canvas:
        return records
    step = max(1, min(canvas.size) // _SAMPLED_SIDE)
    sample = np.moveaxis(pixels[:, ::step, ::step], 3, 1).astype(np.float64, order="C")
    sample = sample.reshape(*sample.shape[:2], -1)
    valid = ~np.isnan(sample)
    counts = np.maximum(valid.sum(2), 1)
    mean = np.where(valid, sample, 0).sum(2) / counts
    centred = np.where(valid, sample - mean[..., None], 0)
    records["valid"], records["mean"] = valid.mean(2), mean
    records["variance"] = (centred**2).sum(2) / counts
    if canvas.shape[2] >= 3:
        records["colour"] = centred[:, :3] @ centred[:, :3].swapaxes(1, 2) / sample.shape[2]
    return records


def band_statistics(records: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each band's mean and deviation over all the pixels that are not missing."""
    weights = records["valid"] / np.maximum(records["valid"].sum(0, np.float64), 1e-30)
    mean = (weights * records["mean"]).sum(0)
    std = np.sqrt((weights * (records["variance"] + (records["mean"] - mean) ** 2)).sum(0))
    constant = std <= 1e-6 * np.abs(mean)
    return tuple(mean.tolist()), tuple(np.where(constant, 1, std).tolist())


def colour_axes(records: np.ndarray) -> np.ndarray:
    """The principal axes of the first three bands as rows, each as long as its deviation."""
    between = np.cov(records["mean"][:, :3].T, bias=True)
    variances, axes = np.linalg.eigh(records["colour"].mean(0, np.float64) + between)
    axes *= np.sign(axes[np.abs(axes).argmax(0), range(3)])  # LAPACK builds differ in the sign
    return (axes * np.sqrt(variances.clip(0))).T[::-1]
