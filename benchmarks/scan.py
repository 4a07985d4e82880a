"""The first scan of a folder, by one process and by several, each pinned to its own core."""

import os
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jaxconv
from benchmarks import photos
from benchmarks.processes import pin, slowest
from jaxconv.cli import cores, print_table, run_command


def main(images: int = 8192) -> None:
    """Time `data.batches` on generated JPEG files: listing, sampling, reading and comparing."""
    seconds = {}
    with TemporaryDirectory() as scratch:
        photos.generate(folder := Path(scratch, "photos"), images, 2)
        for count in sorted({1, min(cores(), 8)}):
            os.environ["JAXCONV_CACHE"] = f"{scratch}/cache{count}"
            seconds[count] = slowest(partial(_seconds_to_scan, folder), count)
    rows = [(count, f"{x:.1f}", f"{x / seconds[1]:.2f}") for count, x in seconds.items()]
    print_table(["processes", "seconds", "of one's time"], rows)


def _seconds_to_scan(folder: Path, address: str, count: int, rank: int) -> float:
    pin(rank)
    jaxconv.join_processes(address, count, rank)
    layout, batches = jaxconv.Layout.create("data", jaxconv.models.LeNet()), jaxconv.data.batches
    start = time.perf_counter()
    batches(folder, batch_size=8 * count, image_size=224, layout=layout)
    return time.perf_counter() - start


if __name__ == "__main__":
    run_command(main)
