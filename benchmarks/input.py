"""From JPEG files to network inputs, against a PyTorch DataLoader with as many workers."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
from PIL import Image

from benchmarks import photos
from benchmarks.sides import Setup, machine, race, speed_ratio
from jaxconv import resources
from jaxconv.cli.running import run_command
from jaxconv.cli.tables import print_table
from jaxconv.errors import UserError
from jaxconv.files import cache_folder

if TYPE_CHECKING:  # PyTorch's workers import this module, and must not wait for JAX
    from jaxconv.data.loader import Loader

BATCH = 128
Epoch = Literal["scan and first epoch", "later epochs from memory", "later epochs from disk"]


def main(
    data: Path | None = None,
    images: int = 2048,
    workers: tuple[int, ...] = (),
    rounds: int = 5,
    no_peer: bool = False,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Short side 256, a random 224 crop, mirror and normalisation, with no network behind them.

    Args:
        data: A folder with JPEG files at any depth. Without it, 500x375 pictures are generated.
        images: How many to use.
        workers: The numbers of them to try: by default 1, 2, 4 and so on, up to the cores.
        no_peer: Leave out PyTorch.
        out: For input.json and input.png.
    """
    from jaxconv.evaluation.plots import draw_bars, panels

    if not no_peer and not find_spec("torch"):
        raise UserError("PyTorch is missing: install the `bench` extra, or pass --no-peer")
    cores = resources.cores()
    workers = workers or (*(2**n for n in range((cores - 1).bit_length())), cores)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXCONV_CACHE"] = scratch
        root = data or photos.generate(Path(scratch), images)
        paths = sorted(str(x) for x in root.rglob("*") if x.suffix.lower() in (".jpg", ".jpeg"))[
            :images
        ]
        rows = [row for count in workers for row in _raced(paths, count, rounds, not no_peer)]
        serial = serial_seconds(paths, max(workers))
    out.mkdir(parents=True, exist_ok=True)
    results = {
        "machine": machine(),
        "data": str(data or "generated"),
        "sides": rows,
        "serial_seconds": serial,
    }
    (out / "input.json").write_text(json.dumps(results, indent=1))
    ratio = "{median:.2f}x ({low:.2f} to {high:.2f})".format_map
    print_table(
        ["", "workers", "images/s", "ratio", "images/s at the first call"],
        [
            (
                x["side"],
                x["workers"],
                f"{x['rate']:,.0f}",
                ratio(x["ratio"]),
                "" if "later" in x["side"] else f"{x['first_rate']:,.0f}",
            )
            for x in rows
        ],
    )
    print_table(["serial work", "ms an image"], [(k, f"{1000 * v:.4f}") for k, v in serial.items()])
    rates = {f"{x['side']} ({x['workers']})": x["rate"] for x in rows}
    colours = ["0.7" if "PyTorch" in name else "C0" for name in rates]
    figure, (axes,) = panels(1, (7, 0.9 + 0.33 * len(rows)))
    draw_bars(axes, rates, "{:,.0f}", "Images per second (workers)", color=colours)
    figure.savefig(out / "input.png")


def _raced(paths: list[str], workers: int, rounds: int, peer: bool) -> list[dict[str, Any]]:
    """Ratios are to the first side."""
    os.environ["JAXCONV_WORKERS"] = str(workers)
    setups: dict[str, Setup] = (
        {"PyTorch DataLoader": partial(pytorch_side, paths, workers)} if peer else {}
    )
    setups |= {epoch: partial(jaxconv_side, paths, epoch) for epoch in get_args(Epoch)}
    timings = race(setups, rounds)
    return [
        {
            "side": name,
            "workers": workers,
            "rate": len(paths) / timing.seconds,
            "first_rate": len(paths) / timing.first_call,
            "ratio": speed_ratio(timing, next(iter(timings.values()))),
        }
        for name, timing in timings.items()
    ]


