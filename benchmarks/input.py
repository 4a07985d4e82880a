"""From JPEG files to network inputs, against a PyTorch DataLoader with as many workers."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.sides import Setup, machine, race, speed_ratio
from jaxconv.cli.running import run_command
from jaxconv.cli.tables import print_table

BATCH = 64


def main(
    data: Path | None = None,
    images: int = 1024,
    rounds: int = 5,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Short side 256, a random 224 crop, mirror and normalisation, with no network behind them.

    Args:
        data: A folder with JPEG files at any depth. Without it, 500x375 pictures are generated.
        images: How many to use.
        out: For input.json and input.png.
    """
    from jaxconv.evaluation.plots import draw_bars, panels

    with tempfile.TemporaryDirectory() as scratch:
        root = data or _generated(Path(scratch), images)
        paths = sorted(str(x) for x in root.rglob("*") if x.suffix.lower() in (".jpg", ".jpeg"))[
            :images
        ]
        setups: dict[str, Setup] = {
            "PyTorch DataLoader": partial(pytorch_side, paths),
            "jaxconv, first epoch": partial(jaxconv_side, paths, None, 0),
            "jaxconv, later epochs from memory": partial(jaxconv_side, paths, None, None),
            "jaxconv, later epochs from disk": partial(jaxconv_side, paths, Path(scratch), None),
        }
        timings = race(setups, rounds)
    sides: dict[str, Any] = {
        name: {
            "images_per_second": len(paths) / x.seconds,
            "ratio": speed_ratio(x, timings["PyTorch DataLoader"]),
        }
        for name, x in timings.items()
    }
    out.mkdir(parents=True, exist_ok=True)
    results = {"machine": machine(), "data": str(data or "generated"), "sides": sides}
    (out / "input.json").write_text(json.dumps(results, indent=1))
    rates = {name: side["images_per_second"] for name, side in sides.items()}
    ratio = "{median:.2f}x ({low:.2f} to {high:.2f})".format_map
    print_table(
        ["", "images/s", "ratio"],
        [(x, f"{rates[x]:,.0f}", ratio(sides[x]["ratio"])) for x in sides],
    )
    figure, (axes,) = panels(1, (7, 2.2))
    draw_bars(axes, rates, "{:,.0f}", "Images per second", color=["0.7", *["C0"] * 3])
    figure.savefig(out / "input.png")


def jaxconv_side(paths: list[str], folder: Path | None, budget: int | None) -> Callable[[], None]:
    import jax

    from jaxconv.data.augmentation import Augmentation
    from jaxconv.data.bands import Bands
    from jaxconv.data.batches import in_order, prefetched
    from jaxconv.data.cache import open_caches
    from jaxconv.data.canvas import Canvas
    from jaxconv.data.images import Files
    from jaxconv.data.loader import Loader
    from jaxconv.data.preprocessing import Preprocessing

    preprocessing = Preprocessing(
        Canvas(Bands.all(3), (256, 256)), (224, 224), (115,) * 3, (58,) * 3
    )
    part = Files(Path(), paths), preprocessing
    load = Loader(*part, *open_caches([part], folder, budget))
    augment = jax.jit(partial(Augmentation(crop=True, mirror=True), preprocessing))
    keys = jax.random.split(jax.random.key(0), BATCH)

    def epoch() -> None:
        order = np.random.default_rng().permutation(len(paths))
        for canvases in prefetched(lambda rows: load(order[rows]), in_order(len(paths), BATCH)):
            augment(keys[: len(canvases)], canvases).block_until_ready()

    return epoch


@dataclass
class _Photos:
    """What torchvision's Resize, RandomCrop, RandomHorizontalFlip, ToTensor and Normalize do."""

    paths: list[str]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        import torch

        image = Image.open(self.paths[index]).convert("RGB")
        width, height = (256 * side // min(image.size) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        left, top, mirror = np.random.randint([width - 223, height - 223, 2])
        image = image.crop((left, top, left + 224, top + 224))
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror else image
        return (
            torch.from_numpy(np.array(image))
            .permute(2, 0, 1)
            .contiguous()
            .float()
            .sub_(115)
            .div_(58)
        )


def pytorch_side(paths: list[str]) -> Callable[[], object]:
    import torch

    workers = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    loader = torch.utils.data.DataLoader(
        _Photos(paths), BATCH, True, num_workers=workers, persistent_workers=True
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return lambda: [batch.to(device)[0, 0, 0, 0].item() for batch in loader]


def _generated(folder: Path, count: int) -> Path:
    """Smooth shapes with grain, which compress to about the 100 kB of an ImageNet photo."""
    random = np.random.default_rng(0)
    grain = random.normal(0, 9, (375, 500, 3))
    for number in range(count):
        shapes = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((500, 375))
        Image.fromarray((np.asarray(shapes) + grain).clip(0, 255).astype(np.uint8)).save(
            folder / f"{number}.jpg", quality=95
        )
    return folder


if __name__ == "__main__":
    run_command(main)
