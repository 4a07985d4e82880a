"""The cores, memory and disk that this process may use, in a container or a cluster's job too."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from pathlib import Path

import psutil

from jaxconv.files import cache_folder

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_FILES = [  # of cgroup v2 and v1: a limit, the use, and the prefix of the statistics
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
_LOCAL_DISKS = {"ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "apfs"}
neighbours: list[set[int]] = []
"""The `allowed_cores` of each of the run's other processes on this host."""


def allowed_cores() -> set[int]:
    is_known = hasattr(os, "sched_getaffinity")
    return set(os.sched_getaffinity(0) if is_known else range(os.cpu_count() or 1))


def cores() -> int:
    """A core or a quota that several of a run's processes may use is divided among them."""
    shares = (1 / (1 + sum(core in mask for mask in neighbours)) for core in allowed_cores())
    counts = [round(sum(shares)) or 1]
    for group in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, "".join((group / x).read_text() for x in names).split())
                counts.append(ceil(quota / period / (1 + len(neighbours))))
    return min(count for count in counts if count > 0)


def free_memory() -> int:
    """In bytes. Files that the kernel caches count as free, since it drops them on demand."""
    rooms = [psutil.virtual_memory().available]
    for group in _control_groups("memory"):
        for limit, use, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                room = int((group / limit).read_text()) - int((group / use).read_text())
                held = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                files = (held.get(f"{prefix}{x}_file", 0) for x in ("active", "inactive"))
                rooms.append(room + sum(map(int, files)))
    return max(min(rooms), 0)


def scratch_folder() -> Path | None:
    """A folder on a local disk. A tmpfs is memory, and a network's disk is slow or has quotas."""
    mounts = {Path(x.mountpoint): x.fstype for x in psutil.disk_partitions(all=True)}
    for folder in (Path(tempfile.gettempdir()).resolve(), cache_folder().resolve()):
        kind = next((mounts[x] for x in (folder, *folder.parents) if x in mounts), None)
        if kind in _LOCAL_DISKS and os.access(folder, os.W_OK):
            return folder
    return None


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's group and those above it, since the limits of all of them apply."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / group for group in (own, *own.parents))
