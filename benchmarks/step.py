"""A training step and inference: jaxconv, its plain `lax` definitions, and PyTorch."""

import json
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args

from benchmarks import workloads
from benchmarks.sides import SHARED_ENVIRONMENT, Setup, machine, race, speed_ratio
from benchmarks.workloads import Case
from jaxconv import UserError
from jaxconv.cli import note, print_table, run_command

Peer = Literal["eager", "channels-last", "compiled", "cuda-graph"]
CPU_BATCH = {
    "vgg16": 8,
    "alexnet": 32,
    "lenet": 64,
    "smallcnn": 32,
    "resnet18": 16,
    "googlenet": 16,
    "nin": 16,
    "convnext_tiny": 8,
}
GPU_BATCH = {
    "alexnet": 512,
    "vgg16": 128,
    "nin": 256,
    "smallcnn": 256,
    "lenet": 64,
    "googlenet": 128,
}
GPU_REPEATS = 32


def main(
    models: tuple[str, ...] = (),
    tasks: tuple[Literal["step", "inference"], ...] = ("step",),
    batch_size: int | None = None,
    shape: tuple[int, int, int] | None = None,
    peers: tuple[Peer, ...] | None = None,
    precision: Literal["float32", "bfloat16"] | None = None,
    no_plain: bool = False,
    rounds: int = 5,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Time each side in its own process, in turns.

    Args:
        models: By default eight on a CPU, and six on a GPU.
        batch_size: By default one that suits the device for a step, and 1 and 32 for inference.
        shape: The images' height, width and bands, by default the model's own.
        peers: The forms of PyTorch, by default all that the device has. The fastest is the peer.
        precision: By default the device's. PyTorch gets bfloat16 by autocast.
        no_plain: Leave out the plain definitions.
        out: For step.json and step.png.
    """
    if peers != () and not find_spec("torch"):
        raise UserError("PyTorch is missing: install the `bench` extra, or pass an empty --peers")
    os.environ.update(SHARED_ENVIRONMENT)
    import jax

    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    size, usual, repeats = (2048, CPU_BATCH, 1) if on_cpu else (8192, GPU_BATCH, GPU_REPEATS)
    if peers is None:
        peers = tuple(peer for peer in get_args(Peer) if not (on_cpu and peer == "cuda-graph"))
    if on_cpu and "cuda-graph" in peers:
        raise UserError("JAX has found no GPU: leave cuda-graph out of --peers")
    product = race({"matrix product": partial(workloads.matrix_product_side, size)}, rounds)
    peak = 2 * size**3 / product["matrix product"].seconds
    cases = [
        Case(model, batch, task == "step", repeats=repeats, precision=precision, shape=shape)
        for task in tasks
        for model in models or usual
        for batch in (
            [batch_size] if batch_size else [usual.get(model, 32)] if task == "step" else [1, 32]
        )
    ]
    hardware = machine() | {
        "device": device.device_kind,
        "matrix_product_gflops": round(peak / 1e9),
    }
    out.mkdir(parents=True, exist_ok=True)
    print(", ".join(f"{name} {value}" for name, value in hardware.items()))
    results = []
    for case in cases:  # each is shown and kept as it comes
        results.append(measure(case, peers, not no_plain, rounds, peak))
        show(results[-1])
        (out / "step.json").write_text(
            json.dumps({"machine": hardware, "results": results}, indent=1)
        )
    plot(results, out / "step.png")


def measure(case: Case, peers: tuple[Peer, ...], plain: bool, rounds: int, peak: float) -> dict:
    from jaxconv.models.summary import summarize

    note(str(case))
    setups: dict[str, Setup] = {"jaxconv": partial(workloads.jaxconv_side, case)}
    if plain:
        setups["plain lax"] = partial(workloads.jaxconv_side, case, plain=True)
    for peer in peers:
        setups[f"PyTorch {peer}"] = partial(workloads.pytorch_side, case.rows(), case, peer)
    timings = race(setups, rounds)
    layers = [row.flops for row in summarize(*case.network()) if row.flops]
    # Training adds two gradients for each layer, but none for the images.
    flops = case.batch * (3 * sum(layers) - layers[0] if case.train else sum(layers))
    sides = {
        name: {
            "seconds": timing.seconds / case.repeats,
            "jaxconv_is_faster_by": speed_ratio(timings["jaxconv"], timing),
            "peak_bytes": timing.peak_bytes,
            "compile_seconds": max(timing.first_call - timing.seconds, 0),
            "share_of_matrix_product_rate": flops * case.repeats / timing.seconds / peak,
        }
        for name, timing in timings.items()
    }
    best = min((x for x in sides if "PyTorch" in x), key=lambda x: timings[x].seconds, default=None)
    return {"case": str(case), "peer": best, "sides": sides}


def show(result: dict[str, Any]) -> None:
    rows = [
        (
            name + " (peer)" * (name == result["peer"]),
            f"{1000 * side['seconds']:,.2f}",
            "{median:.2f}x ({low:.2f} to {high:.2f})".format(**side["jaxconv_is_faster_by"]),
            f"{side['peak_bytes'] / 1e9:.2f}",
            f"{side['compile_seconds']:.1f}",
            f"{side['share_of_matrix_product_rate']:.0%}",
        )
        for name, side in result["sides"].items()
    ]
    print_table([result["case"], "ms", "jaxconv's gain", "peak GB", "compile s", "of matmul"], rows)


def plot(results: list[dict[str, Any]], path: Path) -> None:
    from jaxconv.evaluation.plots import draw_bars, panels

    figure, axes = panels(1, (7, 1.9 * len(results)), rows=len(results))
    for panel, result in zip(axes, results, strict=True):
        times = {name: 1000 * side["seconds"] for name, side in result["sides"].items()}
        colours = ["C0" if name == "jaxconv" else "0.7" for name in times]
        draw_bars(panel, times, "{:,.1f}", f"{result['case']}: milliseconds", color=colours)
    figure.savefig(path)


if __name__ == "__main__":
    run_command(main)
