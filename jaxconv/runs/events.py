"""TensorBoard's event files."""

import sys
import time
from collections.abc import Iterable
from math import ceil
from pathlib import Path
from typing import Any

MOST_POINTS = 2000
"""Of a run's training steps. Writing one takes as long as a small net's step on a GPU."""


class EventFile:
    """One for each start. It tells TensorBoard to drop what earlier ones have after `start`."""

    def __init__(self, folder: Path, start: int, steps: int) -> None:
        _import_without_pytorch()
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        folder.mkdir(exist_ok=True)
        self.event, self.stride = Event, ceil(steps / MOST_POINTS)
        self.writer = EventsWriter(str(folder.resolve() / "events"), f".{time.time_ns()}")
        restart = SessionLog(status=SessionLog.START)
        self.writer.write_event(Event(wall_time=time.time(), step=start + 1, session_log=restart))

    def write(self, rows: Iterable[dict[str, Any]]) -> None:
        for row in rows:
            if row["step"] % self.stride == 0 or "val_loss" in row:
                event = self.event(wall_time=time.time(), step=row["step"])
                for name, value in row.items():
                    if name != "step":
                        event.summary.value.add(tag=name, simple_value=value)
                self.writer.write_event(event)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


def _import_without_pytorch() -> None:
    """For one type annotation tensorboardX would load PyTorch, with its own CUDA libraries."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import tensorboardX  # noqa: F401
        finally:
            del sys.modules["torch"]
