"""A process's place among the others: from its flags, or from what srun or mpirun has set."""

import os
import re
import zlib
from typing import NamedTuple

from jaxconv.errors import UserError

LOOPBACK = "127.0.0.1"
_PORTS = range(61440, 65536)  # above those that Linux hands out


class Place(NamedTuple):
    coordinator: str
    processes: int
    rank: int


def find_place(coordinator: str | None, count: int | None, rank: int | None) -> Place | None:
    """None for a lone process. JAX's own detection is not used: it asks cloud metadata services."""
    given, launcher = os.environ, None
    if count is None and rank is None:
        if "OMPI_COMM_WORLD_SIZE" in given:  # first, since mpirun may start its daemons by srun
            count, rank = int(given["OMPI_COMM_WORLD_SIZE"]), int(given["OMPI_COMM_WORLD_RANK"])
            launcher = _under_mpirun
        elif "SLURM_STEP_NUM_TASKS" in given:  # set by srun, and not in the batch script
            count, rank = int(given["SLURM_STEP_NUM_TASKS"]), int(given["SLURM_PROCID"])
            launcher = _under_srun
    if count == 1 or (count is None and rank is None and not coordinator):
        return None
    coordinator = coordinator or given.get("JAX_COORDINATOR_ADDRESS") or (launcher and launcher())
    if count is None or rank is None or rank >= count or not coordinator:
        raise UserError(
            "several processes need --coordinator HOST:PORT, --processes N and a --process-id "
            "from 0 to N - 1, unless srun or mpirun starts them"
        )
    if not re.fullmatch(r".+:\d+", coordinator):
        raise UserError(f"--coordinator is HOST:PORT, not {coordinator!r}")
    return Place(coordinator, count, rank)


def _under_srun() -> str:
    given = os.environ
    nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", given.get("SLURM_STEP_NODELIST", ""))  # gpu[07-09,12]
    host = LOOPBACK if given.get("SLURM_STEP_NUM_NODES") == "1" else nodes.partition(",")[0]
    if given["SLURM_PROCID"] == "0" and given.get("SLURM_NODEID", "0") != "0":
        host = ""
    return _address(host, f"{given.get('SLURM_JOB_ID')}.{given.get('SLURM_STEP_ID')}")


def _under_mpirun() -> str:
    """Its variables name no host but that of mpirun itself, where process 0 is by default."""
    given = os.environ
    job, host = given.get("OMPI_MCA_orte_hnp_uri") or given.get("PMIX_NAMESPACE", ""), ""
    if given.get("OMPI_COMM_WORLD_LOCAL_SIZE") == given["OMPI_COMM_WORLD_SIZE"]:
        return _address(LOOPBACK, job)
    is_beside_mpirun = True
    if found := re.search(r"tcp://([\d.]+)|tcp6://\[([\w:]+)", job):  # Open MPI 4
        host = found[1] or f"[{found[2]}]"
        is_beside_mpirun = given.get("OMPI_MCA_orte_local_daemon_uri", job) == job
    elif found := re.fullmatch(r"prterun-(.+)-\d+@\d+", job):  # Open MPI 5
        host = found[1]
        is_beside_mpirun = given.get("PMIX_HOSTNAME", host).split(".")[0] == host.split(".")[0]
    return _address(host if is_beside_mpirun or given["OMPI_COMM_WORLD_RANK"] != "0" else "", job)


def _address(host: str, job: str) -> str:
    if not host:
        raise UserError(
            "the launcher does not tell the others where process 0 runs: pass --coordinator "
            "HOST:PORT, with that process's host and any free port"
        )
    port = _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
    return f"{host}:{os.environ.get('JAX_COORDINATOR_PORT') or port}"
