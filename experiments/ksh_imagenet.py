"""Krizhevsky, Sutskever and Hinton (2012): the two-tower network on ImageNet."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jaxconv
from experiments.study import Row, Study
from jaxconv import TrainConfig, UserError
from jaxconv.cli import run_command
from jaxconv.data import with_margin
from jaxconv.evaluation import pictures, plots
from jaxconv.models import AlexNet, ConvNet
from jaxconv.models.initial import Scheme
from jaxconv.models.layers import LRN, Conv, MaxPool

PAPER: dict[str, Any] = {
    "epochs": 90,
    "batch_size": 128,
    "optimizer": "sgd",
    "lr": 0.01,
    "weight_decay": 5e-4,
    "clip": 0.0,
    "schedule": "plateau",
    "image_size": 224,
    "mirror": True,
    "flip": False,
    "shift": 0.0,
    "crops": 10,
}
DEMO: dict[str, Any] = {"epochs": 8, "batch_size": 50, "lr": 0.03, "image_size": 67}
IMAGENET_SCALE = 100_000
ABLATIONS = {  # the points of top-1 and top-5 error that each adds in the paper
    "one-tower": "1.7 and 1.2",
    "no-lrn": "1.4 and 1.2",
    "no-overlap": "0.4 and 0.3",
    "no-pca": "over 1 in top-1",
}
ABLATION_FILES = "results.csv", "comparison.html"


def main(
    config: TrainConfig,
    data: str | None = None,
    out: Path | None = None,
    width: float | None = None,
    init: Scheme | None = None,
    no_lrn: bool = False,
    no_overlap: bool = False,
    no_pca: bool = False,
    one_tower: bool = False,
    ablations: bool = False,
) -> None:
    """Train the paper's network by its recipe. --help-all lists every training setting.

    The defaults shown are the paper's. The demo has 8 epochs, batches of 50, a rate of 0.03 and
    inputs of 67 pixels.

    Args:
        data: Class folders with train and val. Without it, a demo on 5,000 digits.
        out: The run folder: runs/ksh or runs/ksh-demo, and for an ablation as in runs/ksh-no-lrn.
        width: Scales every layer: 1, or 0.25 in the demo.
        init: By default the paper's for the full net on 100,000 images or more, else He's.
        no_lrn: Leave out response normalisation.
        no_overlap: Pool 2x2 windows instead of 3x3.
        no_pca: Leave out the colour noise.
        one_tower: The paper's one-GPU net: half of conv1 to conv4.
        ablations: Train the full net and each of those four, and give the table of their errors.
    """
    chosen = {"one-tower": one_tower, "no-lrn": no_lrn, "no-overlap": no_overlap, "no-pca": no_pca}
    changes = [name for name in chosen if chosen[name]]
    stem = "runs/ksh" if data else "runs/ksh-demo"
    if no_pca and config.lighting:
        raise UserError("--no-pca leaves out the noise that --lighting asks for: give one of them")
    if ablations and changes:
        raise UserError(f"--ablations trains every one of them: leave out --{changes[0]}")
    if data is None:
        print("No --data was given. This is a demo: a small two-tower net on 5,000 MNIST digits.")
    if not ablations:
        train(config, data, out or Path("-".join([stem, *changes])), width, init, changes)
        return
    study = Study("ksh_imagenet", config, data, out or Path(f"{stem}-ablations"), ABLATION_FILES)
    runs = {"full": out / "full" if out else Path(stem)}
    for name in [x for x in ABLATIONS if data or x != "no-pca"]:  # digits have no colour
        runs[name] = out / name if out else Path(f"{stem}-{name}")
    for name, run in runs.items():
        own = {
            "no-pca": replace(config, lighting=None),
            "one-tower": replace(config, parallel=None),
        }
        train(own.get(name, config), data, run, width, init, [name])
    comparison = jaxconv.compare([*runs.values()])
    with study.outputs.writing(study.out / "comparison.html") as partial:
        partial.write_bytes(comparison.page())
    study.conclude([*map(ablation_row, runs, comparison.rows())], chart=None)


def train(
    config: TrainConfig,
    data: str | None,
    out: Path,
    width: float | None,
    init: Scheme | None,
    changes: list[str],
) -> None:
    one_tower = "one-tower" in changes
    config = config.with_defaults(parallel="data" if one_tower else "towers")
    study = Study("ksh_imagenet", config, data, out, ["filters.png"])
    dataset, out = study.dataset, study.out
    if data is None:
        config, width, init = config.with_defaults(**DEMO), width or 0.25, init or "he"
    else:
        width = width or 1.0
        images = max(map(len, dataset.splits.values()))
        init = init or ("paper" if width >= 1 and images >= IMAGENET_SCALE else "he")
        config = recipe(config, init, images, pca="no-pca" not in changes)
    whole = AlexNet(width=width, init=init)
    model = ablated(whole, "no-lrn" in changes, "no-overlap" in changes, one_tower)
    filters = pictures.first_filters(jaxconv.fit(model, dataset, config, out))
    assert filters is not None
    study.save(plots.filters_by_tower(filters, 1 if one_tower else 2), "filters.png")
    print(f"Filters: {out / 'filters.png'}\nReport: {out / 'report.html'}")


def ablation_row(name: str, found: Row) -> Row:
    """How many points of error a change adds, with a paired 95% interval."""
    row: Row = {"network": name}
    row |= {f"top-{k} error": round(1 - found[f"top{k}"], 6) for k in (1, 5)}
    for column, key in {"top-1 rises by": "gain", "top-5 rises by": "top5_gain"}.items():
        row[column] = ""
        if key in found:  # a gain in accuracy is a fall in error
            gain, low, high = (100 * x for x in (found[key], *found[f"{key}_interval"]))
            row[column] = f"{-gain:z.1f} ({-high:z.1f} to {-low:z.1f})"
    return row | {"in the paper": ABLATIONS.get(name, "")}


def recipe(config: TrainConfig, init: Scheme, images: int, pca: bool) -> TrainConfig:
    config = config.with_defaults(**PAPER, lighting=0.1 if pca else 0.0)
    return config.with_defaults(
        resize=with_margin(config.image_size),
        # The paper's small weights suit pixels of 0 to 255, and He's rule a deviation of 1.
        normalize="mean-image" if init == "paper" else "standard",
        # An epoch of a small set is a few steps, and its validation score is noisy.
        patience=3 if images >= IMAGENET_SCALE else 12,
    )


def ablated(model: ConvNet, no_lrn: bool, no_overlap: bool, one_tower: bool) -> ConvNet:
    layers = []
    for layer in model.layers:
        if no_overlap and isinstance(layer, MaxPool):
            layer = replace(layer, size=2, ceil=False)
        if one_tower and isinstance(layer, Conv | LRN):
            layer = replace(layer, groups=1)
        if one_tower and isinstance(layer, Conv) and layer.name != "conv5":
            layer = replace(layer, features=layer.features // 2)
        if not (no_lrn and isinstance(layer, LRN)):
            layers.append(layer)
    return model.clone(layers=tuple(layers))


if __name__ == "__main__":
    run_command(main, recipe=PAPER | {"parallel": "towers", "lighting": 0.1})
