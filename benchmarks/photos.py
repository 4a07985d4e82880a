"""JPEG files like ImageNet's, for benchmarks that need no real data."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image


def generate(folder: Path, count: int, classes: int = 1, seed: int = 0) -> Path:
    """Smooth 500x375 shapes with grain, which compress to about 100 kB, in class folders."""
    grain = np.random.default_rng(0).normal(0, 9, (375, 500, 3)).astype(np.int16)

    def write(number: int) -> None:
        colours = np.random.default_rng([seed, number]).integers(0, 256, (12, 16, 3), np.uint8)
        pixels = np.asarray(Image.fromarray(colours).resize((500, 375))) + grain
        path = folder / f"class{number % classes}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=95)

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, range(count)))
    return folder
