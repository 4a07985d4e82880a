"""Orbax checkpoints: the latest two and the best, each verified when it is read."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax import Array, lax

from jaxconv.console import note
from jaxconv.errors import UserError
from jaxconv.files import sync
from jaxconv.parallel.devices import is_out_of_memory
from jaxconv.parallel.processes import barrier, is_chief
from jaxconv.training.history import History
from jaxconv.training.step import State


@dataclass
class _Keep:
    """The latest two, and the best as each of those two knew it, since either may be resumed."""

    best: tuple[int | None, int | None] = (None, None)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in (*sorted(steps)[-2:], *self.best) for step in steps]


class Checkpoints:
    """A copy of the state is written in the background, one at a time, while the steps go on."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.keep = folder, _Keep()
        self.writer = ThreadPoolExecutor(1, "jaxconv-save")
        self.saves: deque[Future] = deque()
        self.failed = False
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self.keep,
            enable_async_checkpointing=jax.process_count() > 1,
            cleanup_tmp_directories=True,
        )
        handlers = {
            "state": ocp.PyTreeCheckpointHandler(use_compression=False),
            "history": ocp.JsonCheckpointHandler(),
        }
        with self._writing():
            self.manager = ocp.CheckpointManager(
                folder.resolve(), options=options, item_handlers=handlers
            )

    def save(self, state: State, history: History, log: Path, required: bool = True) -> None:
        """`log` reaches the disk first, since the history counts its bytes.

        If an earlier save is still under way, one that is not `required` does not wait for it. It
        is left out, or if it is the best so far, it takes the place of any that has yet to begin.
        """
        self.check()
        if required or jax.process_count() > 1:  # processes could not agree on what to leave out
            self.wait()
        elif self.saves and history.best_step != history.step:
            return
        elif len(self.saves) > 1 and self.saves[-1].cancel():
            self.saves.pop()
        finite, checksum = jax.device_get(_inspect(state))
        if not finite:
            self.wait()
            raise diverged("a weight", history.step)
        # The next step overwrites the state.
        write = partial(self._write, _copy(state), replace(history), int(checksum), log)
        if jax.process_count() > 1:
            write()  # orbax begins with collectives, which no other thread may come between
            self.saves.append(self.writer.submit(self._finish))
        else:
            self.saves.append(self.writer.submit(write))

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        while self.saves and self.saves[0].done():
            self.saves.popleft().result()

    def wait(self) -> None:
        while self.saves:
            self.saves.popleft().result()

    def close(self) -> None:
        """Let the save that is under way end, before the folder is given up."""
        self.writer.shutdown()

    def _write(self, state: State, history: History, checksum: int, log: Path) -> None:
        if self.failed:  # later ones could push the last good checkpoint out
            return
        self.keep.best = self.keep.best[1], history.best_step
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(_by_name(state)),
            history=ocp.args.JsonSave({"checksum": checksum, **asdict(history)}),
        )
        with self._writing():
            if is_chief():
                sync(log)
            if not self.manager.save(history.step, args=items, force=True):
                raise OSError(f"step {history.step} was not written")

    def _finish(self) -> None:
        with self._writing():
            self.manager.wait_until_finished()

    def restore(self, step: int, like: State) -> tuple[State, History]:
        """Into the shardings of `like`, whichever layout saved it."""
        named = _by_name(like)
        placement = ocp.checkpoint_utils.construct_restore_args(named)
        items = ocp.args.Composite(
            state=ocp.args.PyTreeRestore(named, restore_args=placement),
            history=ocp.args.JsonRestore(),
        )
        try:
            stored = self.manager.restore(step, args=items)
            state = jax.tree.unflatten(jax.tree.structure(like), [stored.state[k] for k in named])
            if stored.history.pop("checksum") != int(_inspect(state)[1]):
                raise ValueError("its checksum is wrong")
            return state, History(**stored.history)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, jax.errors.JaxRuntimeError):
                raise  # the machine's trouble, not the checkpoint's
            cause = str(error).strip().partition("\n")[0][:120]
            raise UserError(
                f"the checkpoint {self.folder / str(step)} is damaged ({cause})"
            ) from error

    def restore_latest(self, like: State) -> tuple[State, History] | None:
        damaged: dict[int, UserError] = {}
        for step in sorted(self.manager.all_steps(), reverse=True):
            try:
                state, history = self.restore(step, like)
            except UserError as error:
                damaged[step] = error
                continue
            for later, fault in damaged.items():
                note(f"Going back to step {step:,}: {fault}")
                if is_chief():  # set aside, in case it was only the reading that failed
                    (self.folder / str(later)).rename(
                        self.folder / f".damaged-{later}-{time.time_ns()}"
                    )
            if damaged:
                barrier("damaged checkpoints are set aside")
                self.manager.reload()
            self.keep.best = None, history.best_step
            return state, history
        if damaged:
            fault = damaged[max(damaged)]
            raise UserError(f"{fault}, and none before it opens: restore a backup, or start anew")
        return None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # tensorstore reports a full disk as ValueError
            self.failed = True
            full = "No space left" in str(error)
            cause = "the disk is full" if full else str(error).strip().partition("\n")[0][:200]
            raise OSError(f"{self.folder}: cannot save a checkpoint ({cause})") from error


def compile_saving(like: State) -> None:
    for function in (_inspect, _copy):
        function.lower(like).compile()


def diverged(what: str, step: int) -> UserError:
    return UserError(
        f"{what} is not finite at step {step}, and nothing was saved from there on. "
        "Start a new run with a lower --lr, or with --clip"
    )


def _by_name(state: State) -> dict[str, Any]:
    """Flat, so that the stored form does not depend on optax's container types."""
    leaves = jax.tree.leaves_with_path(state)
    names = (jax.tree_util.keystr(path, simple=True, separator=":") for path, _ in leaves)
    return {name.replace("/", "|"): leaf for name, (_, leaf) in zip(names, leaves, strict=True)}


@jax.jit
def _copy(state: State) -> State:
    return jax.tree.map(jnp.copy, state)  # type: ignore[no-any-return]


@jax.jit
def _inspect(state: State) -> tuple[Array, Array]:
    """Whether all values are finite, and the sum of their bits, which no layout changes."""

    def of_leaf(x: Array) -> tuple[Array, Array]:
        # As two reductions, XLA on CPU would first store both operands whole.
        operands = jnp.isfinite(x), x.view(f"uint{8 * x.itemsize}").astype(jnp.uint32)
        return lax.reduce(
            operands, (True, jnp.uint32(0)), lambda a, b: (a[0] & b[0], a[1] + b[1]), range(x.ndim)
        )

    finite, bits = zip(*map(of_leaf, jax.tree.leaves(state)), strict=True)
    return jnp.array(finite).all(), jnp.array(bits).sum()
