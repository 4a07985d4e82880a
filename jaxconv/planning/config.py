"""What was asked for. A setting is given, or it is None and `make_plan` chooses it."""

from dataclasses import dataclass, field, fields, replace
from math import inf
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import numpy as np
import tyro

from jaxconv.data.cache import as_bytes
from jaxconv.data.canvas import Fit, as_size
from jaxconv.data.groups import Grouping
from jaxconv.errors import UserError, flag
from jaxconv.parallel import LayoutName
from jaxconv.table_options import TableOptions

Size = Annotated[Any, tyro.conf.arg(constructor=str, metavar="N|HxW")]
"""A side, "HxW" or (height, width); kept as the last."""
Schedule = Literal["cosine", "constant", "step", "plateau", "inv", "poly", "exp"]


def unset(default: object = None, rule: str = "") -> Any:
    """A field with the value that stands in for it, or in words the `rule` that chooses one."""
    return field(default=None, metadata={"default": default, "rule": rule})


@dataclass(frozen=True)
class CommonConfig:
    """Training. What is not set is chosen to suit the model and the data."""

    epochs: float | None = unset(rule="3 to 20; 5 to 30 with --weights; 10 to 100 with --model")
    """Passes over the training images."""
    steps: int | None = None
    """Updates, instead of epochs."""
    batch_size: int | None = unset(rule="32; 64 from 10,000 images; 128 from 100,000")
    """Images per update, over all devices."""
    lr: float | None = unset(
        rule="2e-4 to 5e-4; 0.001 with --weights; with --model 0.003 for Adam, 0.01 for SGD"
    )
    """The highest learning rate."""
    image_size: Size = unset(rule="64 to 224; with --model its own, or the images' if smaller")
    """The network's input."""
    bands: str | None = unset(rule="all")
    """Bands to read, counted from 0, and to compute: red=3,green=2,blue=1,nir=7,ndvi."""
    weights: str | None = None
    """Fine-tune: hf:timm/vgg16.tv_in1k, a run, or a weights file."""
    freeze: tuple[str, ...] | None = unset(rule="the early stages of the default weights")
    """Layers to keep as they are, by name pattern: 'conv*'."""
    early_stopping: int | None = None
    """Stop after this many validations with no gain, and keep the best."""
    skip_unreadable: bool | None = unset(False)
    """Leave out files that cannot be read."""
    seed: int | None = unset(0)
    parallel: LayoutName | None = unset(rule="data; on several GPUs the one that sends least")
    """How the work is spread over devices."""
    devices: int | None = unset(rule="all")
    """How many. Without accelerators, CPU devices are made."""


