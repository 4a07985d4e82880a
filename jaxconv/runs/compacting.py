"""A finished run with frozen layers takes little more room than its model."""

import shutil
from dataclasses import asdict, replace

import jax.numpy as jnp

from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.files import read_json, write_json
from jaxconv.model_files import WEIGHTS
from jaxconv.parallel.layout import Layout
from jaxconv.parallel.processes import is_chief
from jaxconv.planning.plan import Plan
from jaxconv.runs.folder import RunFolder
from jaxconv.runs.history import History
from jaxconv.runs.step import first_state
from jaxconv.runs.storage import saved_steps
from jaxconv.training import TrainState

CHECKPOINTS_SHARE = 0.25
"""Of the model's size: what the checkpoints may take. They never hold the frozen weights."""
SMALL_BYTES = 5 * 10**6
"""They may take this much in any case."""


def compact(folder: RunFolder, plan: Plan, history: History) -> None:
    """If the checkpoints are too large, only the counters of the last one are kept."""
    if not (plan.network.frozen_variables and is_chief()):
        return
    size = sum(path.stat().st_size for path in folder.checkpoints.rglob("*") if path.is_file())
    if size <= max(CHECKPOINTS_SHARE * (folder.model / WEIGHTS).stat().st_size, SMALL_BYTES):
        return
    note(f"Deleting the checkpoints, {size / 10**6:,.0f} MB. More steps would start from the model")
    write_json(folder.last_history, asdict(history))
    # Renamed first, so that a kill leaves no half of a checkpoint to be resumed.
    doomed = folder.checkpoints / ".deleting"
    for step in saved_steps(folder.checkpoints):
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree((folder.checkpoints / str(step)).rename(doomed))


def state_from_model(folder: RunFolder, plan: Plan, layout: Layout) -> tuple[TrainState, History]:
    """To extend a run that was compacted."""
    history = History(**read_json(folder.last_history))
    note("The finished run kept no optimizer state, so it goes on from its model with a new one")
    variables = Classifier.open(folder.model, plan.network.model).variables
    state = first_state(replace(plan, network=replace(plan.network, variables=variables)), layout)
    # With early stopping the model is the best so far. Any other best checkpoint is gone.
    if history.best_step and (plan.early_stopping or history.best_step == history.step):
        history.best_step = history.step
    else:
        history.best_step = None
    return state.replace(step=layout.place(jnp.int32(history.step))), history
