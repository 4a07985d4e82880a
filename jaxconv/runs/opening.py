"""A run as a classifier at one of its checkpoints, whether it has finished or is still going."""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.errors import UserError
from jaxconv.model_files import DESCRIPTION
from jaxconv.models.calling import Variables
from jaxconv.runs import storage
from jaxconv.runs.folder import UNTRAINED


def open_checkpoint(run: Path, which: str, model: nn.Module | None) -> Classifier:
    """`which` is `best` or `latest`. Nothing is written, so a live run is not disturbed."""
    folder = run / "checkpoints"
    if not storage.saved_steps(folder):
        raise UserError(f"{run} holds no checkpoint. If it has finished, leave out --checkpoint")
    described = next(
        (x for x in (run / UNTRAINED, run / "model") if (x / DESCRIPTION).exists()), None
    )
    if not described:
        raise UserError(f"{run} has not finished: run its training command again")
    arrays, step, why = _read(folder, which)
    state = "" if (run / "summary.json").exists() else ", which has not finished,"
    note(f"Opening {run}{state} at step {step:,}: {why}")

    def saved_variables(shapes: Variables) -> dict[tuple[str, ...], Any]:
        """All but the frozen ones, which are stored with the description."""
        found = {}
        for path, _ in jax.tree.leaves_with_path(shapes):
            name = storage.name_of(path)
            if places := [x for x in (f"average:{name}", name, f"fixed:{name}") if x in arrays]:
                found[tuple(part.key for part in path)] = arrays[places[0]]
        return found

    return Classifier.open(described, model, saved_variables)


def _read(folder: Path, which: str) -> tuple[storage.Arrays, int, str]:
    """A run that is going may delete a checkpoint meanwhile, and then has a newer one."""
    faults: dict[int, UserError] = {}
    while steps := [step for step in storage.saved_steps(folder) if step not in faults]:
        step, why = steps[-1], "its latest checkpoint"
        try:
            best = storage.read_history(folder / str(step)).get("best_step")
            if which == "best" and best and best not in faults:
                step, why = best, "the best on validation"
            return storage.read(folder / str(step), {})[0], step, why
        except storage.Damaged as error:
            faults[step] = error
            if (folder / str(step)).exists():
                note(f"Passing over a checkpoint: {error}")
    raise next(iter(faults.values()))