@dataclass(frozen=True)
class TrainConfig(CommonConfig, TableOptions):
    """Training. What is not set is chosen to suit the model and the data.

    >>> TrainConfig(lr=0.1).with_defaults(lr=0.01, epochs=90).values()
    {'epochs': 90, 'lr': 0.1}
    """

    optimizer: Literal["sgd", "nesterov", "adam", "rmsprop", "adadelta"] | None = unset(
        rule="adam with batch or layer norm or a module of your own, else sgd"
    )
    """Momentum is Caffe's: the rate is applied before it."""
    momentum: float | None = unset(0.9)
    """Also Adam's beta 1, and AdaDelta's decay."""
    momentum2: float | None = unset(0.999)
    """The decay of the squared gradients, in Adam and RMSProp."""
    delta: float | None = unset(rule="1e-8")
    """Added to the divisor in Adam, RMSProp and AdaDelta, where Caffe adds it."""
    weight_decay: float | None = unset(rule="1e-5 for Adam, 5e-4 for SGD")
    """Times each weight, added to its gradient."""
    l1: float | None = unset(0.0)
    """Times each weight's sign, added to its gradient."""
    clip: float | None = unset(rule="0 for Adam, 5 for SGD")
    """The largest global norm of the gradient; 0 for no limit."""
    accumulate: int | None = unset(1)
    """Compute each batch in this many parts, to save memory."""
    label_smoothing: float | None = unset(0.0)
    """The default weights are tuned with 0.1."""
    class_weights: str | None = None
    """`balanced`, or weights by name: cat=1,dog=3."""
    lr_mult: tuple[str, ...] | None = None
    """Rate multipliers by name pattern: 'fc8=10' '*/bias=2'."""
    head_lr_mult: float | None = unset(10.0)
    """The rate multiplier of a new last layer on pretrained weights; 6 to 15 on the default."""
    decay_mult: tuple[str, ...] | None = None
    """Decay multipliers by name pattern: '*/bias=0'."""
    ema: float | None = unset(0.0)
    """The decay of a moving average of the weights, such as 0.999, which is scored and saved."""
    solver: str | None = None
    """A Caffe solver.prototxt, for the settings that are not given."""

    schedule: Schedule | None = unset(rule="cosine, or the one that the flags below belong to")
    """How the rate falls."""
    warmup_steps: int | None = unset(rule="5% of a cosine run, else 0")
    """A linear rise at the start."""
    gamma: float | None = unset(0.1)
    """The factor of a drop (step, plateau, exp), or inv's coefficient."""
    power: float | None = unset(1.0)
    """The exponent of inv and poly."""
    drop_every: int | None = unset(rule="a third of the run")
    """Steps between the drops of `step`."""
    drop_at: tuple[int, ...] | None = None
    """The steps of the drops, instead."""
    patience: int | None = unset(3)
    """Validations with no gain before `plateau` drops the rate."""
    max_drops: int | None = unset(3)
    """How often `plateau` drops it."""

    holdout: float | None = unset(0.1)
    """The share of train that becomes validation data where there is none."""
    folds: int | None = None
    """Cross-validate on the training images with this many folds."""
    fold: int | None = None
    """Train only this fold, from 1."""
    group_pattern: str | None = None
    """Files in whose names this regular expression matches the same are a group: '(.*)_'."""
    group_blocks: float | None = None
    """The tiles in a square of ground, so many metres a side, are a group."""
    allow_overlap: bool | None = unset(False)
    """Let georeferenced tiles be scored although they overlap training tiles."""
    validate_every: int | None = unset(rule="about 20 times; each epoch if choices depend on it")
    """In steps."""
    crops: int | None = unset(1)
    """For the final score: the centre crop (1), or ten crops (10)."""

    resize: Size = unset(rule="8/7 of the input for photos, else the input's")
    """The size from which the input is cropped."""
    fit: Fit | None = unset(rule="crop, or as the weights")
    """Scale other shapes to it and cut them; stretch them; or only cut them."""
    normalize: Literal["standard", "mean-image", "unit", "none", "weights"] | None = unset(
        rule="standard, or weights"
    )
    """By each band's mean and deviation; minus the mean image; over 256; not; as the weights."""
    augment: bool | None = unset(rule="True, but only mirrors before frozen layers")
    """False turns off random crops, and the defaults of the settings below."""
    mirror: bool | None = unset(rule="True, except for writing and for left and right")
    flip: bool | None = unset(rule="True for more than three bands")
    """Upside down."""
    shift: float | None = unset(rule="1/16 if there is no margin to crop from")
    """As a share of the side."""
    zoom: float | None = unset(0.0)
    """Scale by up to 1 + zoom, either way."""
    shear: float | None = unset(0.0)
    """In degrees."""
    rotation: float | None = unset(0.0)
    """In degrees."""
    scale_jitter: tuple[int, ...] | None = None
    """VGG's: crop from a random short side between these two, such as 256 512."""
    lighting: float | None = unset(0.0)
    """The deviation of PCA colour noise; the AlexNet paper has 0.1."""
    mixup: float | None = unset(0.0)
    """Blend each image with another, in shares from Beta(alpha, alpha). Give alpha, such as 0.2."""
    cutmix: float | None = unset(0.0)
    """Paste a part of another image into each. Give alpha, such as 1."""

    precision: Literal["float32", "bfloat16"] | None = unset(
        rule="bfloat16 on devices that have it"
    )
    """Of the computation; weights stay float32. A CPU always computes in float32."""
    gradient_precision: Literal["float32", "bfloat16"] | None = unset("float32")
    """In which gradients are sent between devices. bfloat16 halves their bytes."""
    deterministic: bool | None = unset(False)
    """Use only repeatable GPU kernels."""
    checkpoint_every: int | None = unset(1000)
    """In steps. One is saved at each validation too."""
    tensorboard: bool | None = unset(True)
    """Write event files into the run's folder."""
    coordinator: str | None = None
    """HOST:PORT of process 0, for several processes that srun or mpirun did not start."""
    processes: int | None = None
    process_id: int | None = None
    cache_dir: str | None = None
    """Keep decoded pixels in this folder, for later runs too, instead of in memory."""
    cache_size: str | None = unset(rule="half the free memory, then disk")
    """A limit for decoded pixels, such as 500MB."""
    any_scale: bool | None = unset(False)
    """Do not refuse a val or test split whose values are on another scale than train's."""
    overwrite: bool | None = unset(False)
    """Replace a study's results, or the summary of folds, that are not as it left them."""

    filled_in: tyro.conf.Suppress[tuple[tuple[str, Any], ...]] = field(default=(), repr=False)
    """The settings that `with_defaults` supplied, which nobody asked for."""

    def __post_init__(self) -> None:
        kinds = {field.name: field.type for field in fields(self)}
        for name, value in self.values().items():
            object.__setattr__(self, name, _checked(name, value, kinds[name]))
        object.__setattr__(self, "filled_in", tuple(map(tuple, self.filled_in)))
        as_bytes(self.cache_size)
        Grouping(self.group_pattern)  # refuses a faulty pattern
        if self.steps and self.epochs:
            raise UserError("give --steps or --epochs, not both")
        if self.scale_jitter and (
            len(self.scale_jitter) != 2 or self.scale_jitter[0] > self.scale_jitter[1]
        ):
            raise UserError("--scale-jitter takes the least and the largest short side: 256 512")
        if self.folds == 1 or (self.fold or 0) > (self.folds or 0):
            raise UserError("--folds must be at least 2, and --fold from 1 to --folds")

    def values(self) -> dict[str, Any]:
        """The settings that are not None."""
        return {name: getattr(self, name) for name in DEFAULTS if getattr(self, name) is not None}

    def given(self) -> dict[str, Any]:
        """Those of them that were asked for."""
        return {name: x for name, x in self.values().items() if (name, x) not in self.filled_in}

    def with_defaults(self, **recipe: Any) -> Self:
        """Fill in a recipe's values wherever a setting is unset and they do not go against another.

        A recipe's value that a run has no use for is dropped, where a given one would be refused.
        """
        taken = set(self.values())
        for alternatives in ({"steps", "epochs"}, {"drop_every", "drop_at"}):
            taken |= alternatives if taken & alternatives else set()
        if (schedule := self.implied_schedule) and schedule != recipe.get("schedule", schedule):
            taken |= set(SCHEDULE_SETTINGS)
        if self.image_size and "image_size" in recipe:
            taken.add("resize")  # it was meant for the recipe's own size
        if self.augment is False:
            taken |= set(AUGMENTATIONS)
        filled = replace(self, **{name: x for name, x in recipe.items() if name not in taken})
        new = [(name, x) for name, x in filled.values().items() if name not in taken]
        return replace(filled, filled_in=(*self.filled_in, *new))

    @property
    def implied_schedule(self) -> str | None:
        """`--drop-at` alone asks for drops, and `--patience` for plateaus."""
        given = self.given()
        implied = (x for name, x in _IMPLIED_SCHEDULES.items() if given.get(name, ()) != ())
        return self.schedule or next(implied, None)


