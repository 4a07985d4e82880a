"""The one pass over every image before training: faults, duplicates, statistics, and its cache."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxconv.console import note, progress
from jaxconv.data import indexes, workers
from jaxconv.data.cache import cache_of
from jaxconv.data.canvas import Canvas, depth_of
from jaxconv.data.dataset import Dataset
from jaxconv.data.fingerprints import FINGERPRINT, Fingerprints, fingerprints_of
from jaxconv.data.footprints import FOOTPRINT
from jaxconv.data.images import Images, Subset
from jaxconv.data.manifest import DECODER_VERSION, Manifest, stamps_in_order
from jaxconv.data.picture import Hints
from jaxconv.data.sampling import in_order
from jaxconv.errors import UserError
from jaxconv.parallel.peers import ALONE, Peers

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


def survey(
    images: Images, canvas: Canvas | None, title: str, least_bands: int = 0, peers: Peers = ALONE
) -> Survey:
    """Decode what is not yet known, into the images' cache if they carry one.

    Without a canvas no statistics are taken. Each of the `peers` reads its share, and all get all.
    """
    if canvas and (found := _survey_in_memory(images, canvas)):
        return found
    hints = canvas.hints if canvas else Hints(_SAMPLED_SIDE, least_bands)
    own = Subset(images, peers.share(len(images)))

    def read_all() -> dict[str, np.ndarray]:
        found = _survey(own, canvas, hints, title)
        faults.update({int(own.indices[row]): fault for row, fault in found.faults.items()})
        return {"records": found.records}

    faults: dict[int, str] = {}
    is_large = own.version and len(own) >= indexes.WORTH_KEEPING
    key = ("survey", DECODER_VERSION, canvas, hints, own.version) if is_large else None
    records = indexes.remembered(key, read_all, is_final=lambda: not faults)["records"]
    of_all = sorted(fault for part in peers.gather([*faults.items()]) for fault in part)
    return Survey(peers.merged(records, len(images)), dict(of_all))


def _survey(images: Images, canvas: Canvas | None, hints: Hints, title: str) -> Survey:
    records, faults = np.zeros(len(images), _record_type(canvas)), {}
    stamps: dict[int, str | None] = {}

    def unknown() -> Iterator[np.ndarray]:
        for indices, chunk in stamps_in_order(images):
            stamps.update(asked := dict(zip(indices.tolist(), chunk, strict=True)))
            known = manifest.get(asked)
            records[list(known)] = np.frombuffer(b"".join(known.values()), records.dtype)
            for index in known:
                del stamps[index]
            if not stamps:  # else the work that is under way shows the progress
                update(indices[-1] + 1)
            yield from workers.tasks(np.setdiff1d(indices, list(known)))

    def examine(indices: np.ndarray) -> tuple[np.ndarray, Survey]:
        found, rows, canvases = workers.apply(_examine, images, indices, canvas, hints)
        if canvas:
            cache, slots = cache_of(images, canvas, indices[rows])
            cache.write(slots, canvases, None)
        return indices, found

    with Manifest((canvas, hints)) as manifest, progress(title, len(images)) as update:
        for indices, found in workers.in_parallel(examine, unknown()):
            records[indices] = found.records
            for row, index in enumerate(indices.tolist()):
                stamp = stamps.pop(index)
                if row in found.faults:
                    faults[index] = found.faults[row]
                else:
                    manifest.put(stamp, found.records[row : row + 1].tobytes())
            update(indices[-1] + 1)
    return Survey(records, faults)


def _survey_in_memory(images: Images, canvas: Canvas) -> Survey | None:
    records = np.zeros(len(images), _record_type(canvas))
    for indices in in_order(len(images), _CHUNK):
        if (ready := canvas.prepare_all(images, indices)) is None:
            return None
        records[indices] = _describe(ready, canvas)
        records["fingerprint"][indices] = fingerprints_of(np.asarray(images.stack(indices)))
    records["shape"], records["depth"] = canvas.shape, canvas.depth
    return Survey(records, {})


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


def records_of(images: Images, canvas: Canvas) -> np.ndarray:
    found = survey(images, canvas, "Reading")
    if found.faults:
        listed = "".join(f"\n  {fault}" for fault in list(found.faults.values())[:10])
        raise UserError(
            f"{len(found.faults):,} of the images cannot be used. Mend or remove them, or pass "
            f"--skip-unreadable:{listed}"
        )
    return found.records


def _record_type(canvas: Canvas | None) -> np.dtype:
    facts = [("shape", "<i4", 3), ("depth", "S7"), ("missing", "<i8"), ("digest", "<u8")]
    if not canvas:
        return np.dtype(facts)
    moments = [(name, "<f4", canvas.shape[2:]) for name in ("valid", "mean", "variance")]
    identity = [("fingerprint", FINGERPRINT), ("footprint", FOOTPRINT)]
    return np.dtype([*facts, *moments, ("colour", "<f4", (3, 3)), *identity])


def _examine(
    images: Images, canvas: Canvas | None, hints: Hints
) -> tuple[Survey, list[int], np.ndarray]:
    """Also the rows and canvases of the images that miss no pixel: the fill is not yet known."""
    records, faults = np.zeros(len(images), _record_type(canvas)), {}
    canvases = np.empty((len(images), *canvas.shape), canvas.depth) if canvas else np.empty(0)
    facts, fingerprints = records[["shape", "depth", "missing"]].copy(), Fingerprints(len(images))
    complete, footprints = list[int](), np.zeros(len(images), FOOTPRINT)
    for row in range(len(images)):
        try:
            picture = images.read(row, hints)
            pixels = picture.pixels
            seen = canvas.prepare(picture, images.name(row), None) if canvas else pixels
        except UserError as error:
            faults[row] = str(error)
            continue
        missing = picture.missing
        facts["shape"][row] = *(picture.full_size or pixels.shape[:2]), pixels.shape[2]
        facts["depth"][row] = depth_of(pixels.dtype)
        facts["missing"][row] = (
            0 if missing is None else missing.sum() * (pixels.size // missing.size)
        )
        if canvas:
            fingerprints.add(row, picture)
        if picture.footprint:
            footprints[row] = picture.footprint
        if canvas and missing is None:
            canvases[len(complete)] = seen
            complete.append(row)
        else:
            records[row] = _describe(seen[None], canvas)[0]
    if complete:
        records[complete] = _describe(canvases[: len(complete)], canvas)
    records[["shape", "depth", "missing"]] = facts
    if canvas:
        records["fingerprint"], records["footprint"] = fingerprints.result(), footprints
    return Survey(records, faults), complete, canvases[: len(complete)]


def _describe(pixels: np.ndarray, canvas: Canvas | None) -> np.ndarray:
    """Records with the digests and the statistics filled in."""
    records = np.zeros(len(pixels), _record_type(canvas))
    digests = (
        hashlib.sha1(image.data, usedforsecurity=False).digest()[:8]
        for image in np.ascontiguousarray(pixels)
    )
    records["digest"] = np.frombuffer(b"".join(digests), "<u8")
    if not canvas:
        return records
    step = max(1, min(canvas.size) // _SAMPLED_SIDE)
    sample = np.moveaxis(pixels[:, ::step, ::step], 3, 1).astype(np.float64, order="C")
    sample = sample.reshape(*sample.shape[:2], -1)
    missing = np.isnan(sample)
    valid = sample.shape[2] - np.count_nonzero(missing, 2)
    sample[missing] = 0
    mean = sample.sum(2) / np.maximum(valid, 1)
    sample -= mean[..., None]
    sample[missing] = 0
    records["valid"], records["mean"] = valid / sample.shape[2], mean
    records["variance"] = np.vecdot(sample, sample) / np.maximum(valid, 1)
    if canvas.shape[2] >= 3:
        records["colour"] = np.vecdot(sample[:, :3, None], sample[:, None, :3]) / sample.shape[2]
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
