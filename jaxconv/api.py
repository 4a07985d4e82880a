"""The public functions: where names and paths become models, data sets and runs."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import optax

from jaxconv import training
from jaxconv.analysis import boosting
from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data import Dataset, open_dataset
from jaxconv.data.examples import check_trainable
from jaxconv.data.probe import check_same_in_all
from jaxconv.data.sources import Data, open_datasets
from jaxconv.data.sources.folders import check_not_a_class
from jaxconv.errors import UserError
from jaxconv.evaluation import scoring
from jaxconv.evaluation.metrics import Evaluation, balance_of
from jaxconv.files import as_json, check_unused, local_path, read_json
from jaxconv.loading import Source, load
from jaxconv.models.calling import Variables
from jaxconv.outputs import Outputs, check_outside
from jaxconv.parallel import processes
from jaxconv.parallel.devices import find_devices
from jaxconv.parallel.peers import joined
from jaxconv.planning.config import TrainConfig
from jaxconv.runs.callbacks import Callback, with_state
from jaxconv.starting import Model, default_model, starting_point, with_solver


def fit(
    model: Model,
    data: Data,
    config: TrainConfig | None = None,
    out: str | Path | None = None,
    val: Data | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    loss: training.Loss | None = None,
    callbacks: Sequence[Callback] = (),
    variables: Variables | None = None,
) -> Classifier:
    """Train, or resume the run in `out`. Without `out` nothing is kept on disk.

    Args:
        model: a model's name, a `ConvNet` (its last layer is sized to the data's classes), or any
            Linen module that maps NHWC images to logits. To fine-tune, give a `Classifier`, or
            set `config.weights`. With None and no weights, pretrained ones are chosen for the data.
        val: validation data, in place of any that `data` has.
        optimizer: any optax transformation, in place of the settings for the update and the rate.
        loss: `loss(logits, labels)`, with one number an example, in place of the cross-entropy.
        callbacks: each is called as `callback(state, metrics)` after every step.
        variables: the initial weights, or some of them, as `model.init` gives them.

    >>> config = jaxconv.TrainConfig(steps=3, batch_size=8)
    >>> jaxconv.fit("lenet", "photos/", config, optimizer=optax.adamw(1e-3))
    top-1 ...
    Classifier(2 classes, input (16, 16, 3))
    """
    from jaxconv.runs.run import run  # orbax takes a second to import

    config = config or TrainConfig()
    _check_arguments(config, val, optimizer, loss, callbacks)
    count = processes.join_processes(config.coordinator, config.processes, config.process_id)
    if count > 1 and not out:
        raise UserError("several processes need a folder that they share: give `out`")
    is_split = config.parallel in ("towers", "hybrid")
    devices = find_devices(config.devices, cpu_default=2 if is_split else 1, processes=count)
    dataset = _training_data(data, val, config.table_options)
    check_same_in_all(dataset, joined())
    _check_folders(dataset, out, config.cache_dir)
    if model is None and not config.weights and variables is None:
        model, config = default_model(dataset, config, out)
    start = starting_point(model, config, variables)
    config = with_solver(config, start.model)
    with ExitStack() as stack:
        folder = local_path(out or stack.enter_context(tempfile.TemporaryDirectory()))
        return run(start, dataset, config, folder, devices, optimizer, loss, callbacks)


def cross_validate(
    model: Model, data: Data, config: TrainConfig, out: str | Path, **options: Any
) -> dict[str, Any]:
    """Train each of `config.folds` folds of the training images in a subfolder of `out`.

    The `options` are `fit`'s keywords. A callback with a state begins each fold with its first.

    >>> config = jaxconv.TrainConfig(steps=3, batch_size=8, folds=2)
    >>> jaxconv.cross_validate("lenet", "photos/", config, "runs/folds")["split"]
    top-1 ...
    '2 folds of train'
    """
    if not (folds := config.folds) or config.fold:
        raise UserError("cross-validation trains every fold: give --folds, and leave out --fold")
    out, dataset, summaries = local_path(out), open_dataset(data, **config.table_options), []
    if not (out / "fold1").exists():
        check_unused(out)
    outputs = Outputs("cross-validation", bool(config.overwrite))
    outputs.check(out / "summary.json")
    if model is None and not config.weights:  # once, so that all folds have the same
        check_trainable(dataset)
        model, config = default_model(dataset, config, out / "fold1")
    fresh = [(x, deepcopy(x.state_dict())) for x in with_state(options.get("callbacks", ()))]
    for fold in range(1, folds + 1):
        note(f"Fold {fold} of {config.folds}")
        for callback, state in fresh:
            callback.load_state_dict(deepcopy(state))
        fit(model, dataset, replace(config, fold=fold), out / f"fold{fold}", **options)
        summaries.append(read_json(out / f"fold{fold}/summary.json"))
    counts, top1 = [x["count"] for x in summaries], [x["top1"] for x in summaries]
    averaged = [
        key
        for key in ("top1", "top5", "balanced_accuracy", "macro_f1", "kappa", "largest_class_share")
        if all(x.get(key) is not None for x in summaries)
    ]
    leaked = sum("trained on" in x["split"] for x in summaries)
    caveat = f"{leaked} of the folds scored only images that were trained on" if leaked else ""
    summary = {
        "split": ", ".join(filter(None, [f"{config.folds} folds of train", caveat])),
        "method": scoring.method_of(config.crops or 1),
        "count": sum(counts),
        **{key: np.average([x[key] for x in summaries], weights=counts) for key in averaged},
        "top1_by_fold": top1,
        "top1_deviation": np.std(top1, ddof=1),
    }
    if processes.is_chief():
        with outputs.writing(out / "summary.json") as partial:
            partial.write_text(as_json(summary))
        parts = [
            f"top-1 {summary['top1']:.2%}, deviation {summary['top1_deviation']:.2%} between folds"
        ]
        parts += [balance_of(summary)] if all(x.get("is_uneven") for x in summaries) else []
        print(", ".join(filter(None, [*parts, summary["method"], caveat])))
    return summary


def evaluate(
    classifiers: Source | Sequence[Source],
    data: Data,
    *,
    split: str | None = None,
    crops: int = 1,
    dense: Sequence[int] = (),
    batch_size: int | None = None,
    skip_unreadable: bool = False,
) -> Evaluation:
    """Score a classifier, or the mean probabilities of several, on test or else validation.

    >>> result = jaxconv.evaluate("runs/photos", "photos/")
    >>> result.confusion.shape
    (2, 2)
    """
    members = [load(x) for x in ([classifiers] if isinstance(classifiers, Source) else classifiers)]
    name, images, learned = scoring.split_to_score(
        members, open_dataset(data), split, skip_unreadable
    )
    return scoring.score(members, images, name, crops, batch_size, dense).without(learned)


def boost(
    network: Source,
    data: Data,
    layer: str | None = None,
    rounds: int = 200,
    seed: int = 0,
    **settings: Any,
) -> boosting.Boosted:
    """Grow trees on a layer's activations. Further `settings` are XGBoost's, such as `eta`.

    >>> jaxconv.boost("runs/photos", "photos/", rounds=2).summary()["rounds"]
    2
    """
    return boosting.boost(load(network), open_dataset(data), layer, rounds, seed, **settings)


def _check_folders(dataset: Dataset, out: str | Path | None, cache_dir: str | None) -> None:
    if cache_dir:
        check_outside(local_path(cache_dir), dataset.inputs)
    if out and not ((folder := local_path(out)) / "config.json").exists():  # else it may go on
        check_outside(folder, dataset.inputs)
        check_not_a_class(folder, dataset.classes)


def _check_arguments(
    config: TrainConfig, val: object, optimizer: object, loss: object, callbacks: object
) -> None:
    if config.folds and not config.fold:
        raise UserError(
            "this trains one model: give --fold too, or use jaxconv train or jaxconv.cross_validate"
        )
    if config.folds and val is not None:
        raise UserError("--folds takes validation data from train: leave out --val")
    if optimizer is not None and not all(hasattr(optimizer, x) for x in ("init", "update")):
        raise UserError(f"`optimizer=` takes an optax transformation, not {optimizer!r}")
    if loss is not None and not callable(loss):
        raise UserError(f"`loss=` takes a function of logits and labels, not {loss!r}")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError("`callbacks=` takes a list of functions of the state and the metrics")


def _training_data(data: Data, val: Data | None, table_options: dict[str, Any]) -> Dataset:
    opened = open_datasets([data] if val is None else [data, val], table_options)
    check_trainable(opened[0])
    return opened[0] if val is None else _with_validation(*opened)


def _with_validation(dataset: Dataset, other: Dataset) -> Dataset:
    if "val" not in other.splits and len(other.splits) > 1:
        raise UserError(f"{other.source} has several splits and none for validation: give one")
    part = "val" if "val" in other.splits else other.scored
    val = other.labelled_as(part, dataset.classes, "train")
    return replace(
        dataset, splits=dataset.splits | {"val": val}, inputs=dataset.inputs + other.inputs
    )
