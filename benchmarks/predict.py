"""`Classifier.predict` on arrays in each precision, beside the same network's training step."""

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
        "predict, trained in bfloat16": partial(workloads.predict_side, case, images, "bfloat16"),
        "predict, trained in float32": partial(workloads.predict_side, case, images, "float32"),
    }
    counts = case.repeats * batch_size, images, images
    timings = zip(race(setups, rounds).items(), counts, strict=True)
    rates = {name: count / timing.seconds for (name, timing), count in timings}
    print_table(
        [model, "images/s", "of the training rate"],
        [(name, f"{x:,.0f}", f"{x / rates['training step']:.2f}x") for name, x in rates.items()],
    )


if __name__ == "__main__":
    run_command(main)
