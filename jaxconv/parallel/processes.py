"""Several processes as one run: joining them, and keeping them in step."""

import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax

from jaxconv import console, resources
from jaxconv.parallel.gpus import take_own_gpus
from jaxconv.parallel.launchers import LOOPBACK, find_place
from jaxconv.parallel.peers import Peers, joined

HEARTBEAT_SECONDS = 30


def join_processes(
    coordinator: str | None = None, count: int | None = None, rank: int | None = None
) -> int:
    """Connect to the other processes, if there are any, and give how many there are in all.

    Those on one host divide its GPUs and cores. Under srun or mpirun it needs no arguments.
    Call it before JAX opens its devices.

    >>> jaxconv.join_processes()
    1
    """
    if not jax.distributed.is_initialized() and (place := find_place(coordinator, count, rank)):
        console.quiet = place.rank > 0
        is_local = place.coordinator.rpartition(":")[0] in ("localhost", LOOPBACK)
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        with console.if_slow(f"Waiting for {place.processes} processes at {place.coordinator}"):
            jax.distributed.initialize(
                *place,
                cluster_detection_method="deactivate",
                coordinator_bind_address=place.coordinator if is_local else None,
                heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            )
        take_own_gpus(joined())
    if joined().count > 1:
        _settle(joined())
    return joined().count


@cache
def _settle(peers: Peers) -> None:
    masks = peers.gather(sorted(resources.allowed_cores()))
    resources.neighbours = [set(masks[rank]) for rank in peers.on_host if rank != peers.rank]
    # Only process 0 writes to that cache. If it alone found a program there, the others would wait
    # without end for its share of the tuning.
    if not _is_shared(jax.config.values["jax_compilation_cache_dir"], peers):
        jax.config.update("jax_enable_compilation_cache", False)


def _is_shared(folder: str | None, peers: Peers) -> bool:
    """Whether all see there what process 0 writes. Equal names may be those of local disks."""
    name = peers.gather(f".shared-{secrets.token_hex(8)}")[0]
    marker = Path(folder, name) if folder and "://" not in folder else None
    if marker and peers.rank == 0:
        with suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    peers.gather()
    is_seen = False
    with suppress(OSError):
        is_seen = marker.exists() if marker else bool(folder)
    answers = peers.gather(is_seen)
    if marker and is_seen and peers.rank == 0:
        marker.unlink(missing_ok=True)
    return all(answers)


def is_chief() -> bool:
    """The one process that writes the run's files."""
    return joined().rank == 0


def barrier(name: str) -> None:
    if len(names := set(joined().gather(name))) > 1:
        raise RuntimeError(f"the processes are out of step: {sorted(names)}")


def largest(number: int) -> int:
    """Over all processes, each of which must call this."""
    return int(max(joined().gather(int(number))))
