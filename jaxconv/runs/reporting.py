"""What a run says at its start, and shows at its end."""

from typing import Any

import jax
import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data.examples import Examples
from jaxconv.data.loader import Loader
from jaxconv.data.sampling import training_batch
from jaxconv.evaluation import report
from jaxconv.evaluation.comparison import Scores
from jaxconv.evaluation.metrics import Evaluation, headline
from jaxconv.files import read_json, replacing
from jaxconv.parallel.layout import Layout
from jaxconv.parallel.processes import is_chief
from jaxconv.planning.plan import Plan
from jaxconv.planning.updates import Optimizer
from jaxconv.runs.folder import RunFolder
from jaxconv.runs.history import History

SHOWN_AUGMENTED = 12


def announce(plan: Plan, examples: Examples, layout: Layout) -> None:
    for line in plan.network.notes:
        note(line)
    parameters = sum(x.size for x in jax.tree.leaves(plan.network.trained_shapes))
    shape = "x".join(map(str, plan.preprocessing.input_shape))
    optimizer, precision = "your own optimizer", plan.precision
    if precision != (asked := plan.settings["precision"]):
        note(f"A CPU computes in {precision}, which is faster there than {asked}")
    if isinstance(plan.optimizer, Optimizer):
        optimizer = f"{plan.optimizer.name} at {plan.optimizer.schedule.rate:g}"
        if min(plan.optimizer.schedule.drop_at, default=0) >= plan.steps:
            note(f"The run ends at step {plan.steps:,}, before the rate first drops")
    note(
        f"Training {parameters:,} parameters on {len(examples.splits['train']):,} images of "
        f"{shape} in {len(examples.classes):,} classes: {plan.steps:,} steps of {plan.batch_size}, "
        f"{optimizer}, {precision}, {layout.name} layout on {len(layout.devices)} x "
        f"{layout.devices[0].device_kind}"
    )
    changes = vars(plan.augmentation) | {"mixup": plan.mixup, "cutmix": plan.cutmix}
    note(f"Augmentation: {', '.join(name for name, x in changes.items() if np.any(x)) or 'none'}")


def write_report(
    folder: RunFolder,
    plan: Plan,
    examples: Examples,
    classifier: Classifier,
    result: Evaluation,
    source: str,
) -> None:
    """And each image's score, for `compare`."""
    if not is_chief():
        return
    metrics, images = folder.read_metrics(), examples.splits[examples.scored[0]].images
    model = "{network}, with {parameters} parameters and inputs of {input}".format(
        **classifier.summary()
    )
    trained = f"{len(examples.splits['train']):,} images of {source}, for {len(metrics):,} steps"
    facts = {"Model": model, "Started from": plan.settings["weights"], "Trained on": trained}
    title, augmented = folder.path.resolve().name, _augmented_sample(plan, examples)
    page = report.render(
        title, facts, classifier, result, images, plan.settings, metrics, augmented
    )
    with replacing(folder.report) as partial:
        partial.write_bytes(page)
    Scores.of(result, images, examples.fingerprints[examples.scored[0]]).write(folder.path)


def totals(plan: Plan, history: History, source: str) -> dict[str, Any]:
    """For the summary. The speed is said too."""
    waiting = history.waited_seconds / max(history.timed_seconds, 1e-9)
    note(f"{history.speed}, waiting for input {waiting:.0%} of the time")
    if waiting > 0.2 and history.timed_seconds > 10:
        note("To wait less, give the run more memory or cores, or --cache-dir on a fast disk")
    return {
        "data": source,
        "steps": history.step,
        "images_per_second": history.images_per_second,
        "input_wait": waiting,
        "crops": plan.crops,
    }


def print_result(folder: RunFolder) -> None:
    if is_chief():
        print(headline(read_json(folder.summary)), flush=True)


def _augmented_sample(plan: Plan, examples: Examples) -> np.ndarray:
    """In pixel levels."""
    preprocessing, train = plan.training_preprocessing, examples.splits["train"]
    indices = training_batch(0, 0, SHOWN_AUGMENTED, len(train))
    canvases = Loader(train.images, preprocessing)(indices)
    keys = jax.random.split(jax.random.key(0), SHOWN_AUGMENTED)
    inputs = np.asarray(jax.jit(plan.augmentation.of(preprocessing))(keys, canvases))
    return inputs * np.array(preprocessing.std) + np.array(preprocessing.mean)
