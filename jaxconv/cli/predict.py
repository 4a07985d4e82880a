from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

import tyro

import jaxconv
from jaxconv.cli.tables import write_csv
from jaxconv.console import note, printable
from jaxconv.errors import UserError, check_positive
from jaxconv.files import replacing


def main(
    model: str,
    paths: Annotated[list[Path], tyro.conf.arg(metavar="PATH...")],
    /,
    top_k: int = 1,
    out: Path | None = None,
    crops: Literal[1, 10] = 1,
    skip_unreadable: bool = False,
    batch_size: int | None = None,
    devices: int | None = None,
    precision: Literal["float32", "bfloat16"] | None = None,
) -> None:
    """Classify images: a row for each, with its file name.

    Args:
        model: A run or a model.
        paths: Image files, and folders to search.
        top_k: How many classes to give for each image.
        out: A .csv file to write instead of printing.
        precision: By default that of training, on devices that have it; else float32.
    """
    from jaxconv.data.images import Subset
    from jaxconv.data.inputs import open_inputs
    from jaxconv.data.survey import readable
    from jaxconv.parallel.devices import find_devices

    check_positive(top_k=top_k, devices=devices, batch_size=batch_size)
    if not paths:
        raise UserError("give images after the model: jaxconv predict runs/photos new.jpg")
    if out and (out.suffix.lower() != ".csv" or out.is_dir()):
        raise UserError(f"--out {out}: give the name of a .csv file")
    if out and out.exists() and out.read_bytes()[:22] not in (b"", b"file,class,probability"):
        raise UserError(f"{out} is already there and holds no predictions: give another name")
    images, chosen = open_inputs(paths), find_devices(devices)
    classifier = replace(jaxconv.load(model), devices=chosen, precision=precision)
    if skip_unreadable:
        images = Subset(images, readable(images, classifier.preprocessing.canvas))

    def ranked() -> Iterator[tuple[str, list[tuple[str, float]]]]:
        import numpy as np

        batches = map(np.exp, classifier.log_probabilities(images, crops, batch_size))
        for index, row in enumerate(chain.from_iterable(batches)):
            best = np.argsort(-row, kind="stable")[:top_k]
            yield images.name(index), [(classifier.classes[i], float(row[i])) for i in best]

    if not out:
        for name, best in ranked():
            print(printable(name), *(f"{printable(c)}\t{p:.4f}" for c, p in best), sep="\t")
        return
    tags = ["", *(f"_{k}" for k in range(2, min(top_k, len(classifier.classes)) + 1))]
    header = ["file", *(column + tag for tag in tags for column in ("class", "probability"))]
    rows = ([name, *chain(*((c, round(p, 6)) for c, p in best))] for name, best in ranked())
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(out) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        write_csv(file, chain([header], rows))
    note(f"Wrote {len(images):,} rows to {out}")
