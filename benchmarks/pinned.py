"""A real speed-up on CPU: one process against two, each pinned to a core of its own."""

import multiprocessing
import os
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from statistics import median
from typing import Any

from benchmarks import workloads
from benchmarks.sides import KEEP_MEMORY
from benchmarks.workloads import Case
from jaxconv.cli import note

STEPS = 3


def weak_scaling(case: Case) -> list[dict[str, Any]]:
    """`case.batch` images for each process."""
    os.environ.update(KEEP_MEMORY)
    sides = [("data", 1), ("data", 2), ("hybrid", 2)] + [("DDP", 1), ("DDP", 2)] * bool(
        find_spec("torch")
    )
    rows, alone = [], 0.0
    for side, count in sides:
        note(f"{side} in {count} pinned processes")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
            arguments = case, case.rows(), side, address, count
            ranks = [pool.submit(_seconds_per_step, *arguments, rank) for rank in range(count)]
            rate = count * case.batch / max(rank.result() for rank in ranks)
        alone = rate if count == 1 else alone
        rows.append({"side": side, "processes": count, "images/s": rate, "speed-up": rate / alone})
    return rows


def _seconds_per_step(
    case: Case, rows: list, side: str, address: str, count: int, rank: int
) -> float:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu", GLOO_SOCKET_IFNAME="lo")
    if side == "DDP":
        import torch

        from benchmarks import peer

        torch.set_num_threads(1)
        wrap = lambda model: model  # noqa: E731
        if count > 1:
            torch.distributed.init_process_group(
                "gloo", f"tcp://{address}", world_size=count, rank=rank
            )
            wrap = torch.nn.parallel.DistributedDataParallel
        step = peer.setup(rows, case.batch, True, "channels-last", wrap=wrap)
    else:
        from jaxconv import join_processes

        join_processes(address, count, rank)
        step = workloads.jaxconv_side(
            Case(case.model, count * case.batch), layout=side, devices=None
        )
    marks = []
    for _ in range(STEPS + 1):
        step()
        marks.append(time.perf_counter())
    return median(marks[i + 1] - marks[i] for i in range(STEPS))
