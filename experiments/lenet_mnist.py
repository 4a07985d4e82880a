"""Caffe's LeNet on MNIST, with the four inputs of Brando Guillaumes' thesis."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

import jaxconv
from experiments.study import Study, summary_of
from jaxconv import TrainConfig, UserError
from jaxconv.cli import check_positive, run_command
from jaxconv.data import Arrays, Dataset, Split
from jaxconv.models import LeNet, SmallCNN

CAFFE: dict[str, Any] = {
    "steps": 10_000,
    "batch_size": 64,
    "lr": 0.01,
    "lr_mult": ("*/bias=2",),
    "schedule": "inv",
    "gamma": 1e-4,
    "power": 0.75,
    "weight_decay": 5e-4,
    "clip": 0.0,
    "normalize": "unit",
    "augment": False,
}
MODERN: dict[str, Any] = {
    "epochs": 6,
    "batch_size": 64,
    "lr": 4e-3,
    "label_smoothing": 0.1,
    "rotation": 10.0,
    "zoom": 0.1,
}
MODERN_NET = SmallCNN(blocks=3, depth=2, filters=(16, 32, 64), dropout=0.1)
Variant = Literal["grey", "colour", "copies", "same-digit", "modern"]


def main(
    config: TrainConfig,
    data: str | None = None,
    out: Path = Path("runs/lenet_mnist"),
    variants: tuple[Variant, ...] = ("grey", "colour", "copies", "same-digit"),
    seeds: int = 1,
) -> None:
    """Train LeNet by Caffe's recipe. --help-all lists every training setting.

    Args:
        data: The folder of MNIST's IDX files. Without it, 5,000 digits and 1,000 steps.
        variants: Grey; grey as colour; with two more copies; with three other images of the same
            digit, which leaks the label and only tests the bands; or a batch-norm smallcnn.
        seeds: How many runs of each.
    """
    check_positive(seeds=seeds, variants=len(variants))
    if config.bands:
        raise UserError("--variants chooses the bands: leave out --bands")
    if data is None:
        print("No --data was given, so this is a short run on 5,000 of MNIST's digits.")
        config = config.with_defaults(steps=1000)
    study = Study("lenet_mnist", config, data, out)
    dataset, out, rows = study.dataset, study.out, []
    first_seed = config.seed or 0
    for variant in variants:
        model, recipe = (
            (MODERN_NET, MODERN) if variant == "modern" else (LeNet(init="paper"), CAFFE)
        )
        if variant in ("colour", "copies"):
            recipe = recipe | {
                "bands": "red=0,green=1,blue=2" if variant == "colour" else "a=0,b=0,c=0"
            }
        inputs, summaries = with_same_digit(dataset) if variant == "same-digit" else dataset, []
        for seed in range(first_seed, first_seed + seeds):
            run = out / f"{variant}-seed{seed}"
            jaxconv.fit(model, inputs, replace(config.with_defaults(**recipe), seed=seed), run)
            summaries.append(summary_of(run))
        top1 = [summary["top1"] for summary in summaries]
        rows.append({
            "input": "same-digit (leaks the label)" if variant == "same-digit" else variant,
            "top-1": float(np.mean(top1)), "lowest": min(top1), "highest": max(top1),
            "loss": f"{np.mean([summary['loss'] for summary in summaries]):.4f}",
            "seconds a run": max(summary["seconds"] for summary in summaries),
        })  # fmt: skip
    study.conclude(rows)


def with_same_digit(dataset: Dataset) -> Dataset:
    """Three more bands: the next three images of the same class in the same split."""

    def stacked(split: Split) -> Split:
        if (pixels := split.images.stack(np.arange(len(split)))) is None:
            raise UserError("the same-digit input needs IDX or .npz data")
        following = np.arange(len(split))
        for label in np.unique(split.labels):
            following[split.labels == label] = np.roll(following[split.labels == label], -1)
        bands = [pixels]
        for _ in range(3):
            bands.append(bands[-1][following])
        return Split(Arrays(np.concatenate(bands, 3)), split.labels)

    return replace(dataset, splits={name: stacked(x) for name, x in dataset.splits.items()})


if __name__ == "__main__":
    run_command(main, recipe=CAFFE | {"epochs": None})
