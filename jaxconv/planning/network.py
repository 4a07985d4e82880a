"""The network that a run trains: where its weights come from, and which of them are frozen."""

import glob
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxconv import training
from jaxconv.classifier import Classifier
from jaxconv.data import Dataset
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.record import TrainingRecord
from jaxconv.errors import UserError, flag
from jaxconv.models import ConvNet, table
from jaxconv.models.calling import (
    Variables,
    abstract_variables,
    check_shapes,
    check_width,
    has_mode,
)
from jaxconv.models.layers import Dropout, Layer, Shape, Trainable
from jaxconv.models.table import is_built_in
from jaxconv.parallel.layout import Tree
from jaxconv.planning import transfer
from jaxconv.planning.choices import Choices


@dataclass(frozen=True, eq=False)
class Start:
    """What a user gave to start from: a model, perhaps with a classifier's or other weights."""

    model: nn.Module
    source: Classifier | None = None
    variables: Variables | None = None

    def naming(self, dataset: Dataset, begun_with: list[str] | None) -> Dataset:
        """Numbered classes get the names of imported weights that have as many, and keep its head.

        A run that was `begun_with` the numbers goes on with them.
        """
        source, numbers = self.source, list(dataset.classes)
        if (
            source
            and source.numbered
            and len(source.classes) == len(numbers)
            and begun_with != numbers
        ):
            return dataset.named_by_place(source.classes)
        return dataset

    @property
    def trained_on(self) -> TrainingRecord:
        return self.source.trained_on if self.source else TrainingRecord()


@dataclass(frozen=True)
class Trunk:
    """The leading layers that neither learn nor draw random numbers, and their output's shape."""

    length: int
    shape: Shape

    def bytes_for(self, images: int) -> int:
        """Of the outputs for each image and its mirror image."""
        return 2 * 4 * images * prod(self.shape)


@dataclass(frozen=True, eq=False)
class Network:
    """The model, fitted to the data.

    Attributes:
        variables: those that do not start from the seed.
        shapes: of all the parameters.
        new_layers: the layers of a pretrained model that start anew.
        lr_mult: each parameter's rate multiplier.
        notes: what the user should be told of the fitting.
    """

    model: nn.Module
    classes: int
    variables: Variables | None
    shapes: Tree
    new_layers: list[str]
    lr_mult: Tree
    trunk: Trunk | None
    notes: list[str]

    @property
    def frozen(self) -> list[str]:
        """A pattern for each parameter whose rate is zero."""
        rates = flatten_dict(self.lr_mult)
        return [glob.escape("/".join(path)) for path, rate in rates.items() if not rate]

    @cached_property
    def frozen_variables(self) -> Variables:
        """The given parameters that stay as they are, which no checkpoint need hold."""
        rates, given = flatten_dict(self.lr_mult), (self.variables or {}).get("params", {})
        frozen = {
            path: np.asarray(x, np.float32)
            for path, x in flatten_dict(given).items()
            if not rates[path]
        }
        return {"params": unflatten_dict(frozen)} if frozen else {}

    @property
    def trained_shapes(self) -> Tree:
        rates = flatten_dict(self.lr_mult)
        return unflatten_dict({k: x for k, x in flatten_dict(self.shapes).items() if rates[k]})


def plan_network(
    choose: Choices, start: Start, preprocessing: Preprocessing, classes: list[str], has_rates: bool
) -> Network:
    """Without `has_rates` the optimizer is the user's own, to which `--lr-mult` cannot apply."""
    model, source, shape = start.model, start.source, preprocessing.input_shape
    variables, new_layers, notes = start.variables, list[str](), list[str]()
    if source:
        model, variables, new_layers, notes = transfer.adapted(source, classes, preprocessing)
    elif isinstance(model, ConvNet):
        model = model.with_classes(len(classes))
    expected = abstract_variables(model, shape)
    check_shapes(variables or {}, expected, "`variables`", whole=False)
    check_width(model, shape, len(classes))
    if not has_mode(model):
        notes.append(f"{type(model).__name__} has no `train` argument, so is never told the mode")

    rate_rules = [
        (glob.escape(head), choose("head_lr_mult") if has_rates else 1) for head in new_layers
    ]
    rate_rules += multiplier_rules(choose, "lr_mult") if has_rates else []
    rate_rules += [(pattern, 0.0) for pattern in choose("freeze") or ()]
    rates = training.multipliers(model, expected["params"], "lr_mult", rate_rules)
    learning = {path[0] for path, rate in flatten_dict(rates).items() if rate}
    if not learning:
        raise UserError("every layer is frozen, so there is nothing to train")
    if source:
        notes += transfer.notes_on_idle_bands(source, preprocessing.canvas.bands, learning)
    trunk = _trunk(model, shape, learning) if isinstance(model, ConvNet) else None
    return Network(
        model, len(classes), variables, expected["params"], new_layers, rates, trunk, notes
    )


def multiplier_rules(choose: Choices, name: str) -> list[tuple[str, float]]:
    """From PATTERN=NUMBER."""
    rules = []
    for rule in choose(name) or ():
        pattern, _, number = rule.rpartition("=")
        try:
            if not 0 <= (factor := float(number)) < inf:
                raise ValueError
        except ValueError:
            raise UserError(f"{flag(name)} {rule}: expected PATTERN=NUMBER, as in fc8=10") from None
        rules.append((pattern, factor))
    return rules


def _trunk(model: ConvNet, shape: Shape, learning: set[str]) -> Trunk | None:
    def changes(layer: Layer) -> bool:
        """A layer of the user's own may draw random numbers."""
        is_random = isinstance(layer, Dropout) or not is_built_in(layer)
        learns = isinstance(layer, Trainable) and layer.name in learning
        return learns or is_random or bool(getattr(layer, "loss_weight", 0))

    layers = model.layers
    length = next(i for i, x in enumerate(layers) if any(map(changes, table.flatten((x,)))))
    if not any(isinstance(layer, Trainable) for layer in table.flatten(layers[:length])):
        return None
    output = table.output_shape(layers[:length], shape)
    return Trunk(length, output if len(output) == 3 else (1, 1, *output))  # a network takes maps
