"""`Classifier.predict` on arrays in each precision, beside the same network's training step."""

from collections.abc import Callable
from functools import partial

from benchmarks import workloads
from benchmarks.sides import Setup, race
from benchmarks.workloads import Case
from jaxconv.cli import print_table, run_command


def main(
    model: str = "vgg16",
    width: float = 1.0,
    batch_size: int = 128,
    images: int = 4096,
    rounds: int = 3,
) -> None:
    """Time each side in its own process, in turns.

    Args:
        batch_size: Of the training step, whose precision is the device's default.
        images: In each call of `predict`.
    """
    case = Case(model, batch_size, width=width, repeats=max(images // batch_size // 4, 1))
    setups: dict[str, Setup] = {
        "training step": partial(workloads.jaxconv_side, case),
        "predict, trained in bfloat16": partial(predict_side, case, images, "bfloat16"),
        "predict, trained in float32": partial(predict_side, case, images, "float32"),
    }
    counts = case.repeats * batch_size, images, images
    timings = zip(race(setups, rounds).items(), counts, strict=True)
    rates = {name: count / timing.seconds for (name, timing), count in timings}
    print_table(
        [model, "images/s", "of the training rate"],
        [(name, f"{x:,.0f}", f"{x / rates['training step']:.2f}x") for name, x in rates.items()],
    )


def predict_side(case: Case, images: int, trained_in: str) -> Callable[[], object]:
    import jax
    import numpy as np

    import jaxconv

    model, shape = case.network()
    pixels = np.random.default_rng(0).integers(0, 256, (images, *shape), np.uint8)
    two_classes = jaxconv.data.batches((pixels[:2], [0, 1]), 1, shape[0], augment=False)
    classifier = jaxconv.Classifier(
        model,
        jax.jit(model.init)(jax.random.key(0), np.zeros((1, *shape), np.float32)),
        two_classes.preprocessing,
        [str(number) for number in range(model.num_classes)],
        trained_in=trained_in,
        devices=jax.devices()[:1],
    )
    return partial(classifier.predict, pixels)


if __name__ == "__main__":
    run_command(main)
