"""The public functions: where names and paths become models, data sets and runs."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from jaxconv import interop, models
from jaxconv.analysis import boosting
from jaxconv.classifier import DESCRIPTION, TREES, WEIGHTS, Classifier
from jaxconv.console import note
from jaxconv.data import Dataset, open_dataset
from jaxconv.data.sources import Data
from jaxconv.data.sources.folders import check_not_a_class
from jaxconv.errors import UserError
from jaxconv.evaluation import scoring
from jaxconv.evaluation.metrics import Evaluation, balance_of
from jaxconv.files import as_json, check_unused, local_path, read_json
from jaxconv.models import ConvNet
from jaxconv.outputs import Outputs, check_outside
from jaxconv.parallel import processes
from jaxconv.parallel.devices import find_devices
from jaxconv.training.config import TrainConfig

Source = str | Path | Classifier


def fit(
    model: nn.Module | str | Classifier | None,
    data: Data,
    config: TrainConfig | None = None,
    out: str | Path | None = None,
    val: Data | None = None,
) -> Classifier:
    """Train, or resume the run in `out`. Without `out` nothing is kept on disk.

    Args:
        model: a model's name, a `ConvNet` (its last layer is sized to the data's classes), or any
            Linen module that maps NHWC images to logits. To fine-tune, give a `Classifier`, or
            set `config.weights`, with which the model may be None.
        val: validation data, in place of any that `data` has.
    """
    from jaxconv.training.examples import check_trainable
    from jaxconv.training.run import run  # orbax takes a second to import

    config = config or TrainConfig()
    if config.solver:
        from jaxconv.interop.caffe import solver_settings

        config = config.with_defaults(**solver_settings(config.solver))
    if config.folds and not config.fold:
        raise UserError(
            "this trains one model: give --fold too, or use jaxconv train or jaxconv.cross_validate"
        )
    count = processes.join(config.coordinator, config.processes, config.process_id)
    if count > 1 and not out:
        raise UserError("several processes need a folder that they share: give `out`")
    devices = find_devices(
        config.devices, 2 if config.parallel in ("towers", "hybrid") else 1, count
    )
    network, pretrained = _starting_point(model, config.weights)
    dataset = open_dataset(data, **config.table_options)
    check_trainable(dataset)
    if val is not None:
        dataset = _with_validation(dataset, open_dataset(val, **config.table_options))
    if isinstance(network, ConvNet):
        network = network.with_classes(len(dataset.classes))
    if config.cache_dir:
        check_outside(local_path(config.cache_dir), dataset.inputs)
    with ExitStack() as stack:
        folder = local_path(out or stack.enter_context(tempfile.TemporaryDirectory()))
        if out and not (folder / "config.json").exists():  # a run that is there may go on
            check_outside(folder, dataset.inputs)
            check_not_a_class(folder, dataset.classes)
        return run(network, dataset, config, folder, devices, pretrained)


def cross_validate(
    model: nn.Module | str | Classifier | None, data: Data, config: TrainConfig, out: str | Path
) -> dict[str, Any]:
    """Train each of `config.folds` folds of the training images in a subfolder of `out`."""
    if not config.folds:
        raise UserError("cross-validation needs the number of folds")
    out, dataset, summaries = local_path(out), open_dataset(data, **config.table_options), []
    if not (out / "fold1").exists():
        check_unused(out)
    outputs = Outputs("cross-validation", config.overwrite)
    outputs.check(out / "summary.json")
    for fold in range(1, config.folds + 1):
        note(f"Fold {fold} of {config.folds}")
        fit(model, dataset, replace(config, fold=fold), out / f"fold{fold}")
        summaries.append(read_json(out / f"fold{fold}/summary.json"))
    counts, top1 = [x["count"] for x in summaries], [x["top1"] for x in summaries]
    averaged = [
        key
        for key in ("top1", "top5", "balanced_accuracy", "largest_class_share")
        if all(key in x for x in summaries)
    ]
    summary = {
        "split": f"{config.folds} folds of train",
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
        print(", ".join(filter(None, [*parts, summary["method"]])))
    return summary


def load(source: Source, model: nn.Module | None = None) -> Classifier:
    """Open a run, a model folder, `hf:OWNER/NAME`, or a .safetensors, .pth or .caffemodel file.

    `model` is needed only for a user's own module, and for a caffemodel that lacks its network.
    """
    if isinstance(source, Classifier):
        return source
    if str(source).startswith("hf:"):
        return interop.pytorch.load_from_hub(str(source).removeprefix("hf:"))
    path = local_path(source)
    for folder in (path.parent,) if path.name in (DESCRIPTION, WEIGHTS) else (path, path / "model"):
        if (folder / DESCRIPTION).exists():
            if (folder.parent / "checkpoints").exists() and not (
                folder.parent / "summary.json"
            ).exists():
                note(f"{folder.parent} is being extended: this is the model from before that")
            kind = boosting.BoostedClassifier if (folder / TREES).exists() else Classifier
            return kind.open(folder, model)
    if path.is_file() and path.suffix.lower() in (".safetensors", ".pth", ".pt", ".bin"):
        return interop.pytorch.load(path)
    if path.is_file() and path.suffix.lower() in (".caffemodel", ""):
        return interop.caffe.load(
            None, path, fallback=model if isinstance(model, ConvNet) else None
        )
    if (path / "summary.json").exists() and (path / "config.json").exists():
        raise UserError(f"{path} has lost its model: its training command makes it again")
    if (path / "checkpoints").exists():
        raise UserError(f"{path} has not finished: run its training command again")
    if (path / "fold1").exists():
        raise UserError(f"{path} holds a model for each fold: give one, such as {path / 'fold1'}")
    problem = f"it holds no {DESCRIPTION}" if path.exists() else "no such file or folder"
    raise UserError(f"{path} is not a run or a model: {problem}")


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
    """Score a classifier, or the mean probabilities of several, on test or else validation."""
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
    """Grow trees on a layer's activations. Further `settings` are XGBoost's, such as `eta`."""
    return boosting.boost(load(network), open_dataset(data), layer, rounds, seed, **settings)


def _starting_point(
    model: nn.Module | str | Classifier | None, weights: str | None
) -> tuple[nn.Module, Classifier | None]:
    from jaxconv.training.transfer import check_same_weights

    network = models.by_name(model) if isinstance(model, str) else model
    if not weights and isinstance(network, nn.Module):
        return network, None
    if isinstance(network, Classifier) and not weights:
        pretrained = network
    elif weights and not isinstance(network, Classifier):
        is_caffe = weights.lower().endswith(".caffemodel")
        pretrained = load(weights, network if is_caffe else None)
    else:
        raise UserError(
            "give a model, a Classifier or `weights` to start from, and only one source"
        )
    if not isinstance(pretrained.model, ConvNet) or type(pretrained) is not Classifier:
        raise UserError("only a plain network made from a table of layers can be fine-tuned")
    if isinstance(network, ConvNet):
        check_same_weights(network, pretrained, weights)
    return pretrained.model, pretrained


def _with_validation(dataset: Dataset, other: Dataset) -> Dataset:
    if "val" not in other.splits and len(other.splits) > 1:
        raise UserError(f"{other.source} has several splits and none for validation: give one")
    part = "val" if "val" in other.splits else other.scored
    val = other.labelled_as(part, dataset.classes, "train")
    return replace(
        dataset, splits=dataset.splits | {"val": val}, inputs=dataset.inputs + other.inputs
    )
