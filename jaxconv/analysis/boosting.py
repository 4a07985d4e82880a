"""Trees on a network's features as a classifier, compared with the network's own last layer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from jaxconv.analysis import trees
from jaxconv.calibration import Calibration
from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data import Dataset, Split, copies, holdout
from jaxconv.data.groups import BY_DEFAULT, Groups
from jaxconv.data.images import Images
from jaxconv.data.record import TrainingRecord
from jaxconv.data.screening import Findings
from jaxconv.data.survey import records_of
from jaxconv.errors import UserError, check_positive, needs_extra, reading
from jaxconv.evaluation import report
from jaxconv.evaluation.comparison import Scores
from jaxconv.evaluation.metrics import Evaluation, in_points, paired_difference
from jaxconv.evaluation.scoring import learned_by, score
from jaxconv.files import replacing, write_json
from jaxconv.model_files import TREES
from jaxconv.models import ConvNet, table
from jaxconv.models.naming import name_of

MOST_FEATURE_BYTES = 16 * 10**9


@dataclass(frozen=True, eq=False, repr=False)
class BoostedClassifier(Classifier):
    """The booster's `layer` attribute names the activations that it reads."""

    booster: Any = None

    def log_probabilities(
        self,
        images: Images,
        crops: int = 1,
        batch_size: int | None = None,
        findings: Findings | None = None,
    ) -> Iterator[np.ndarray]:
        if crops != 1:
            raise UserError("trees were grown on centre crops: leave out --crops")
        for batch in self.activations(images, self.booster.attr("layer"), batch_size, findings):
            yield self.calibration.applied(trees.log_probabilities(self.booster, batch))

    def summary(self) -> dict[str, str]:
        return super().summary() | {"network": f"trees on {name_of(self.model)}"}

    def _files(self) -> dict[str, Callable[[], bytes]]:
        return super()._files() | {TREES: partial(self.booster.save_raw, "ubj")}

    @classmethod
    def open(
        cls, folder: Path, model: Any = None, read_variables: Any = None
    ) -> "BoostedClassifier":
        xgboost = needs_extra("xgboost", f"The trees of {folder}")
        with reading(folder / TREES, "XGBoost's trees"):
            booster = xgboost.Booster(model_file=folder / TREES)
        return replace(super().open(folder, model), booster=booster)  # type: ignore[call-arg,return-value]


@dataclass(frozen=True, eq=False)
class Boosted:
    """`head` is None if the network was trained for other classes. Features are by split."""

    classifier: BoostedClassifier
    trees: Evaluation
    head: Evaluation | None
    features: dict[str, tuple[np.ndarray, Split]]

    def summary(self) -> dict[str, Any]:
        booster = self.classifier.booster
        summary = self.trees.summary() | {
            "layer": booster.attr("layer"),
            "rounds": booster.num_boosted_rounds(),
        }
        if self.head:
            gain, interval = paired_difference(self.trees, self.head)
            summary |= {"head_top1": self.head.top(1), "gain": gain, "gain_interval": interval}
        return summary

    def write(self, folder: Path, network: str, data: str) -> None:
        """The model, its summary and its report. The two names are for that."""
        self.classifier.write(folder)
        write_json(folder / "summary.json", (summary := self.summary()) | {"data": data})
        grown = "{rounds} rounds of trees on the layer {layer}".format(**summary)
        facts = {
            "Model": f"{grown} of {network} ({name_of(self.classifier.model)})",
            "Grown on": f"{len(self.features['train'][1]):,} images of {data}",
        }
        if self.head:
            gain = in_points(summary["gain"], summary["gain_interval"])
            facts["Gain"] = f"{gain} over the network's own {self.head.top(1):.1%}"
        images, title = self.features["test"][1].images, folder.resolve().name
        with replacing(folder / "report.html") as draft:
            draft.write_bytes(report.render(title, facts, self.classifier, self.trees, images, {}))
        records = records_of(images, self.classifier.preprocessing.canvas)
        Scores.of(self.trees, images, records["fingerprint"]).write(folder)


def feature_layer(model: ConvNet) -> str:
    """The last named layer before the classifier."""
    before = model.up_to(model.heads[-1].name).layers
    before = before[: before.index(model.heads[-1])]
    named = [x for x in before if getattr(x, "name", "") and not getattr(x, "loss_weight", 0)]
    return table.name_of(named[-1] if named else model.heads[-1])


