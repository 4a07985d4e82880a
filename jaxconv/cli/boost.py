from pathlib import Path

import jaxconv
from jaxconv.errors import UserError, check_positive
from jaxconv.files import check_unused, replacing, write_json


def main(
    model: str,
    data: str,
    /,
    layer: str | None = None,
    out: Path | None = None,
    features: Path | None = None,
    rounds: int = 200,
    depth: int = 6,
    eta: float = 0.1,
    seed: int = 0,
    skip_unreadable: bool = False,
) -> None:
    """Grow XGBoost trees on a network's features, and compare them with its own last layer.

    Args:
        layer: Whose activations the trees read; by default the one before the last.
        out: A new folder for the result; by default the model's name with -boosted.
        features: An .npz file to write the features, labels and image names to.
        rounds: At most; growing stops when the validation loss has not fallen for 20.
    """
    import numpy as np

    from jaxconv.data.survey import without_unreadable

    check_positive(depth=depth, eta=eta)
    if features and features.suffix.lower() != ".npz":
        raise UserError(f"--features {features}: give the name of an .npz file")
    source = Path(model).resolve() if Path(model).exists() else Path(Path(model).name)
    out = out or source.with_name(f"{source.name}-boosted")
    check_unused(out)
    network, dataset = jaxconv.load(model), jaxconv.data.open_dataset(data)
    dataset.check_outside(out)
    if skip_unreadable:
        dataset = without_unreadable(dataset, network.preprocessing.canvas)
    result = jaxconv.boost(network, dataset, layer, rounds, seed, max_depth=depth, eta=eta)
    result.classifier.save(out)
    write_json(out / "summary.json", summary := result.summary())
    if features:
        arrays = {"classes": np.array(result.classifier.classes)}
        for part, (values, split) in result.features.items():
            names = np.array([split.images.name(index) for index in range(len(split))])
            arrays |= {
                f"{part}_features": values,
                f"{part}_labels": split.labels,
                f"{part}_names": names,
            }
        features.parent.mkdir(parents=True, exist_ok=True)
        with replacing(features) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    print(f"{summary['rounds']} rounds of trees on {summary['layer']}: {result.trees}")
    if result.head:
        low, high = (100 * x for x in summary["gain_interval"])
        print(f"The softmax head: {result.head}")
        print(
            f"Trees gain {100 * summary['gain']:+.2f} points "
            f"(paired 95% interval {low:+.2f} to {high:+.2f})"
        )
    print(f"Saved in {out}")
