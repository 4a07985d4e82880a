"""The whole training loop, with input, logging and checkpoints, against the bare step."""

import tempfile
from functools import partial
from pathlib import Path

import jaxconv
from benchmarks import workloads
from benchmarks.sides import race
from benchmarks.workloads import Case
from jaxconv.cli.running import run_command
from jaxconv.files import read_json


def main(data: str, /, model: str = "lenet", batch_size: int = 64, steps: int = 3000) -> None:
    """Train with default settings and the bare step's optimizer, between two timings of that step.

    Args:
        data: Grey images for lenet, and colour for the others.
    """
    case = Case(model, batch_size)

    def bare_rate() -> float:
        return (
            batch_size / race({"bare": partial(workloads.jaxconv_side, case)}, 5, 1)["bare"].seconds
        )

    before, (network, shape) = bare_rate(), case.network()
    config = jaxconv.TrainConfig(
        steps=steps, batch_size=batch_size, image_size=shape[0], clip=0.0, lr=1e-3
    )
    with tempfile.TemporaryDirectory() as out:
        jaxconv.fit(network, data, config, out)
        loop = read_json(Path(out) / "summary.json")["images_per_second"]
    after = bare_rate()
    print(
        f"loop {loop:,.1f} images/s; bare step {before:,.1f} before and {after:,.1f} after: "
        f"{2 * loop / (before + after):.0%}"
    )


if __name__ == "__main__":
    run_command(main)
