"""Krizhevsky, Sutskever and Hinton (2012): the two-tower network on ImageNet."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jaxconv
from experiments.study import Study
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
) -> None:
    """Train the paper's network by its recipe. --help-all lists every training setting.

    The defaults shown are the paper's. The demo has 8 epochs, batches of 50, a rate of 0.03 and
    inputs of 67 pixels.

    Args:
        data: Class folders with train and val. Without it, a demo on 5,000 digits.
        out: The run folder: runs/ksh, or runs/ksh-demo.
        width: Scales every layer: 1, or 0.25 in the demo.
        init: By default the paper's for the full net on 100,000 images or more, else He's.
        no_lrn: Leave out response normalisation.
        no_overlap: Pool 2x2 windows instead of 3x3.
        no_pca: Leave out the colour noise.
        one_tower: The paper's one-GPU net: half of conv1 to conv4.
    """
    if no_pca and config.lighting:
        raise UserError("--no-pca leaves out the noise that --lighting asks for: give one of them")
    config = config.with_defaults(parallel="data" if one_tower else "towers")
    out = out or Path("runs/ksh" if data else "runs/ksh-demo")
    study = Study("ksh_imagenet", config, data, out, ["filters.png"])
    dataset, out = study.dataset, study.out
    if data is None:
        print("No --data was given. This is a demo: a small two-tower net on 5,000 MNIST digits.")
        config, width, init = config.with_defaults(**DEMO), width or 0.25, init or "he"
    else:
        width = width or 1.0
        images = max(map(len, dataset.splits.values()))
        init = init or ("paper" if width >= 1 and images >= IMAGENET_SCALE else "he")
        config = recipe(config, init, images, pca=not no_pca)
    model = ablated(AlexNet(width=width, init=init), no_lrn, no_overlap, one_tower)
    filters = pictures.first_filters(jaxconv.fit(model, dataset, config, out))
    assert filters is not None
    study.save(plots.filters_by_tower(filters, 1 if one_tower else 2), "filters.png")
    print(f"Filters: {out / 'filters.png'}\nReport: {out / 'report.html'}")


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
