"""`map_scene` on a file, against `predict` on the same patches, which are already in memory."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import jaxconv
from jaxconv.cli import needs_extra, print_table, run_command

ROWS_OF_PATCHES = 48


def main(model: str, scene: Path, /, rounds: int = 3) -> None:
    """Time both once they are compiled. `predict` gets up to 48 rows from the scene's middle."""
    classifier = jaxconv.load(model)
    height, width = classifier.trained_on.patch_size or classifier.preprocessing.canvas.size
    with needs_extra("rasterio", "Mapping").open(scene) as file:
        down, across = min(file.height // height, ROWS_OF_PATCHES), file.width // width
        top = (file.height - down * height) // 2
        pixels = file.read(window=((top, top + down * height), (0, across * width)))
    patches = pixels.reshape(-1, down, height, across, width).transpose(1, 3, 2, 4, 0)
    patches = np.ascontiguousarray(patches).reshape(down * across, height, width, -1)
    classifier.predict(patches)
    rows = []
    with TemporaryDirectory() as scratch:
        for _ in range(rounds):
            start = time.perf_counter()
            classifier.predict(patches)
            between = time.perf_counter()
            found = jaxconv.map_scene(classifier, scene, Path(scratch, "map.tif"))
            mapping = (found.classes >= 0).sum() / (time.perf_counter() - between)
            alone = len(patches) / (between - start)
            rows.append((f"{alone:,.0f}", f"{mapping:,.0f}", f"{mapping / alone:.0%}"))
    print_table(["predict, patches/s", "map, with its files", "share"], rows, left=0)


if __name__ == "__main__":
    run_command(main)
