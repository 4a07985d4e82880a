"""Szegedy et al. (2013) and Nguyen et al. (2014): small changes, and noise, that fool a network."""

from pathlib import Path
from typing import Any

import numpy as np

import jaxconv
from experiments.study import Study
from jaxconv import TrainConfig
from jaxconv.analysis import Attacker
from jaxconv.cli import check_positive, flag, run_command
from jaxconv.data import in_order, spread
from jaxconv.evaluation import plots, split_to_score

STEPS = {"FGSM": 1, "PGD": 10}
RECIPE = {"steps": 1000}
NOT_FOR_TRAINING = {"skip_unreadable", "overwrite", *TrainConfig().table_options}


def main(
    config: TrainConfig,
    data: str | None = None,
    out: Path = Path("runs/adversarial"),
    model: str | None = None,
    epsilons: tuple[int, ...] = (0, 2, 4, 8, 16, 32, 64),
    images: int = 500,
) -> None:
    """Measure accuracy under attack. --help-all lists every training setting.

    Args:
        data: Labelled images. Without it, 5,000 MNIST digits.
        model: A run or pretrained weights. Without it, a LeNet is trained on the data.
        epsilons: The sizes of change, in pixel levels.
        images: How many held-out images to attack.
    """
    check_positive(images=images, epsilons=len(epsilons))
    if not 0 <= min(epsilons) <= max(epsilons) <= 255:
        raise jaxconv.UserError("--epsilons are from 0 to 255 pixel levels")
    if model and (unused := sorted(set(config.given()) - NOT_FOR_TRAINING)):
        raise jaxconv.UserError(f"--model is already trained: leave out {flag(unused[0])}")
    files = "results.csv", "accuracy.png", "examples.png", "fooling.png"
    study = Study("adversarial", config, data, out, files)
    dataset, out = study.dataset, study.out
    if model is None:
        jaxconv.fit("lenet", dataset, config.with_defaults(**RECIPE), out / "lenet")
    attacker = Attacker(classifier := jaxconv.load(model or out / "lenet"))
    _, split, learned = split_to_score(
        [classifier], dataset, skip_unreadable=bool(config.skip_unreadable)
    )
    if learned.all():
        raise jaxconv.UserError("the model has trained on all of these images: give other --data")
    split = split.take(np.flatnonzero(~learned)).sample(images)
    canvases = classifier.canvases(split.images)
    batch = max(1, 10**6 // canvases[0].size)

    rows: list[dict[str, Any]] = []
    for epsilon in sorted(epsilons):
        row: dict[str, Any] = {"epsilon": epsilon}
        for method, steps in STEPS.items():
            parts = [
                attacker.perturb(canvases[i], split.labels[i], epsilon, steps)
                for i in in_order(len(split), batch)
            ]
            changed = np.concatenate(parts)
            row[method] = float(
                (classifier.predict(attacker.as_pictures(changed)).argmax(1) == split.labels).mean()
            )
        if not rows or rows[-1]["PGD"] > 0.25:
            shown = changed  # ends at the smallest size that fools the model on most images
        rows.append(row)
    study.save(accuracy_curves(rows), "accuracy.png")
    study.save(before_and_after(attacker, canvases, shown), "examples.png")
    study.save(fooling(attacker), "fooling.png")
    study.conclude(rows, chart=None)


def accuracy_curves(rows: list[dict[str, Any]]) -> Any:
    figure, (axes,) = plots.panels(1, (5.5, 3.4))
    for method in STEPS:
        axes.plot(
            [row["epsilon"] for row in rows], [row[method] for row in rows], "o-", label=method
        )
    axes.set(xlabel="largest change, in levels of 255", ylabel="accuracy", ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(frameon=False)
    return figure


def captioned(attacker: Attacker, canvases: np.ndarray) -> list[tuple[np.ndarray, str]]:
    pictures, classes = attacker.as_pictures(canvases), attacker.classifier.classes
    found = attacker.classifier.predict(pictures)
    return [
        (x, f"{classes[p.argmax()]} ({p.max():.1%})") for x, p in zip(pictures, found, strict=True)
    ]


def before_and_after(attacker: Attacker, originals: np.ndarray, changed: np.ndarray) -> Any:
    chosen = spread(len(originals), 4)
    pairs = zip(*(captioned(attacker, x[chosen]) for x in (originals, changed)), strict=True)
    figure, axes = plots.panels(3, (6.6, 2.3 * len(chosen)), rows=len(chosen))
    for row, (before, after) in enumerate(pairs):
        difference = after[0].astype(int) - before[0]
        size = np.abs(difference).max()
        stretched = (127.5 + 127.5 * difference / max(size, 1)).astype(np.uint8)
        for column, shown in enumerate(
            [before, (stretched, f"change, up to {size} levels"), after]
        ):
            plots.draw_picture(axes[3 * row + column], *shown)
    return figure


def fooling(attacker: Attacker) -> Any:
    targets = spread(len(attacker.classifier.classes), 5)
    figure, axes = plots.panels(len(targets), (2.1 * len(targets), 2.3))
    for panel, shown in zip(axes, captioned(attacker, attacker.fool(targets)), strict=True):
        plots.draw_picture(panel, *shown)
    return figure


if __name__ == "__main__":
    run_command(main, recipe=RECIPE | {"epochs": None})
