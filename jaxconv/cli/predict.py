from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from math import exp
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import jaxconv
from jaxconv.console import note, printable
from jaxconv.errors import UserError, check_positive, check_threshold, first_few
from jaxconv.files import local_path
from jaxconv.outputs import Outputs, write_csv


def main(
    model: str,
    paths: Annotated[list[Path], tyro.conf.arg(metavar="PATH...")],
    /,
    top_k: int = 1,
    threshold: float | None = None,
    out: Path | None = None,
    overwrite: bool = False,
    crops: Literal[1, 10] = 1,
    checkpoint: Literal["best", "latest"] | None = None,
    skip_unreadable: bool = False,
    batch_size: int | None = None,
    devices: int | None = None,
    precision: Literal["float32", "bfloat16"] | None = None,
    any_scale: bool = False,
) -> None:
    """Classify images: a row for each, with its file name.

    Args:
        model: A run or a model.
        paths: Image files, and folders to search.
        top_k: How many classes to give for each image.
        threshold: Answer "unknown" where the probability is below this, such as 0.9.
        out: A .csv file to write instead of printing.
        overwrite: Replace it even if it is not as predict left it.
        skip_unreadable: Exit with status 0 even if some files could not be used.
        checkpoint: Of a run, in place of its model. An unfinished run opens at its best.
        precision: By default that of training, on devices that have it; else float32.
        any_scale: Do not refuse 16-bit and float images whose values are unlike training's.

    Examples:
        jaxconv predict runs/photos photos/cat --top-k 2 --threshold 0.9
        jaxconv predict runs/photos photos/ --out classes.csv
    """
    import numpy as np

    from jaxconv.data.inputs import open_inputs
    from jaxconv.data.screening import Findings
    from jaxconv.data.sources.folders import check_not_a_class, subfolders
    from jaxconv.parallel.devices import find_devices

    check_positive(top_k=top_k, devices=devices, batch_size=batch_size)
    check_threshold(threshold)
    if not paths:
        raise UserError("give images after the model: jaxconv predict runs/photos new.jpg")
    out, inputs = out and local_path(out), [*map(local_path, paths)]
    if out and out.parent.is_dir() and not subfolders(out.parent):  # plain images are no data set
        inputs = [path for path in inputs if not (path.is_dir() and path.samefile(out.parent))]
    outputs = Outputs("predict", overwrite, inputs)
    if out and out.suffix.lower() != ".csv":
        raise UserError(f"--out {out}: give the name of a .csv file")
    if out:
        outputs.check(out)
    images, chosen = open_inputs(paths), find_devices(devices)
    classifier = replace(
        jaxconv.load(model, checkpoint=checkpoint),
        devices=chosen,
        precision=precision,
        any_scale=any_scale,
    )
    if out:
        check_not_a_class(out, classifier.classes)
    findings, kept = Findings(tolerant=True), list[bool]()
    unknown = "(unknown)" if "unknown" in classifier.classes else "unknown"

    def ranked() -> Iterator[tuple[str, list[tuple[str, float]]]]:
        """An image in which every pixel is missing gets no class."""
        batches = classifier.log_probabilities(images, crops, batch_size, findings)
        for index, row in enumerate(chain.from_iterable(batches)):
            if index in findings.faults:
                note(f"Left out {findings.faults[index]}")
                continue
            best = (
                [] if index in findings.empty else np.argsort(-row, kind="stable")[:top_k].tolist()
            )
            answers = [(classifier.classes[i], exp(row[i])) for i in best]
            if answers and threshold is not None:
                kept.append(answers[0][1] >= threshold)
                answers[0] = answers[0] if kept[-1] else (unknown, answers[0][1])
            yield images.name(index), answers
        if len(findings.faults) == len(images):
            raise UserError(f"no image could be used. The first: {findings.faults[0]}")

    if out:
        tags = ["", *(f"_{k}" for k in range(2, min(top_k, len(classifier.classes)) + 1))]
        header = ["file", *(column + tag for tag in tags for column in ("class", "probability"))]
        cells = ([name, *chain(*((c, round(p, 6)) for c, p in best))] for name, best in ranked())
        with outputs.writing(out) as partial:
            write_csv(partial, chain([header], (x + [""] * (len(header) - len(x)) for x in cells)))
        note(f"Wrote {len(images) - len(findings.faults):,} rows to {out}")
    else:
        for name, best in ranked():
            print(printable(name), *(f"{printable(c)}\t{p:.4f}" for c, p in best), sep="\t")
    if kept and threshold is not None:
        note(f"Kept {sum(kept):,} of {len(kept):,} ({np.mean(kept):.1%}); the rest are {unknown}")
        note(_as_tested(classifier.calibration, threshold))
    if findings.empty:
        note(f"{len(findings.empty):,} of the images have no class: all pixels are missing")
    if findings.faults and not skip_unreadable:
        names = [images.name(index) for index in sorted(findings.faults)]
        raise UserError(f"{len(names):,} of the images could not be used: {first_few(names)}")


def _as_tested(calibration: Any, threshold: float) -> str:
    from jaxconv.evaluation.metrics import kept_by_threshold

    if not (counts := calibration.at(threshold)):
        return (
            "For how many of those are right, run jaxconv evaluate --threshold on labelled images"
        )
    return f"On {calibration.tested_on}, this threshold keeps {kept_by_threshold(*counts)}"
