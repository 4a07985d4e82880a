"""Ctrl-C and SIGTERM as a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """Training was asked to stop, and has saved."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step:,}. The same command resumes.")
        self.status = 128 + number


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the signal received, or 0. A second Ctrl-C acts at once."""
    received = 0

    def remember(number: int, _: object) -> None:
        nonlocal received
        if received == number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield lambda: received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
