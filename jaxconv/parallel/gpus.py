"""Dealing a host's GPUs out to its processes, before JAX opens them."""

import os
import re
import subprocess
from contextlib import suppress
from itertools import takewhile

import jax

from jaxconv.console import note
from jaxconv.errors import UserError
from jaxconv.parallel.devices import may_have_accelerators
from jaxconv.parallel.peers import Peers


def take_own_gpus(peers: Peers) -> None:
    """Processes that see the same GPUs divide them. One that was told which to use keeps those."""
    listed, chosen = _listed_by_driver(), os.environ.get("CUDA_VISIBLE_DEVICES")
    valid = takewhile(
        lambda x: re.match(r"\s*(\d|GPU-|MIG-)", x), (chosen or "").split(",")
    )  # not -1
    count = len(listed if chosen is None else [*valid])
    # SLURM may hide the other tasks' GPUs, and each task's first is then number 0.
    is_own = not listed and os.environ.get("SLURM_GPUS_PER_TASK", "").endswith(f"{count}")
    is_told = jax.config.values["jax_cuda_visible_devices"] != "all"
    host = peers.on_host[0]
    views = peers.gather([listed or host, chosen, peers.rank if is_own or is_told else None])
    sharing = [rank for rank, view in enumerate(views) if view == views[peers.rank]]
    if is_told or not count:
        return
    each, spare = divmod(count, len(sharing))
    if not each and listed and may_have_accelerators():
        raise UserError(
            f"{len(sharing)} processes share {count} GPUs on {os.uname().nodename}, and each "
            f"needs one of its own: start at most {count} there"
        )
    if each and spare:
        note(f"{spare} of {count} GPUs stay idle: they do not divide over {len(sharing)} processes")
    first = each * sharing.index(peers.rank)
    own = range(first, first + each) or range(count)
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))  # as `local_device_ids`


def _listed_by_driver() -> list[str]:
    """With their UUIDs. It obeys a job's control group, and ignores CUDA_VISIBLE_DEVICES."""
    with suppress(OSError):
        lines = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        return [line for line in lines.splitlines() if line.startswith("GPU")]
    return []
