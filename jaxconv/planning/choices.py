"""How a plan reads a request, so that every setting is either obeyed or refused."""

from typing import Any

from jaxconv.errors import UserError, flag
from jaxconv.planning.config import DEFAULTS, TrainConfig

READ_BEFORE_PLANNING = (
    *("weights", "solver", "bands", "devices", "coordinator", "processes", "process_id"),
    *("file_column", "label_column", "split_column", "group_column", "image_folder"),
    "overwrite",
)
_NEEDS = {
    "gamma": "--schedule step, plateau, exp or inv",
    "momentum": "another --optimizer than rmsprop",
    "momentum2": "--optimizer adam or rmsprop",
    "delta": "--optimizer adam, rmsprop or adadelta",
    "power": "--schedule inv or poly",
    "drop_every": "--schedule step, without --drop-at",
    "drop_at": "--schedule step",
    "patience": "--schedule plateau",
    "max_drops": "--schedule plateau",
    "head_lr_mult": "a new last layer on pretrained weights",
    "decay_mult": "a --weight-decay or --l1 above 0",
    "holdout": "data without a val split, and no --folds",
    "validate_every": "validation data: give --holdout or --val",
    "shift": "a run without --scale-jitter",
}


class Choices:
    """`choose(name, default)` gives the setting if it is set, and else its default.

    Attributes:
        made: each setting that has been read, with the value that it got.
    """

    def __init__(self, config: TrainConfig) -> None:
        self.config, self.needs = config, dict(_NEEDS)
        self.made = {name: getattr(config, name) for name in READ_BEFORE_PLANNING}

    def __call__(self, name: str, default: Any = None) -> Any:
        candidates = getattr(self.config, name), default, DEFAULTS[name]
        self.made[name] = next((value for value in candidates if value is not None), None)
        return self.made[name]

    def refuse_unread(self) -> None:
        for name, value in self.config.given().items():
            if name not in self.made and value != ():
                raise UserError(f"{flag(name)} would have no effect: it needs {self.needs[name]}")