def boost(
    network: Classifier,
    dataset: Dataset,
    layer: str | None,
    rounds: int,
    seed: int,
    **settings: Any,
) -> Boosted:
    needs_extra("xgboost", "Boosting")
    check_positive(rounds=rounds)
    seed = int(seed) % 2**31
    if not isinstance(network.model, ConvNet) or type(network) is not Classifier:
        raise UserError("boosting needs a plain network made from a table of layers")
    layer = layer or feature_layer(network.model)
    shape = table.output_shape(network.model.up_to(layer).layers, network.preprocessing.input_shape)
    if 4 * prod(shape) * sum(map(len, dataset.splits.values())) > MOST_FEATURE_BYTES:
        raise UserError(
            f"the outputs of {layer}, {shape}, would take over 16 GB: use a later --layer"
        )
    splits, trained_on = _three_splits(network, dataset, seed)
    name = (
        "test"
        if "test" in dataset.splits
        else "val"
        if "val" in dataset.splits
        else holdout.HELD_OUT
    )
    features = {
        part: (np.concatenate(list(network.activations(split.images, layer))), split)
        for part, split in splits.items()
    }
    train, val, test = ((features[x][0], splits[x].labels) for x in ("train", "val", "test"))
    booster = trees.grow(train, len(dataset.classes), rounds, val, seed=seed, **settings)
    booster.set_attr(layer=layer)
    classes, head = list(dataset.classes), None
    parts = network.model, network.variables, network.preprocessing
    calibration = Calibration.fit([trees.log_probabilities(booster, val[0])], val[1], val[1] >= 0)
    classifier = BoostedClassifier(
        *parts, classes, trained_on, booster, devices=network.devices, any_scale=network.any_scale
    )
    learned = learned_by([classifier], splits["test"])
    try:
        named = dataset.named_by_place(network.classes) if network.numbered else dataset
        scored = replace(named, splits=splits).labelled_as("test", network.classes, "the network")
    except UserError:
        note("The network's last layer is for other classes, so it is not compared")
    else:
        head = score([network], scored, name).without(learned)
    scores = calibration.applied(trees.log_probabilities(booster, test[0]))
    result = Evaluation.of([scores], test[1], classes, name).without(learned)
    classifier = replace(classifier, calibration=result.counted_in(calibration))
    return Boosted(classifier, result, head, features)


def _three_splits(
    network: Classifier, dataset: Dataset, seed: int
) -> tuple[dict[str, Split], TrainingRecord]:
    """Images to grow on, to stop on and to compare on, and the record of those learnt from."""
    if "train" not in dataset.splits:
        raise UserError(f"{dataset.source} has no train split")
    train = dataset.splits["train"]
    records = records_of(train.images, network.preprocessing.canvas)
    pictures, fingerprints = copies.picture_numbers(records, train.labels)
    new = ~np.isin(pictures, pictures[network.trained_on.knows(train.images, records)])
    related, rows = Groups([train.images], records["footprint"], BY_DEFAULT), np.arange(len(train))
    groups = related.numbers(rows, pictures, 0.1)
    left, used = np.ones(len(train), bool), np.ones(len(train), bool)
    unseen = [dataset.splits[name] for name in ("val", "test") if name in dataset.splits]
    while len(unseen) < 2:
        # The comparison needs images that the network has not seen; stopping merely prefers them.
        mask = new & left
        if not unseen and mask.sum() < len(dataset.classes):
            raise UserError(
                f"the network trained on all of {dataset.source}: give data with a test split"
            )
        if mask.sum() < len(dataset.classes) or mask.mean() > 0.5:
            pool = np.flatnonzero(left if unseen else mask)
            mask = np.zeros(len(train), bool)
            mask[pool] = holdout.Holdout(0.1, seed).mask(
                train.labels[pool], pictures[pool], groups[pool]
            )
        if not mask.any():
            raise UserError(f"{dataset.source} has too few different images to hold some out")
        if not unseen:
            used = ~mask | related.overlapping(rows, rows[~mask])
        unseen, left = [train.take(np.flatnonzero(mask)), *unseen], left & ~mask
    splits = {"train": train.take(np.flatnonzero(left)), "val": unseen[0], "test": unseen[1]}
    own = replace(network.trained_on, fingerprints=fingerprints[used])
    return splits, own.inheriting(network.trained_on)
