"""The whole training loop, with input, logging and checkpoints, against the bare step."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import jaxconv
from benchmarks import workloads
from benchmarks.sides import race
from benchmarks.workloads import Case
from jaxconv.cli.running import run_command
from jaxconv.files import read_json


def main(
    data: str, /, model: str = "lenet", batch_size: int = 64, steps: int = 1000, rounds: int = 4
) -> None:
    """Train with default settings and the bare step's optimizer, in turns with that step.

    Args:
        data: Grey images for lenet, and colour for the others.
    """
    case, ratios = Case(model, batch_size), []
    (network, shape), dataset = case.network(), jaxconv.data.open_dataset(data)
    config = jaxconv.TrainConfig(
        steps=steps, batch_size=batch_size, image_size=shape[0], clip=0.0, lr=1e-3
    )
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as out:
            jaxconv.fit(network, dataset, config, out)
            loop = read_json(Path(out) / "summary.json")["images_per_second"]
        seconds = steps * batch_size / loop  # as long as the loop, to meet as much of the noise
        timing = race({"bare": partial(workloads.jaxconv_side, case)}, 1, seconds)["bare"]
        ratios.append(loop * timing.seconds / batch_size)
        print(f"loop {loop:,.1f} images/s, bare step {batch_size / timing.seconds:,.1f}")
    spread = f"{min(ratios):.0%} to {max(ratios):.0%}"
    print(f"The loop keeps {median(ratios):.0%} of the bare step's rate ({spread})")


if __name__ == "__main__":
    run_command(main)
