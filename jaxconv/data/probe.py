"""What kind of images a data set holds, judged from a sample before the full survey."""

import zlib
from collections import Counter
from dataclasses import replace

import numpy as np

from jaxconv.data.bands import Bands
from jaxconv.data.dataset import Dataset
from jaxconv.data.images import Files, Images, Subset, source_of
from jaxconv.data.sampling import spread
from jaxconv.data.survey import survey
from jaxconv.errors import UserError
from jaxconv.parallel.peers import ALONE, Peers

SAMPLE = 256


def check_same_in_all(dataset: Dataset, peers: Peers) -> None:
    """Processes share their work by the images' numbers, which must mean the same in each."""
    if peers.count == 1:
        return
    content = zlib.crc32(ascii(dataset.classes).encode())
    for split in dataset.splits.values():
        content = zlib.crc32(np.ascontiguousarray(split.labels).data, content)
        if isinstance(files := source_of(split.images), Files):
            content = zlib.crc32(ascii(files.paths).encode(), content)
    found = peers.gather([sum(map(len, dataset.splits.values())), content])
    if odd := [rank for rank, listing in enumerate(found) if listing != found[0]]:
        raise UserError(
            f"{dataset.source} is not the same in all processes: process {odd[0]} lists other "
            f"files or labels than process 0 ({found[odd[0]][0]:,} images and {found[0][0]:,})"
        )


def probe(
    images: Images, chosen: Bands | None, peers: Peers = ALONE
) -> tuple[Bands, str, np.ndarray]:
    """The bands and depth of most files, and each sampled file's (height, width, bands)."""
    sample = Subset(images, spread(len(images), SAMPLE))
    found = survey(sample, None, "Sampling", chosen.in_file if chosen else 0, peers)
    records = found.records[found.usable]
    if not len(records):
        listed = "".join(f"\n  {fault}" for fault in list(found.faults.values())[:10])
        raise UserError(f"none of the {len(sample):,} images that were tried can be read:{listed}")
    counts = Counter(records["shape"][:, 2].tolist())
    if counts[3]:  # grey among colour
        counts[3] += counts.pop(1, 0)
    in_file = counts.most_common(1)[0][0]
    if chosen and chosen.in_file > in_file and (in_file, chosen.in_file) != (1, 3):
        raise UserError(
            f"--bands asks for band {chosen.in_file - 1}, and the images have {in_file}, "
            "counted from 0"
        )
    bands = replace(chosen, in_file=max(in_file, chosen.in_file)) if chosen else Bands.all(in_file)
    depth = Counter(records["depth"].tolist()).most_common(1)[0][0].decode()
    return bands, depth, records["shape"]
