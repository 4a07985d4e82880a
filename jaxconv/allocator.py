"""Keeping freed memory from one CPU step to the next, without letting it pile up."""

import ctypes
import os
import platform
import threading
import time
from functools import cache
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GROWTH_BYTES = 64 << 20
may_tune = False
"""The allocator is the whole process's, so only its owner sets this, through `tune_process`."""


def tune_for_training(platform_name: str) -> None:
    if may_tune and platform_name == "cpu":
        keep_freed_memory()


@cache
def keep_freed_memory() -> None:
    """By default glibc hands large buffers back at once, and each step faults them all in again.

    Kept, they have a flaw. XLA's temporaries are one aligned block, and glibc wants a little more
    than its size to align it. So it is reused only at the top of the heap: if two such blocks were
    ever held together, the lower becomes a hole.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if "MALLOC_MMAP_MAX_" not in os.environ:
        for setting, value in [(_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)]:
            libc.mallopt(setting, value)
    threading.Thread(target=_release_holes, args=(libc,), daemon=True).start()


def _release_holes(libc: ctypes.CDLL) -> None:
    """When the process has had to grow, what is free in it was of no use."""
    level = _resident_bytes()
    while True:
        time.sleep(0.1)
        if _resident_bytes() > level + _GROWTH_BYTES:
            libc.malloc_trim(0)
            level = _resident_bytes()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
