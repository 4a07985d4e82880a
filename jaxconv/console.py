"""Notes and progress, on standard error: a bar in a terminal or notebook, plain lines in a pipe."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

SECONDS_BETWEEN_LINES = 10
SLOW_SECONDS = 1.0
COMPILER_THREADS = "jaxconv-compile"  # how a command knows that they are at work
_has_lone_bar = ContextVar("has_lone_bar", default=False)
quiet = False
"""Set in every process of a run but the first."""


def printable(text: object) -> str:
    """Without control characters, which a terminal would obey, or bytes that are not text."""
    return re.sub(r"[\0-\t\v-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", str(text))


def note(message: str) -> None:
    if not quiet:
        try:
            print(printable(message), file=sys.stderr, flush=True)
        except BrokenPipeError:  # nobody reads the notes any more, which must not end the work
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


@contextmanager
def if_slow(activity: str) -> Iterator[None]:
    """Says what is going on, if it is not over in a moment."""
    timer = threading.Timer(SLOW_SECONDS, note, [activity])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def progress(
    title: str, total: int, start: int = 0, is_alone: bool = False
) -> Iterator[Callable[..., None]]:
    """Yields `update(done, detail="")`. If it `is_alone`, no other shows within it."""
    if _has_lone_bar.get():
        yield lambda *_: None
        return
    console = Console(stderr=True)
    live = (console.is_terminal or console.is_jupyter) and not quiet
    columns = TextColumn(title), BarColumn(20), TextColumn("{task.description}", markup=False)
    with (
        Progress(*columns, console=console, transient=True, disable=not live) as bar,
        ExitStack() as stack,
    ):
        if is_alone:
            stack.callback(_has_lone_bar.reset, _has_lone_bar.set(True))
        task = bar.add_task("", total=total, completed=start)
        first: tuple[float, int] | None = None
        shown = time.monotonic()

        def update(done: int, detail: str = "") -> None:
            nonlocal first, shown
            now = time.monotonic()
            first = first or (now, done)  # the first piece of work includes compiling
            if now - shown < (0.1 if live else SECONDS_BETWEEN_LINES):
                return
            shown, parts = now, [f"{done:,}/{total:,}", detail]
            if done > first[1]:
                left = (total - done) * (now - first[0]) / (done - first[1])
                parts.append(f"{timedelta(seconds=round(left))} left")
            text = "  ".join(filter(None, parts))
            bar.update(task, completed=done, description=text)
            if not live:
                note(f"{title} {text}")

        yield update
