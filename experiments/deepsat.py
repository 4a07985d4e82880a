"""'Deep gradient boosted learning' (2018): forests, trees and a CNN on SAT-6's land cover."""

import time
import zlib
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import jaxconv
from experiments.study import RESULTS, Study, required, summary_of, usable
from jaxconv import TrainConfig, UserError
from jaxconv.analysis import trees
from jaxconv.cli import check_positive, needs_extra, replacing, run_command
from jaxconv.data import Split, in_order
from jaxconv.evaluation import Evaluation, plots, without_copies
from jaxconv.models import SmallCNN

# The post gives the kinds of layer and the kernel size, but no widths.
CNN = SmallCNN(blocks=2, filters=16, kernel_size=5, batch_norm=False, dense=128, dropout=0.3)
RECIPE: dict[str, Any] = {"optimizer": "adam", "lr": 1e-3, "mirror": True, "flip": True}


def main(
    config: TrainConfig,
    data: str | None = None,
    out: Path = Path("runs/deepsat"),
    forest_size: int = 50,
    pixel_rounds: int = 300,
    feature_rounds: int = 200,
) -> None:
    """Compare four classifiers on one split. --help-all lists the CNN's training settings.

    Args:
        data: sat-6-full.mat, Kaggle's CSV files, or other patches with train and test splits.
    """
    check_positive(
        forest_size=forest_size, pixel_rounds=pixel_rounds, feature_rounds=feature_rounds
    )
    if config.folds or config.crops == 10:
        raise UserError("the four classifiers are scored alike: leave out --folds and --crops")
    data = required(data, "SAT-6, by Basu et al.: 'DeepSat' on Kaggle")
    study = Study("deepsat", config, data, out, (*RESULTS, "confusion.png"))
    dataset, out = study.dataset, study.out
    if dataset.scored == "train":
        raise UserError(f"{data} needs a test or validation split, so that all share one")
    forests, _ = (needs_extra(name, "This study") for name in ("sklearn.ensemble", "xgboost"))
    cnn = jaxconv.fit(CNN, dataset, config.with_defaults(**RECIPE), out / "cnn")
    # The trees learn from all of train, and the CNN from what its weights knew before as well.
    dataset, seed = without_copies(usable(dataset, cnn, config), cnn), config.seed or 0
    train, test, classes = dataset.splits["train"], dataset.splits[dataset.scored], dataset.classes
    # Kept scores belong to the data and settings that the CNN's run records.
    tag = f"{zlib.crc32((out / 'cnn/config.json').read_bytes()):08x}-{len(test)}"

    def pixels(split: Split, depth: str = cnn.preprocessing.canvas.depth) -> np.ndarray:
        flat = np.empty((len(split), np.prod(cnn.preprocessing.canvas.shape)), depth)
        for rows in in_order(len(split), 1024):
            flat[rows] = cnn.canvases(split.images, rows).reshape(len(rows), -1)
        return flat

    def forest() -> np.ndarray:
        model = forests.RandomForestClassifier(forest_size, n_jobs=-1, random_state=seed)
        model.fit(pixels(train, "float32"), train.labels)  # it would copy any other type
        return np.log(model.predict_proba(pixels(test)).clip(1e-6))

    def on_pixels() -> np.ndarray:
        booster = trees.grow((pixels(train), train.labels), len(classes), pixel_rounds, max_bin=16)
        return trees.log_probabilities(booster, pixels(test))

    def on_features() -> np.ndarray:
        boosted = jaxconv.boost(cnn, dataset, rounds=feature_rounds, seed=seed)
        return trees.log_probabilities(boosted.classifier.booster, boosted.features["test"][0])

    found = {
        "random forest": computed_once(out / f"forest-{forest_size}-{tag}.npz", forest),
        "XGBoost on pixels": computed_once(out / f"pixels-{pixel_rounds}-{tag}.npz", on_pixels),
        "CNN": (
            np.concatenate(list(cnn.log_probabilities(test.images))),
            summary_of(out / "cnn")["seconds"],
        ),
        "XGBoost on CNN features": computed_once(
            out / f"features-{feature_rounds}-{tag}.npz", on_features
        ),
    }
    rows, (figure, axes) = [], plots.panels(4, (15, 4.2))
    for panel, (name, (scores, seconds)) in zip(axes, found.items(), strict=True):
        result = Evaluation.of([scores], test.labels, classes, dataset.scored)
        plots.draw_confusion(panel, result.confusion, classes, f"{name}: {result.top(1):.1%}")
        row = {"model": name, "top-1": result.top(1), "seconds": seconds}
        for kind, x in product(("recall", "precision"), result.per_class()):
            row[f"{kind}: {x['class']}"] = "" if x[kind] is None else x[kind]
        rows.append(row)
    study.save(figure, "confusion.png")
    study.conclude(rows)


def computed_once(path: Path, compute: Callable[[], np.ndarray]) -> tuple[np.ndarray, int]:
    """Scores and the seconds that they took, from an earlier start if it got that far."""
    if not path.exists():
        began, scores = time.monotonic(), compute()
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, scores=scores, seconds=round(time.monotonic() - began))
    with np.load(path) as stored:
        return stored["scores"], int(stored["seconds"])


if __name__ == "__main__":
    run_command(main, recipe=RECIPE)
