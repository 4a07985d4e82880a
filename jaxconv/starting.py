"""What a run starts from: the model and weights that were named, or those chosen for the data."""

from pathlib import Path

import flax.linen as nn

from jaxconv import interop, models
from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data import Dataset
from jaxconv.errors import UserError
from jaxconv.files import local_path
from jaxconv.loading import load
from jaxconv.models import ConvNet
from jaxconv.models.calling import Variables, check_module, has_own_code
from jaxconv.models.description import describe
from jaxconv.parallel.peers import joined
from jaxconv.planning import defaults
from jaxconv.planning.config import TrainConfig
from jaxconv.planning.facts import Facts
from jaxconv.planning.network import Start
from jaxconv.planning.transfer import check_same_weights

Model = nn.Module | str | Classifier | None


def default_model(
    dataset: Dataset, config: TrainConfig, out: str | Path | None
) -> tuple[Model, TrainConfig]:
    """A model, or None with weights among the settings. A run keeps what it began with."""
    from jaxconv.runs.folder import RunFolder

    stored = RunFolder(local_path(out)).stored if out else None
    if stored and "weights" in stored.get("recipe", ()):
        return None, config.with_defaults(**stored["recipe"])
    smallcnn = models.SmallCNN(len(dataset.classes))
    was_smallcnn = stored and stored["network"] == describe(smallcnn)
    if config.solver and not was_smallcnn and (net := interop.caffe.solver_network(config.solver)):
        note(f"Model: the net of {config.solver}, from scratch")
        return net[0], config.with_defaults(normalize=net[1])
    if stored or config.solver:
        note("Model: smallcnn")
        return smallcnn, config
    choice = defaults.choose_model(Facts.from_sample(dataset, config.bands, joined()), config)
    note(choice.explanation)
    return choice.model, config.with_defaults(**choice.recipe)


def with_solver(config: TrainConfig, model: nn.Module) -> TrainConfig:
    """A solver was asked for, so it wins over a recipe. Settings that are given win over it."""
    if not config.solver:
        return config
    table = model if isinstance(model, ConvNet) else None
    settings, given = interop.caffe.solver_settings(config.solver, table), config.given()
    for name in {"lr_mult", "decay_mult"} & set(settings) & set(given):
        given[name] = settings[name] + given[name]  # of rules, the last one wins
    return TrainConfig(**given).with_defaults(**settings).with_defaults(**config.values())


def starting_point(model: Model, config: TrainConfig, variables: Variables | None) -> Start:
    network, weights = models.by_name(model) if isinstance(model, str) else model, config.weights
    sources = [isinstance(network, Classifier), bool(weights), variables is not None]
    if sources.count(True) > 1 or (network is None and not weights):
        raise UserError("give a model, and at most one of a Classifier, `weights` and `variables`")
    if isinstance(network, Classifier):
        source = network
    elif weights:
        is_needed = weights.lower().endswith(".caffemodel") or (network and has_own_code(network))
        try:
            source = load(weights, network if is_needed else None)
        except UserError as error:
            if weights != defaults.WEIGHTS or "weights" in config.given():
                raise
            raise UserError(
                f"{error}\nThe default weights need the network once. To train from scratch "
                "without them, pass --model smallcnn"
            ) from error
        if isinstance(network, ConvNet) and isinstance(source.model, ConvNet):
            check_same_weights(network, source, weights)
        elif network not in (None, source.model):
            raise UserError(f"{weights} brings its own network: leave out the model")
    else:
        assert network is not None
        check_module(network)
        return Start(network, variables=variables)
    if type(source) is not Classifier:
        raise UserError("trees cannot be fine-tuned: give the network that they were grown on")
    return Start(source.model, source)
