"""A step's speed over several processes, each with a GPU of its own, or pinned to its own core."""

import multiprocessing
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks import workloads
from benchmarks.sides import KEEP_MEMORY
from benchmarks.workloads import Case

CALLS = 3


def images_per_second(case: Case, side: str, count: int, on_gpus: bool) -> float:
    """With `case.batch` images in each process. A `side` is a layout, or DDP."""
    os.environ.update(KEEP_MEMORY)
    timed = partial(_seconds_per_call, case, case.rows(), side, on_gpus)
    return count * case.batch * case.repeats / slowest(timed, count)


def slowest(timed: Callable[[str, int, int], float], count: int) -> float:
    """The most that `timed(coordinator, count, rank)` gives, in so many new processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        ranks = [pool.submit(timed, address, count, rank) for rank in range(count)]
        done, waiting = wait(ranks, return_when=FIRST_EXCEPTION)
        for process in multiprocessing.active_children() if waiting else ():  # for one that failed
            process.kill()
        return max(rank.result() for rank in done)


def pin(rank: int) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu", GLOO_SOCKET_IFNAME="lo")


def _seconds_per_call(
    case: Case, rows: list, side: str, on_gpus: bool, address: str, count: int, rank: int
) -> float:
    if on_gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:count])
    else:
        pin(rank)
    if side == "DDP":
        call = _ddp(case, rows, on_gpus, address, count, rank)
    else:
        from jaxconv import join_processes

        join_processes(address, count, rank)
        whole = replace(case, batch=count * case.batch)
        call = workloads.jaxconv_side(whole, layout=side, devices=None)
    marks = []
    for _ in range(CALLS + 1):
        call()
        marks.append(time.perf_counter())
    return median(marks[i + 1] - marks[i] for i in range(CALLS))


def _ddp(case: Case, rows: list, on_gpus: bool, address: str, count: int, rank: int) -> Callable:
    import torch

    from benchmarks import peer

    if on_gpus:
        torch.cuda.set_device(rank)
    else:
        torch.set_num_threads(1)
    backend, variant = ("nccl", "compiled") if on_gpus else ("gloo", "channels-last")
    if count == 1:
        return peer.setup(rows, case.batch, True, variant, case.repeats)
    torch.distributed.init_process_group(backend, f"tcp://{address}", world_size=count, rank=rank)

    def wrap(model: torch.nn.Module) -> torch.nn.Module:
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    return peer.setup(rows, case.batch, True, variant, case.repeats, wrap=wrap)
