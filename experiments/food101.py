"""Brando Guillaumes' thesis: CaffeNet and VGG on Food-101, and a band of local entropy."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

import jaxconv
from experiments.study import RESULTS, Study, required, summary_of, usable
from jaxconv import Classifier, TrainConfig
from jaxconv.cli import run_command
from jaxconv.data import Split
from jaxconv.evaluation import Evaluation, paired_difference, pictures, plots
from jaxconv.models import CaffeNet

Run = Literal["caffenet", "caffenet-entropy", "caffenet-tuned", "vgg", "vgg-entropy"]
STEPPED: dict[str, Any] = {
    "optimizer": "sgd",
    "schedule": "step",
    "weight_decay": 5e-4,
    "clip": 0.0,
}
SCRATCH = STEPPED | {
    "steps": 450_000,
    "drop_every": 100_000,
    "batch_size": 256,
    "lr": 0.01,
    "fit": "warp",
}
# The thesis says only that the new layer's rate was much higher; the rest is Caffe's usual choice.
TUNED = STEPPED | {"steps": 100_000, "drop_every": 20_000, "batch_size": 50, "lr": 1e-3}
VGG = STEPPED | {"steps": 160_000, "drop_every": 80_000, "batch_size": 8, "lr": 1e-4}
ENTROPY = {"bands": "red,green,blue,entropy"}


def main(
    config: TrainConfig,
    data: str | None = None,
    out: Path = Path("runs/food101"),
    runs: tuple[Run, ...] = (
        "caffenet",
        "caffenet-entropy",
        "caffenet-tuned",
        "vgg",
        "vgg-entropy",
    ),
    caffenet_weights: str | None = None,
    vgg_weights: str = "hf:timm/vgg19.tv_in1k",
    width: float = 1.0,
) -> None:
    """Train the thesis's runs; --steps shortens all of them. --help-all lists more.

    Args:
        data: Food-101, with its images and meta folders.
        caffenet_weights: bvlc_reference_caffenet.caffemodel, or a run, for caffenet-tuned.
        vgg_weights: VGG-16 is hf:timm/vgg16.tv_in1k.
        width: Of the CaffeNets that start from scratch.
    """
    data = required(data, "Food-101, by Bossard et al. at ETH Zurich")
    figures = (f"{name}-{kind}.png" for name in runs for kind in ("mean", "photos"))
    study = Study("food101", config, data, out, (*RESULTS, *figures))
    dataset, out = study.dataset, study.out
    plans: dict[Run, tuple[Any, dict[str, Any]]] = {
        "caffenet": (CaffeNet(width=width), SCRATCH),
        "caffenet-entropy": (CaffeNet(width=width), SCRATCH | ENTROPY),
        "caffenet-tuned": (None, TUNED | {"weights": caffenet_weights}),
        "vgg": (None, VGG | {"weights": vgg_weights}),
        "vgg-entropy": (None, VGG | ENTROPY | {"weights": vgg_weights}),
    }
    if "caffenet-tuned" in runs and not caffenet_weights:
        print("Leaving out caffenet-tuned: give --caffenet-weights from Caffe's model zoo")
        runs = tuple(name for name in runs if name != "caffenet-tuned")
    if not runs:
        raise jaxconv.UserError("none of --runs is left to train")
    rows = []
    results: dict[str, Evaluation] = {}
    for name in runs:
        model, recipe = plans[name]
        classifier = jaxconv.fit(model, dataset, config.with_defaults(**recipe), out / name)
        seen = usable(dataset, classifier, config)
        result = results[name] = jaxconv.evaluate(classifier, seen, crops=config.crops or 1)
        tops = {f"top-{k}": result.top(k) for k in range(1, 6)}
        rows.append({"run": name, **tops, "seconds": summary_of(out / name)["seconds"]})
        study.save(mean_bands(classifier, seen.splits["train"]), f"{name}-mean.png")
        study.save(examples(classifier, seen.splits[seen.scored]), f"{name}-photos.png")
    for plain in ("caffenet", "vgg"):
        if {plain, f"{plain}-entropy"} <= set(results):
            gain, (low, high) = paired_difference(results[f"{plain}-entropy"], results[plain])
            verdict = (
                "helps" if low > 0 else "harms" if high < 0 else "makes no clear difference to"
            )
            print(
                f"Entropy {verdict} {plain}: {gain:+.1%} "
                f"(paired 95% interval {low:+.1%} to {high:+.1%})"
            )
    study.conclude(rows)


def mean_bands(classifier: Classifier, train: Split) -> Any:
    """The mean of up to 500 training images, band by band."""
    mean = classifier.canvases(train.sample(500).images).mean(0)
    names = classifier.preprocessing.canvas.bands.names
    figure, axes = plots.panels(len(names), (2.9 * len(names), 2.5))
    for panel, name, band in zip(axes, names, np.moveaxis(mean, 2, 0), strict=True):
        figure.colorbar(panel.imshow(band, cmap="gray"), shrink=0.8)
        panel.set(title=f"mean {name}", xticks=[], yticks=[])
    return figure


def examples(classifier: Classifier, test: Split) -> Any:
    """Photos above their five likeliest classes, with the true one in green."""
    chosen = test.sample(4)
    canvases = classifier.canvases(chosen.images)
    found = np.exp(np.concatenate(list(classifier.log_probabilities(chosen.images))))
    figure, axes = plots.panels(len(chosen), (11, 4.4), rows=2)
    for i, label in enumerate(chosen.labels):
        picture = pictures.visible(canvases[i], classifier.preprocessing)
        plots.draw_picture(axes[i], picture, classifier.classes[label])
        bars, best = axes[len(chosen) + i], np.argsort(found[i])[-5:]
        bars.barh(
            range(len(best)), found[i, best], color=["C2" if x == label else "0.6" for x in best]
        )
        bars.set_yticks(
            range(len(best)), [classifier.classes[x] for x in best], size=8, parse_math=False
        )
        bars.set_xlim(0, 1)
    return figure


if __name__ == "__main__":
    by_run = dict.fromkeys(("steps", "drop_every", "batch_size", "lr"), "the thesis's, by the run")
    run_command(main, recipe=STEPPED | by_run | {"epochs": None})
