"""A user's own code, called after every step."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv.errors import UserError
from jaxconv.parallel import processes
from jaxconv.runs.history import History
from jaxconv.training import TrainState

Callback = Callable[[TrainState, dict[str, float]], Any]
"""Given the state and its row of metrics. It may give True to end the run, or a changed state."""


def with_state(callbacks: Sequence[Callback]) -> list[Any]:
    stateful = [callback for callback in callbacks if hasattr(callback, "state_dict")]
    if lacking := [type(x).__name__ for x in stateful if not hasattr(x, "load_state_dict")]:
        raise UserError(f"{lacking[0]} has a state_dict, so to be resumed it needs load_state_dict")
    return stateful


class Callbacks:
    """Those with `state_dict` and `load_state_dict` go into each checkpoint, and resume with it."""

    def __init__(self, callbacks: Sequence[Callback], history: History) -> None:
        self.callbacks = list(callbacks)
        self.stateful = with_state(callbacks)
        for callback, saved in zip(self.stateful, history.callbacks, strict=False):
            callback.load_state_dict(saved)
        self.states()  # a state that cannot be saved is refused before the first step

    def __bool__(self) -> bool:
        return bool(self.callbacks)

    def __call__(self, state: TrainState, row: dict[str, float]) -> tuple[TrainState, bool]:
        """The state to go on with, and whether any callback of any process has asked to stop."""
        stops = False
        for callback in self.callbacks:
            answer = callback(state, dict(row))
            if isinstance(answer, TrainState):
                # Copies, since a step cannot overwrite an array that its state holds twice.
                state = jax.tree.map(
                    lambda new, old: new if new is old else jnp.array(new, old.dtype), answer, state
                )
            # Only a real True counts: `file.write`, in a lambda, gives a number.
            elif answer is True or getattr(answer, "dtype", None) == "bool":
                stops |= bool(answer)
        return state, bool(processes.largest(stops))

    def states(self) -> list[Any]:
        """Copies, since a checkpoint is written while the run goes on."""
        try:
            return json.loads(json.dumps([x.state_dict() for x in self.stateful]))  # type: ignore[no-any-return]
        except TypeError as error:
            raise UserError(f"a callback's state_dict must be plain JSON: {error}") from error
