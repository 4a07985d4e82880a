"""`Classifier.predict` on arrays in each precision, beside the same network's training step."""

from collections.abc import Callable
from functools import partial

from benchmarks import workloads
from benchmarks.sides import Setup, race
from benchmarks.workloads import Case
from jaxconv.cli.running import run_command
from jaxconv.cli.tables import print_table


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

    from jaxconv import Classifier
    from jaxconv.data.bands import Bands
    from jaxconv.data.canvas import Canvas
    from jaxconv.data.preprocessing import Preprocessing
    from jaxconv.models.calling import initial_variables

    model, shape = case.network()
    size, bands = shape[:2], shape[2]
    classifier = Classifier(
        model,
        jax.jit(lambda: initial_variables(model, jax.random.key(0), shape))(),
        Preprocessing(Canvas(Bands.all(bands), size), size, (115,) * bands, (58,) * bands),
        [str(number) for number in range(model.num_classes)],
        trained_in=trained_in,
        devices=jax.devices()[:1],
    )
    return partial(
        classifier.predict, np.random.default_rng(0).integers(0, 256, (images, *shape), np.uint8)
    )


if __name__ == "__main__":
    run_command(main)
