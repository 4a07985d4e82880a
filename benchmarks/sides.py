"""Contestants in processes of their own, with equal settings, timed in turns."""

import multiprocessing
import os
import platform
import resource
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

from jaxconv.cli import note

Setup = Callable[[], Callable[[], object]]
"""Builds a side inside its process, and gives the function to time, which waits for its result."""

# With glibc keeping freed memory, neither framework pays for page faults at every step.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
SHARED_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@dataclass
class Timing:
    """Seconds per call in each round, seconds of the first call, and peak bytes."""

    first_call: float
    rounds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def seconds(self) -> float:
        return median(self.rounds)


def race(setups: dict[str, Setup], rounds: int, seconds: float = 0.5) -> dict[str, Timing]:
    """Only one side runs at a time, and each round visits all, so that drift hits them alike."""
    os.environ.update(KEEP_MEMORY | SHARED_ENVIRONMENT)
    context, timings, pipes = multiprocessing.get_context("spawn"), {}, {}
    with ExitStack() as stack:
        for name, setup in setups.items():
            note(f"  starting {name}")
            pipes[name], far_end = context.Pipe()
            process = context.Process(target=_serve, args=(setup, far_end))
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(pipes[name].close)
            timings[name] = Timing(first_call=pipes[name].recv())
        for _ in range(rounds):
            for name, pipe in pipes.items():
                time.sleep(0.1)  # the last side's threads spin for a moment
                pipe.send(seconds)
                each, timings[name].peak_bytes = pipe.recv()
                timings[name].rounds.append(each)
    return timings


def speed_ratio(ours: Timing, other: Timing) -> dict[str, float]:
    """How many times faster `ours` was, round by round."""
    ratios = [theirs / mine for mine, theirs in zip(ours.rounds, other.rounds, strict=True)]
    return {"median": median(ratios), "low": min(ratios), "high": max(ratios)}


def machine() -> dict[str, Any]:
    found: dict[str, Any] = {"cpu": platform.machine(), "cores": os.cpu_count()}
    with suppress(OSError, IndexError):
        found["cpu"] = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].split("\n")[0]
        flags = Path("/proc/cpuinfo").read_text().split()
        found["vectors"] = next((x for x in ("avx512f", "avx2", "asimd") if x in flags), "other")
    for package in ("jax", "torch"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def _serve(setup: Setup, pipe: Connection) -> None:
    call = setup()
    start = time.perf_counter()
    call()
    first_call = time.perf_counter() - start
    if first_call < 10:
        call()  # momentum buffers and the allocator settle in the second call
    pipe.send(first_call)
    with suppress(EOFError):
        while True:
            seconds, calls, start = pipe.recv(), 0, time.perf_counter()
            while not calls or time.perf_counter() - start < seconds:
                call()
                calls += 1
            pipe.send(((time.perf_counter() - start) / calls, _peak_bytes()))


def _peak_bytes() -> int:
    """Of the GPU if this side uses one, else of the process."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return int(torch.cuda.max_memory_allocated())
    if (jax := sys.modules.get("jax")) and not torch and (stats := jax.devices()[0].memory_stats()):
        return int(stats["peak_bytes_in_use"])
    with suppress(OSError):  # on Linux, getrusage counts the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
