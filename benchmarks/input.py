"""From JPEG files to network inputs, against a PyTorch DataLoader with as many workers."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import islice
from math import gcd
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image

import jaxconv
from benchmarks import photos
from benchmarks.sides import Setup, machine, race, speed_ratio
from jaxconv import UserError
from jaxconv.cli import cores, print_table, run_command, write_csv
from jaxconv.data import Dataset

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
    most = cores()
    workers = workers or (*(2**n for n in range((most - 1).bit_length())), most)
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

    dataset, folder = _dataset(paths), _scratch("pixels") if "disk" in epoch else None
    kept = None if "scan" in epoch else _scanned(dataset, 224, cache_dir=folder)

    def one_epoch() -> None:
        batches = kept or _scanned(dataset, 224)
        for batch in islice(batches, round(batches.steps_per_epoch)):
            jax.block_until_ready(batch)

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

    def epoch_of(**cache: Any) -> Callable[[], object]:
        source = _scanned(dataset, 7, **cache).source
        return lambda: list(source.from_step(0, len(paths) // source.batch_size))

    os.environ["JAXCONV_WORKERS"] = str(workers)
    dataset = _dataset(paths)
    loader.BYTES_PER_READ //= (256 // 8) ** 2  # as many tasks as with real canvases
    return {
        "scanning": timed(lambda: _scanned(dataset, 7)),
        "decoding in an epoch": timed(epoch_of(cache_size=0)),
        "reading from memory": timed(epoch_of()),
        "reading from disk": timed(epoch_of(cache_dir=_scratch("tiny"))),
    }


def _scanned(dataset: Dataset, side: int, **cache: Any) -> "jaxconv.data.Batches":
    """As on a first start, when no file is known."""
    _scratch("manifest.sqlite").unlink(missing_ok=True)
    return jaxconv.data.batches(dataset, gcd(len(dataset.splits["train"]), BATCH), side, **cache)


def _dataset(paths: list[str]) -> Dataset:
    """In two classes, which is the least that a data set has."""
    rows = [(Path(path).resolve(), ("ant", "bee")[i % 2]) for i, path in enumerate(paths)]
    write_csv(_scratch("photos.csv"), [("file", "label"), *rows])
    return jaxconv.data.open_dataset(_scratch("photos.csv"))


def _scratch(name: str) -> Path:
    return Path(os.environ["JAXCONV_CACHE"], name)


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
