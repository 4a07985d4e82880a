from dataclasses import replace
from json import dumps
from typing import Annotated, Literal

import tyro

import jaxconv
from jaxconv.cli.tables import print_table
from jaxconv.errors import UserError, check_positive, check_threshold
from jaxconv.table_options import TableOptions


def main(
    paths: Annotated[list[str], tyro.conf.arg(metavar="MODEL... DATA")],
    /,
    table: TableOptions,
    json: bool = False,
    top_k: int = 5,
    threshold: float | None = None,
    crops: Literal[1, 10] = 1,
    dense: tuple[int, ...] = (),
    split: Literal["train", "val", "test"] | None = None,
    checkpoint: Literal["best", "latest"] | None = None,
    skip_unreadable: bool = False,
    batch_size: int | None = None,
    devices: int | None = None,
    precision: Literal["float32", "bfloat16"] | None = None,
    any_scale: bool = False,
) -> None:
    """Score a model, or the mean probabilities of several.

    Args:
        paths: Runs or models, then the data set.
        json: Print JSON, with accuracies as fractions.
        threshold: Say too how many images are at least so confident, and how many of those right.
        crops: The centre, or the centre, the corners and their mirror images.
        dense: Slide the network over whole pictures with these short sides, as VGG did.
        split: By default test if there is one, else validation.
        checkpoint: Of a run, in place of its model. An unfinished run opens at its best.
        precision: By default that of training, on devices that have it; else float32.
        any_scale: Do not refuse 16-bit and float images whose values are unlike training's.

    Examples:
        jaxconv evaluate runs/photos photos/
        jaxconv evaluate runs/photos photos/ --crops 10 --threshold 0.9 --json
    """
    from jaxconv.evaluation.metrics import kept_by_threshold
    from jaxconv.evaluation.pages import percent, readable
    from jaxconv.parallel.devices import find_devices

    check_positive(top_k=top_k, devices=devices, batch_size=batch_size)
    check_threshold(threshold)
    if len(paths) < 2:
        raise UserError("give a model and then a data set: jaxconv evaluate runs/photos photos/")
    chosen = find_devices(devices)
    result = jaxconv.evaluate(
        [
            replace(
                jaxconv.load(path, checkpoint=checkpoint),
                devices=chosen,
                precision=precision,
                any_scale=any_scale,
            )
            for path in paths[:-1]
        ],
        jaxconv.data.open_dataset(paths[-1], **table.table_options),
        split=split,
        crops=crops,
        dense=dense,
        batch_size=batch_size,
        skip_unreadable=skip_unreadable,
    )
    figures = result.to_json(top_k)
    if threshold is not None:
        figures["kept"], figures["kept_and_right"], _ = result.at(threshold)
    if json:
        print(dumps(figures))
        return
    rows = [
        (
            readable(row["class"]),
            row["count"],
            *(percent(row[x]) for x in ("precision", "recall", "f1")),
        )
        for row in figures["per_class"]
        if row["count"]
    ]
    print_table(["class", "images", "precision", "recall", "F1"], rows)
    print("  ".join(f"top-{k} {share:.2%}" for k, share in enumerate(figures["top_k"], 1)))
    kappa = "-" if result.kappa is None else f"{result.kappa:.4f}"
    print(
        f"mean class accuracy {figures['balanced_accuracy']:.2%}  macro F1 "
        f"{figures['macro_f1']:.2%}  kappa {kappa}  "
        f"calibration error {figures['calibration_error']:.2%}"
    )
    if threshold is not None:
        print(f"A threshold of {threshold:g} keeps {kept_by_threshold(*result.at(threshold))}")
    print(result)
