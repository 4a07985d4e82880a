"""'Deep gradient boosted learning' (2018): forests, trees and a CNN on SAT-6's land cover."""

import time
import zlib
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import jaxconv
from experiments.study import conclude, required, summary_of, usable
from jaxconv import TrainConfig, UserError
from jaxconv.analysis import trees
from jaxconv.cli.running import run_command
from jaxconv.data import Split
from jaxconv.data.batches import in_order
from jaxconv.data.loader import Loader
from jaxconv.errors import check_positive, needs_extra
from jaxconv.evaluation import plots
from jaxconv.evaluation.metrics import Evaluation
from jaxconv.files import replacing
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
    if config.folds:
        raise UserError("the four classifiers share one split: leave out --folds")
    dataset = jaxconv.data.open_dataset(
        required(data, "SAT-6, by Basu et al.: 'DeepSat' on Kaggle")
    )
    if dataset.scored == "train":
        raise UserError(f"{data} needs a test or validation split, so that all share one")
    forests, _ = (needs_extra(name, "This study") for name in ("sklearn.ensemble", "xgboost"))
    cnn = jaxconv.fit(CNN, dataset, config.with_defaults(**RECIPE), out / "cnn")
    dataset = usable(dataset, cnn, config)
    train, test, classes = dataset.splits["train"], dataset.splits[dataset.scored], dataset.classes
    # Kept scores belong to the data and settings that the CNN's run records.
    tag = f"{zlib.crc32((out / 'cnn/config.json').read_bytes()):08x}"

    def pixels(split: Split, depth: str = cnn.preprocessing.canvas.depth) -> np.ndarray:
        load = Loader(split.images, cnn.preprocessing)
        flat = np.empty((len(load), np.prod(cnn.preprocessing.canvas.shape)), depth)
        for rows in in_order(len(load), 1024):
            flat[rows] = load(rows).reshape(len(rows), -1)
        return flat

    def forest() -> np.ndarray:
        model = forests.RandomForestClassifier(forest_size, n_jobs=-1, random_state=config.seed)
        model.fit(pixels(train, "float32"), train.labels)  # it would copy any other type
        return np.log(model.predict_proba(pixels(test)).clip(1e-6))

    def on_pixels() -> np.ndarray:
        booster = trees.grow((pixels(train), train.labels), len(classes), pixel_rounds, max_bin=16)
        return trees.log_probabilities(booster, pixels(test))

    def on_features() -> np.ndarray:
        boosted = jaxconv.boost(cnn, dataset, rounds=feature_rounds, seed=config.seed)
        return trees.log_probabilities(boosted.classifier.booster, boosted.features["test"][0])

    found = {
        "random forest": kept(out / f"forest-{forest_size}-{tag}.npz", forest),
        "XGBoost on pixels": kept(out / f"pixels-{pixel_rounds}-{tag}.npz", on_pixels),
        "CNN": (
            np.concatenate(list(cnn.log_probabilities(test.images, config.crops or 1))),
            summary_of(out / "cnn")["seconds"],
        ),
        "XGBoost on CNN features": kept(out / f"features-{feature_rounds}-{tag}.npz", on_features),
    }
    rows, (figure, axes) = [], plots.panels(4, (15, 4.2))
    for panel, (name, (scores, seconds)) in zip(axes, found.items(), strict=True):
        result = Evaluation.of([scores], test.labels, classes, dataset.scored)
        plots.draw_confusion(panel, result.confusion, classes, f"{name}: {result.top(1):.1%}")
        row = {"model": name, "top-1": result.top(1), "seconds": seconds}
        for kind, x in product(("recall", "precision"), result.per_class()):
            row[f"{kind}: {x['class']}"] = "" if x[kind] is None else x[kind]
        rows.append(row)
    figure.savefig(out / "confusion.png")
    conclude(out, rows)


def kept(path: Path, compute: Callable[[], np.ndarray]) -> tuple[np.ndarray, int]:
    """Scores and the seconds that they took, from an earlier start if it got that far."""
    if not path.exists():
        began, scores = time.monotonic(), compute()
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, scores=scores, seconds=round(time.monotonic() - began))
    with np.load(path) as stored:
        return stored["scores"], int(stored["seconds"])


if __name__ == "__main__":
    run_command(main)