def jaxconv_side(paths: list[str], epoch: Epoch) -> Callable[[], None]:
    import jax

    from jaxconv.data.augmentation import Augmentation
    from jaxconv.models import LeNet
    from jaxconv.parallel.layout import Layout

    layout = Layout.create("data", LeNet(), jax.devices()[:1])
    folder = cache_folder() / "pixels" if "disk" in epoch else None
    kept = _loader(paths, 256, folder)
    augment = jax.jit(partial(Augmentation(crop=True, mirror=True), kept.preprocessing))
    keys = jax.random.split(jax.random.key(0), BATCH)

    def one_epoch() -> None:
        load = _scanned(_loader(paths, 256)) if "scan" in epoch else kept
        for canvases in _shuffled(
            partial(layout.load_batch, load), len(paths), layout.batches_ahead
        ):
            augment(keys[: len(canvases)], canvases).block_until_ready()

    return one_epoch


def serial_seconds(paths: list[str], workers: int) -> dict[str, float]:
    """For each image, a bound on the time that more cores cannot share.

    It is all the CPU time of the main process, with canvases so small that copying them takes none.
    Real ones add only copies, which run in parallel without the interpreter lock.
    """
    from jaxconv.data import loader

    def timed(work: Callable[[], object]) -> float:
        seconds = repeat(work, timer=time.process_time, number=1, repeat=5)
        return median(seconds) / len(paths)

    def one_epoch(load: "Loader") -> list:
        return list(_shuffled(load, len(paths), 4))

    os.environ["JAXCONV_WORKERS"] = str(workers)
    loader.BYTES_PER_READ //= (256 // 8) ** 2  # as many tasks as with real canvases
    in_memory, on_disk = (_scanned(_loader(paths, 8, x)) for x in (None, cache_folder() / "tiny"))
    return {
        "scanning": timed(lambda: _scanned(_loader(paths, 8))),
        "decoding in an epoch": timed(lambda: one_epoch(_loader(paths, 8))),
        "reading from memory": timed(partial(one_epoch, in_memory)),
        "reading from disk": timed(partial(one_epoch, on_disk)),
    }


def _loader(paths: list[str], side: int, folder: Path | None = None) -> "Loader":
    """With an empty cache."""
    from jaxconv.data.bands import Bands
    from jaxconv.data.cache import Storage
    from jaxconv.data.canvas import Canvas
    from jaxconv.data.images import Files
    from jaxconv.data.loader import Loader
    from jaxconv.data.preprocessing import Preprocessing

    canvas, crop = Canvas(Bands.all(3), (side, side)), side * 7 // 8
    images = Storage(folder).cached(Files(Path(), paths), canvas)
    return Loader(images, Preprocessing(canvas, (crop, crop), (115,) * 3, (58,) * 3))


def _scanned(load: "Loader") -> "Loader":
    """As on a first start, when no file is known."""
    from jaxconv.data.survey import survey

    (cache_folder() / "manifest.sqlite").unlink(missing_ok=True)
    survey(load.images, load.preprocessing.canvas, "Reading")
    return load


def _shuffled(load: Callable, count: int, ahead: int) -> Iterator:
    from jaxconv.data.batches import in_order, prefetched

    order = np.random.default_rng().permutation(count)
    return prefetched(lambda rows: load(order[rows]), in_order(count, BATCH), ahead)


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


def pytorch_side(paths: list[str], workers: int) -> Callable[[], None]:
    import torch

    on_gpu = torch.cuda.is_available()
    # Each of its workers makes whole batches, so the batches are small enough to go round.
    batch = min(BATCH // 2, -(-len(paths) // workers))
    loader = torch.utils.data.DataLoader(
        _Photos(paths), batch, True, num_workers=workers, persistent_workers=True, pin_memory=on_gpu
    )

    def one_epoch() -> None:
        for inputs in loader:
            inputs.to("cuda" if on_gpu else "cpu", non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize()

    return one_epoch


if __name__ == "__main__":
    run_command(main)
