"""Small exchanges between a run's processes, on their hosts, through JAX's coordinator.

They compile nothing and wait for no device, so they may come while a step compiles or runs.
"""

import json
import os
import socket
import threading
from concurrent.futures import Future
from functools import cache, cached_property
from typing import Any, BinaryIO

import numpy as np

_PATIENCE_MS = 7 * 24 * 3600 * 1000  # a process that has died is noticed by its heartbeat
_RUN = 32  # neighbours in a list, which often are neighbours on the disk
_BYTES_AT_ONCE = 1 << 26


class Peers:
    """All processes must make the same calls in the same order. `ALONE` asks nobody."""

    def __init__(self, rank: int = 0, count: int = 1, client: Any = None) -> None:
        self.rank, self.count, self._client, self._turn = rank, count, client, 0

    def gather(self, value: Any = None) -> list[Any]:
        """Every process's value, by rank, as JSON can carry it."""
        return [*map(json.loads, self._exchange(json.dumps(value).encode()))]

    def share(self, count: int, rank: int | None = None) -> np.ndarray:
        """Which of so many items are the work of this process, or of another."""
        owners = np.arange(count) // _RUN % self.count
        return np.flatnonzero(owners == (self.rank if rank is None else rank))

    def merged(self, rows: np.ndarray, count: int) -> np.ndarray:
        """All `count` rows, from those of each process's `share`."""
        if self.count == 1:
            return rows
        whole, turns = np.empty(count, rows.dtype), count * rows.itemsize // _BYTES_AT_ONCE + 1
        shares = [self.share(count, rank) for rank in range(self.count)]
        for turn in range(turns):
            parts = self._exchange(rows[turn::turns].tobytes())
            for share, part in zip(shares, parts, strict=True):
                whole[share[turn::turns]] = np.frombuffer(part, rows.dtype)
        return whole

    @cached_property
    def on_host(self) -> list[int]:
        """The ranks on this host, its own among them."""
        hosts = self.gather(socket.gethostname())
        return [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]

    def file_of_host(self, own: BinaryIO | None, size: int) -> tuple[BinaryIO | None, int]:
        """The nameless file of this host's first process, and its `size`; or failing that, ours."""
        offer = None
        if own:
            status = os.fstat(own.fileno())
            offer = f"/proc/{os.getpid()}/fd/{own.fileno()}", status.st_dev, status.st_ino, size
        first = self.on_host[0]
        if (offer := self.gather(offer)[first]) and own and first != self.rank:
            path, device, inode, first_size = offer
            try:  # in another container that path is closed to us, or is another file
                if (status := os.stat(path)).st_ino == inode and status.st_dev == device:  # noqa: PTH116
                    theirs = open(path, "rb+", 0)  # noqa: PTH123, SIM115
                    own.close()
                    own, size = theirs, first_size
            except OSError:
                pass
        self.gather()  # its number stays in use until all have opened it
        return own, size

    def _exchange(self, content: bytes) -> list[bytes]:
        if self.count == 1:
            return [content]
        self._turn += 1
        folder = f"jaxconv/{self._turn}"
        self._client.key_value_set_bytes(f"{folder}/{self.rank}", content)
        self._wait_for_all()
        found = dict(self._client.key_value_dir_get_bytes(folder))
        if self.rank == 0:  # all have come this far, so they have read the last
            self._client.key_value_delete(f"jaxconv/{self._turn - 1}")
        return [found[f"{folder}/{rank}"] for rank in range(self.count)]

    def _wait_for_all(self) -> None:
        """In a thread, since no signal reaches Python while it waits in JAX."""
        done: Future[None] = Future()

        def wait() -> None:
            try:
                done.set_result(self._client.wait_at_barrier("jaxconv", _PATIENCE_MS))
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=wait, daemon=True).start()
        done.result()


ALONE = Peers()


def joined() -> Peers:
    """The processes that `jax.distributed.initialize` has connected."""
    from jax._src.distributed import global_state as state  # JAX has no public way to its client

    return (
        _connected(state.process_id, state.num_processes, state.client) if state.client else ALONE
    )


_connected = cache(Peers)
