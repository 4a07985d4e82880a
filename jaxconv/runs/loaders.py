"""What each split's examples are loaded from."""

from functools import partial

from jaxconv.data.examples import Examples
from jaxconv.data.loader import ArrayLoader, Loader
from jaxconv.parallel.devices import scoring_precision
from jaxconv.planning.plan import Plan
from jaxconv.runs import trunks
from jaxconv.runs.folder import RunFolder
from jaxconv.runs.placement import Placement
from jaxconv.training import TrainState

Loaders = dict[str, Loader | ArrayLoader]


def open_loaders(
    plan: Plan, placement: Placement, examples: Examples, state: TrainState, folder: RunFolder
) -> Loaders:
    """Of each split's canvases, or with a frozen trunk of its outputs for train and val."""
    layout, loaders = placement.layout, Loaders()
    in_scoring = scoring_precision(plan.precision, layout.devices)
    for name, split in examples.splits.items():
        is_train = name == "train"
        preprocessing = plan.training_preprocessing if is_train else plan.preprocessing
        loaders[name] = loader = Loader(split.images, preprocessing)
        if placement.trunk and name != "test":
            compute = partial(
                trunks.outputs,
                plan.network.model,
                placement.trunk,
                layout,
                state.variables,
                loader,
                mirror=is_train and plan.augmentation.mirror,
                precision=plan.precision if is_train else in_scoring,
            )
            loaders[name] = ArrayLoader(folder.computed_once(name, compute))
    return loaders
