"""`fit` against the bare step, and a loop of your own against `fit`, both on streamed data."""

import json
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import jaxconv
from benchmarks import workloads
from benchmarks.sides import race
from benchmarks.workloads import Case
from jaxconv.cli import run_command


def main(
    data: str, /, model: str = "lenet", batch_size: int = 64, steps: int = 1000, rounds: int = 4
) -> None:
    """Train with default settings and the bare step's optimizer. The four sides take turns.

    Args:
        data: Grey images for lenet, and colour for the others.
    """
    case, dataset, rates = Case(model, batch_size), jaxconv.data.open_dataset(data), []
    side = case.network()[1][0]
    config = jaxconv.TrainConfig(
        steps=steps, batch_size=batch_size, image_size=side, clip=0, lr=1e-4
    )
    for _ in range(rounds):
        rate = {"fit": fit_rate(case, dataset, config)}
        seconds = steps * batch_size / rate["fit"]  # as long, to meet as much of the noise
        bare = race({"bare": partial(workloads.jaxconv_side, case)}, 1, seconds)["bare"]
        rate["bare step"] = batch_size / bare.seconds
        rate["streamed fit"] = fit_rate(case, dataset, replace(config, cache_size="0"))
        rate["own loop"] = own_loop_rate(case, dataset, steps)
        print(", ".join(f"{name} {x:,.1f} images/s" for name, x in rate.items()))
        rates.append(rate)
    for ours, other in ("fit", "bare step"), ("own loop", "streamed fit"):
        ratios = [rate[ours] / rate[other] for rate in rates]
        print(f"{ours}: {median(ratios):.0%} of {other} ({min(ratios):.0%} to {max(ratios):.0%})")


def fit_rate(case: Case, dataset: Any, config: jaxconv.TrainConfig) -> float:
    with tempfile.TemporaryDirectory() as out:
        jaxconv.fit(case.network()[0], dataset, config, out)
        return float(json.loads(Path(out, "summary.json").read_text())["images_per_second"])


def own_loop_rate(case: Case, dataset: Any, steps: int) -> float:
    import jax

    (model, shape), tx = case.network(), workloads.sgd()
    model = model.with_classes(len(dataset.classes))
    layout = jaxconv.Layout.create("data", model)
    batches = jaxconv.data.batches(dataset, case.batch, shape[0], layout=layout, cache_size=0)
    state = jaxconv.init_state(model, tx, jax.random.key(0), batches.input_shape, layout=layout)
    step = jaxconv.make_train_step(model, tx, layout=layout)
    state, _ = jax.block_until_ready(step(state, *next(batches)))  # as in `fit`, it is not timed
    began = time.perf_counter()
    for images, labels in islice(batches, steps - 1):
        state, _ = step(state, images, labels)
    jax.block_until_ready(state)
    return (steps - 1) * case.batch / (time.perf_counter() - began)


if __name__ == "__main__":
    run_command(main)