DEFAULTS = {x.name: x.metadata.get("default") for x in fields(TrainConfig) if x.name != "filled_in"}
"""For each setting, the value that stands in for it, if that is always the same."""
AUGMENTATIONS = (
    *("mirror", "flip", "shift", "zoom", "shear", "rotation"),
    *("scale_jitter", "lighting", "mixup", "cutmix"),
)
SCHEDULE_SETTINGS = "schedule", "gamma", "power", "drop_every", "drop_at", "patience", "max_drops"
COUNT_LIMIT = 2**31  # steps are counted in 32 bits

_IMPLIED_SCHEDULES = {
    "drop_every": "step",
    "drop_at": "step",
    "patience": "plateau",
    "max_drops": "plateau",
}
_PATHS = ("cache_dir", "cache_size", "weights", "solver", "image_folder")
_MAY_BE_ZERO = {
    *(
        "process_id",
        "seed",
        "momentum",
        "momentum2",
        "weight_decay",
        "l1",
        "clip",
        "label_smoothing",
        "ema",
    ),
    *("warmup_steps", "gamma", "power", "max_drops", "drop_at", *AUGMENTATIONS),
}
_BELOW = {
    "momentum": 1,
    "momentum2": 1,
    "label_smoothing": 1,
    "ema": 1,
    "holdout": 1,
    "shift": 1,
    "shear": 90,
}


def _checked(name: str, value: Any, annotation: Any) -> Any:
    """The value in Python's own types, whatever NumPy or pathlib made of it."""
    if annotation is Size:
        return as_size(name, value)
    if name in _PATHS:  # `cache_size` may be a number
        return str(value)
    kind = get_args(annotation)[0]
    if get_origin(kind) is tuple:
        items = value if np.iterable(value) and not isinstance(value, str) else [value]
        return tuple(_checked_item(name, item, get_args(kind)[0]) for item in items)
    return _checked_item(name, value, kind)


def _checked_item(name: str, value: Any, kind: Any) -> Any:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    choices = {bool: (True, False), str: ()}.get(
        kind, (1, 10) if name == "crops" else get_args(kind)
    )
    if choices and value not in choices:
        raise UserError(f"{flag(name)} is one of {', '.join(map(str, choices))}, not {value!r}")
    if kind is str and not isinstance(value, str):
        raise UserError(f"{flag(name)} takes text, not {value!r}")
    if kind not in (int, float):
        return bool(value) if kind is bool else value
    if not isinstance(value, int | kind) or not -inf < value < inf:
        raise UserError(f"{flag(name)} takes a finite {kind.__name__}, not {value!r}")
    if value < 0 or (value == 0 and name not in _MAY_BE_ZERO):
        least = "0 or more" if name in _MAY_BE_ZERO else "above 0"
        raise UserError(f"{flag(name)} must be {least}, not {value}")
    if value >= (limit := _BELOW.get(name, COUNT_LIMIT)):
        raise UserError(f"{flag(name)} must be below {limit:,}, not {value}")
    return value
