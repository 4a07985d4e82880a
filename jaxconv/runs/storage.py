"""One checkpoint on disk: a state's arrays by name, in orbax's format, with a checksum."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax import Array, lax
from jax.sharding import NamedSharding

from jaxconv.errors import UserError, first_line
from jaxconv.files import FORMAT_VERSION, check_version, local_path
from jaxconv.parallel.devices import is_out_of_memory
from jaxconv.parallel.layout import Tree
from jaxconv.parallel.processes import barrier
from jaxconv.training import TrainState

Arrays = dict[str, Any]


class Damaged(UserError):
    """A checkpoint cannot be read, so an earlier one may take its place."""


def save_state(folder: str | Path, state: TrainState) -> Path:
    """Write a state into `folder`/STEP, whole or not at all. Nothing is replaced or deleted.

    With several processes, each of them must call it.

    >>> tx = optax.adam(1e-3)
    >>> state = jaxconv.init_state(LeNet(), tx, jax.random.key(0), (28, 28, 1))
    >>> jaxconv.save_state("checkpoints", state).name
    '0'
    """
    if np.ndim(state.step):
        raise UserError("this state has a copy for each device: save one of them")
    path = local_path(folder).resolve() / str(int(state.step))
    if path.exists():
        raise UserError(f"{path} is already there: give another folder, or delete it")
    barrier("all have seen that the step is new")
    arrays = by_name(jax.tree.map(jnp.asarray, state))
    with saving_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler(**handlers())) as checkpointer:
            checkpointer.save(path, args=items(arrays, int(inspect(arrays)[1]), {}))
    return path


def restore_state(folder: str | Path, like: TrainState, step: int | None = None) -> TrainState:
    """The latest state in `folder`, or that of `step`, whichever devices and layout saved it.

    `like` is a state for the same model and optimizer, and the result is placed as it is.

    >>> like = jaxconv.init_state(LeNet(), optax.adam(1e-3), jax.random.key(0), (28, 28, 1))
    >>> saved = jaxconv.save_state("states", like.replace(step=7))
    >>> [int(jaxconv.restore_state(path, like).step) for path in ("states", saved)]
    [7, 7]
    """
    if (folder := local_path(folder)).name.isdecimal() and (folder / "state").exists():
        folder, step = folder.parent, int(folder.name) if step is None else step
    steps = saved_steps(folder)
    if not steps or step not in (None, *steps):
        wanted = "" if step is None else f" of step {step}"
        raise UserError(f"{folder} holds no checkpoint{wanted}")
    path = folder / str(steps[-1] if step is None else int(step))
    like = jax.tree.map(lambda x: x if hasattr(x, "shape") else jnp.asarray(x), like)
    return state_from(read(path, by_name(like))[0], like, path)


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def by_name(tree: Tree) -> Arrays:
    """Flat, so that the stored form does not depend on optax's container types."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.size:  # orbax refuses empty arrays
            named[name_of(path)] = _key_data(leaf) if _is_key(leaf) else leaf
    return named


def state_from(arrays: Arrays, like: TrainState, source: Path) -> TrainState:
    wanted = by_name(like)
    for name in wanted | arrays:
        has, needs = (x[name].shape if name in x else "nothing" for x in (arrays, wanted))
        if has != needs:
            raise UserError(
                f"{source} is of another model or optimizer: for {name} it has {has}, "
                f"and this state needs {needs}"
            )

    def restored(path: tuple, leaf: Any) -> Array:
        if not leaf.size:
            return jnp.zeros(leaf.shape, leaf.dtype)
        array = jnp.asarray(arrays[name_of(path)])
        return jax.random.wrap_key_data(array) if _is_key(leaf) else array

    return jax.tree.map_with_path(restored, like)  # type: ignore[no-any-return]


def handlers() -> dict[str, Any]:
    return {
        "state": ocp.PyTreeCheckpointHandler(use_compression=False),
        "history": ocp.JsonCheckpointHandler(),
    }


def items(arrays: Arrays, checksum: int, history: dict[str, Any]) -> Any:
    facts = {"format_version": FORMAT_VERSION, "checksum": checksum, **history}
    return ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), history=ocp.args.JsonSave(facts))


def read_history(path: Path) -> dict[str, Any]:
    with _reading(path):
        history = dict(handlers()["history"].restore(epath.Path(path.resolve() / "history")))
    check_version(history.pop("format_version", 1), path)
    return history


def read(path: Path, like: Mapping[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """All the arrays, and the history. Those in `like` that are on a mesh go to that mesh."""

    def target(name: str, stored: Any) -> Any:
        sharding = getattr(like.get(name), "sharding", None)
        if isinstance(sharding, NamedSharding) and like[name].shape == stored.shape:
            return ocp.ArrayRestoreArgs(sharding=sharding)
        return ocp.RestoreArgs(restore_type=np.ndarray)

    history, handler = read_history(path), handlers()["state"]
    with _reading(path):
        folder = epath.Path(path.resolve() / "state")
        targets = {name: target(name, x) for name, x in handler.metadata(folder).tree.items()}
        arrays = handler.restore(folder, args=ocp.args.PyTreeRestore(restore_args=targets))
        if history.pop("checksum") != int(inspect(arrays)[1]):
            raise ValueError("its checksum is wrong")
    return arrays, history


@contextmanager
def saving_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tensorstore reports a full disk as ValueError
        cause = "the disk is full" if "No space left" in str(error) else first_line(error)
        raise OSError(f"{folder}: cannot save a checkpoint ({cause})") from error


def compile_saving(like: Arrays) -> None:
    for function in (inspect, copy):
        function.lower(like).compile()


@jax.jit
def copy(arrays: Arrays) -> Arrays:
    return jax.tree.map(jnp.copy, arrays)  # type: ignore[no-any-return]


@jax.jit
def inspect(arrays: Arrays) -> tuple[Array, Array]:
    """Whether all weights are finite, and the sum of all arrays' bits, which no layout changes."""

    def of_array(name: str, x: Array) -> tuple[Array, Array]:
        # An optimizer may hold infinity on purpose, as the best loss so far.
        is_fine = jnp.isfinite(x) | name.startswith("opt_state")
        bits = x.view(f"uint{8 * x.itemsize}").astype(jnp.uint32)
        # As two reductions, XLA on CPU would first store both operands whole.
        return lax.reduce(
            (is_fine, bits),
            (True, jnp.uint32(0)),
            lambda a, b: (a[0] & b[0], a[1] + b[1]),
            range(x.ndim),
        )

    finite, sums = zip(*(of_array(name, x) for name, x in arrays.items()), strict=True)
    return jnp.array(finite).all(), jnp.array(sums).sum(dtype=jnp.uint32)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, jax.errors.JaxRuntimeError):
            raise  # the machine's trouble, not the checkpoint's
        raise Damaged(f"the checkpoint {path} is damaged ({first_line(error)})") from error


def name_of(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=":").replace("/", "|")


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _key_data(key: Any) -> Any:
    if isinstance(key, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, key).update(sharding=key.sharding)
    return jax.random.key_data(key)
