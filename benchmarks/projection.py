"""Weak scaling to many GPUs, projected from one GPU's step and the bytes that each layout sends."""

from itertools import product
from typing import Any

from benchmarks.workloads import Case
from jaxconv import bytes_sent

LAYOUTS = {"alexnet": ("data", "towers", "hybrid"), "vgg16": ("data", "hybrid")}
PER_GPU, GPUS_PER_HOST = 128, 8


def projected(
    step_ms: dict[Any, float], inside_host: float, between_hosts: float
) -> list[dict[str, Any]]:
    """The efficiency if sending does not overlap computing. Links are in GB/s.

    A ring is as fast as its slowest link, and leaves each host once.
    """
    rows = []
    for model, gradients, count in product(
        step_ms, ("float32", "bfloat16"), (2, 4, 8, 16, 32, 64, 128, 256)
    ):
        network, shares = Case(model, 1).network(), {}
        link = inside_host if count <= GPUS_PER_HOST else between_hosts
        for layout in LAYOUTS[model]:
            sent = bytes_sent(
                layout, *network, count, PER_GPU * count, gradient_precision=gradients
            )
            nanoseconds = sum(sent) / link
            if layout == "towers" and count > GPUS_PER_HOST:  # a ring for each tower; pairs at home
                nanoseconds = 2 * sent.gradients / link + sent.activations / inside_host
            shares[layout] = step_ms[model] / (step_ms[model] + nanoseconds / 1e6)
        best = max(shares, key=shares.__getitem__)
        rows.append({"model": model, "gradients": gradients, "GPUs": count, **shares, "best": best})
    return rows
