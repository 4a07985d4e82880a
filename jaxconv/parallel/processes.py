"""Several processes as one run: joining them, and keeping them in step."""

import os

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxconv import console
from jaxconv.errors import UserError

HEARTBEAT_SECONDS = 30
_LAUNCHERS = {  # JAX's name for it: the variables with the count and the rank
    "ompi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    "slurm": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),  # set by srun, and not in the batch script
}


def joining_arguments(coordinator: str | None, count: int | None, rank: int | None) -> dict | None:
    """For `jax.distributed.initialize`, from flags or else a launcher; None for a lone process."""
    method = "deactivate"  # JAX's own detection would ask cloud metadata services
    if count is None and rank is None:
        for launcher, (count_name, rank_name) in _LAUNCHERS.items():
            if count is None and count_name in os.environ:
                method, count, rank = (
                    launcher,
                    int(os.environ[count_name]),
                    int(os.environ[rank_name]),
                )
    if count == 1 or (count is None and rank is None and not coordinator):
        return None
    if (
        count is None
        or rank is None
        or rank >= count
        or (method == "deactivate" and not coordinator)
    ):
        raise UserError(
            "several processes need --coordinator HOST:PORT, --processes N and a --process-id "
            "from 0 to N - 1, unless srun or mpirun starts them"
        )
    host, _, port = (coordinator or ":0").rpartition(":")
    if not port.isdecimal() or (coordinator and not host):
        raise UserError(f"--coordinator is HOST:PORT, not {coordinator!r}")
    return {
        "coordinator_address": coordinator,
        "num_processes": count,
        "process_id": rank,
        "cluster_detection_method": method,
        "coordinator_bind_address": coordinator if host in ("localhost", "127.0.0.1") else None,
        "heartbeat_timeout_seconds": HEARTBEAT_SECONDS,
    }


def join_processes(
    coordinator: str | None = None, count: int | None = None, rank: int | None = None
) -> int:
    """Connect to the other processes, if there are any, and give how many there are in all.

    Under srun or mpirun it needs no arguments. Call it before JAX opens its devices.

    >>> jaxconv.join_processes()
    1
    """
    if jax.distributed.is_initialized():
        return jax.process_count()
    if not (arguments := joining_arguments(coordinator, count, rank)):
        return 1
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(**arguments)
    console.quiet = arguments["process_id"] > 0
    return int(arguments["num_processes"])


def is_chief() -> bool:
    """The one process that writes the run's files."""
    return jax.process_index() == 0


def barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def largest(number: int) -> int:
    """Over all processes, each of which must call this."""
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())
