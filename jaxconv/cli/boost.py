from dataclasses import replace
from pathlib import Path

import jaxconv
from jaxconv.errors import UserError, check_positive
from jaxconv.files import check_unused, local_path
from jaxconv.outputs import Outputs, check_outside
from jaxconv.table_options import TableOptions


def main(
    model: str,
    data: str,
    /,
    table: TableOptions,
    layer: str | None = None,
    out: Path | None = None,
    features: Path | None = None,
    overwrite: bool = False,
    rounds: int = 200,
    depth: int = 6,
    eta: float = 0.1,
    seed: int = 0,
    skip_unreadable: bool = False,
    any_scale: bool = False,
) -> None:
    """Grow XGBoost trees on a network's features, and compare them with its own last layer.

    Args:
        layer: Whose activations the trees read; by default the one before the last.
        out: A new folder for the result; by default the model's name with -boosted.
        features: An .npz file to write the features, labels and image names to.
        overwrite: Replace that file even if it is not as boost left it.
        rounds: At most; growing stops when the validation loss has not fallen for 20.

    Examples:
        jaxconv boost runs/photos photos/ --rounds 20 --layer head.pool
    """
    import numpy as np

    from jaxconv.data.survey import without_unreadable
    from jaxconv.evaluation.metrics import in_points

    check_positive(depth=depth, eta=eta)
    if features and features.suffix.lower() != ".npz":
        raise UserError(f"--features {features}: give the name of an .npz file")
    source = local_path(model).resolve() if local_path(model).exists() else Path(Path(model).name)
    check_unused(out := local_path(out or source.with_name(f"{source.name}-boosted")))
    network = replace(jaxconv.load(model), any_scale=any_scale)
    dataset = jaxconv.data.open_dataset(data, **table.table_options)
    check_outside(out, dataset.inputs)
    outputs, features = (
        Outputs("boost", overwrite, dataset.inputs),
        features and local_path(features),
    )
    if features:
        outputs.check(features)
    if skip_unreadable:
        dataset = without_unreadable(dataset, network.preprocessing.canvas)
    result = jaxconv.boost(network, dataset, layer, rounds, seed, max_depth=depth, eta=eta)
    result.write(out, model, data)
    summary = result.summary()
    if features:
        arrays = {"classes": np.array(result.classifier.classes)}
        for part, (values, split) in result.features.items():
            names = np.array([split.images.name(index) for index in range(len(split))])
            arrays |= {
                f"{part}_features": values,
                f"{part}_labels": split.labels,
                f"{part}_names": names,
            }
        with outputs.writing(features) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    print(f"{summary['rounds']} rounds of trees on {summary['layer']}: {result.trees}")
    if result.head:
        print(f"The softmax head: {result.head}")
        print(f"Trees gain {in_points(summary['gain'], summary['gain_interval'])}")
    print(f"Saved in {out}, with report.html")
