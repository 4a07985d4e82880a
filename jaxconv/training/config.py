"""Training settings. A setting left at None is chosen to suit the model and the data."""

import re
from dataclasses import dataclass, fields, replace
from math import inf
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import tyro

from jaxconv.errors import UserError
from jaxconv.table_options import TableOptions

Size = Annotated[Any, tyro.conf.arg(constructor=str, metavar="N|HxW", help_behavior_hint="")]
"""A side, "HxW" or (height, width); kept as the last."""
Schedule = Literal["cosine", "constant", "step", "plateau", "inv", "poly", "exp"]


@dataclass(frozen=True)
class CommonConfig:
    """Training. What is not set is chosen to suit the model and the data."""

    epochs: float | None = None
    """Passes over the training images."""
    steps: int | None = None
    """Updates, instead of epochs."""
    batch_size: int | None = None
    """Images per update, over all devices."""
    lr: float | None = None
    """The highest learning rate."""
    image_size: Size = None
    """The network's input: N, or HxW."""
    bands: str | None = None
    """Bands to read, counted from 0: red=3,green=2,blue=1,nir=7."""
    weights: str | None = None
    """Fine-tune: hf:timm/vgg16.tv_in1k, a run, or a weights file."""
    freeze: tuple[str, ...] = ()
    """Layers to keep as they are, by name pattern: 'conv*'."""
    early_stopping: int | None = None
    """Stop after this many validations with no gain, and keep the best."""
    skip_unreadable: bool = False
    """Leave out files that cannot be read."""
    seed: int = 0
    parallel: Literal["data", "pmap", "towers", "hybrid"] | None = None
    """How the work is spread over devices."""
    devices: int | None = None
    """How many. Without accelerators, CPU devices are made."""


@dataclass(frozen=True)
class TrainConfig(CommonConfig, TableOptions):
    """Training. What is not set is chosen to suit the model and the data."""

    optimizer: Literal["sgd", "nesterov", "adam"] | None = None
    """Momentum is Caffe's: the rate is applied before it."""
    momentum: float | None = None
    """0.9 by default; also Adam's beta 1."""
    weight_decay: float | None = None
    """Times each weight, added to its gradient."""
    l1: float = 0.0
    """Times each weight's sign, added to its gradient."""
    clip: float | None = None
    """The largest global norm of the gradient; 0 for no limit."""
    accumulate: int = 1
    """Compute each batch in this many parts, to save memory."""
    label_smoothing: float | None = None
    class_weights: str | None = None
    """`balanced`, or weights by name: cat=1,dog=3."""
    lr_mult: tuple[str, ...] = ()
    """Rate multipliers by name pattern: 'fc8=10' '*/bias=2'."""
    head_lr_mult: float | None = None
    """The rate multiplier of a new last layer on pretrained weights; 10 by default."""
    decay_mult: tuple[str, ...] = ()
    """Decay multipliers by name pattern: '*/bias=0'."""
    solver: str | None = None
    """A Caffe solver.prototxt, for the settings that are not given."""

    schedule: Schedule | None = None
    """How the rate falls."""
    warmup_steps: int | None = None
    """A linear rise at the start: 5% of a cosine run, else none."""
    gamma: float | None = None
    """The factor of a drop (step, plateau, exp), 0.1 by default; or inv's coefficient."""
    power: float | None = None
    """The exponent of inv and poly; 1 by default."""
    drop_every: int | None = None
    """Steps between the drops of `step`; by default a third of the run."""
    drop_at: tuple[int, ...] = ()
    """The steps of the drops, instead."""
    patience: int | None = None
    """Validations with no gain before `plateau` drops the rate; 3 by default."""
    max_drops: int = 3
    """How often `plateau` drops it."""

    holdout: float = 0.1
    """The share of train that becomes validation data where there is none."""
    folds: int | None = None
    """Cross-validate on the training images with this many folds."""
    fold: int | None = None
    """Train only this fold, from 1."""
    validate_every: int | None = None
    """In steps."""
    crops: int | None = None
    """For the final score: the centre crop (1), or ten crops (10)."""

    resize: Size = None
    """The size from which the input is cropped: N, or HxW."""
    fit: Literal["crop", "warp"] | None = None
    """Cut other shapes to it, or stretch them."""
    normalize: Literal["standard", "mean-image", "unit", "none", "weights"] | None = None
    """By each band's mean and deviation; minus the mean image; over 256; not; as the weights."""
    augment: bool | None = None
    """False turns off random crops, and the defaults of the settings below."""
    mirror: bool | None = None
    flip: bool | None = None
    """Upside down."""
    shift: float | None = None
    """As a share of the side."""
    zoom: float | None = None
    """Scale by up to 1 + zoom, either way."""
    shear: float | None = None
    """In degrees."""
    rotation: float = 0.0
    """In degrees."""
    scale_jitter: tuple[int, ...] = ()
    """VGG's: crop from a random short side between these two, such as 256 512."""
    lighting: float | None = None
    """The deviation of PCA colour noise; the AlexNet paper has 0.1."""

    precision: Literal["float32", "bfloat16"] | None = None
    """Of the computation; weights stay float32."""
    deterministic: bool = False
    """Use only repeatable GPU kernels."""
    checkpoint_every: int | None = None
    """In steps. One is saved at each validation too."""
    coordinator: str | None = None
    """HOST:PORT of process 0, for several processes that srun or mpirun did not start."""
    processes: int | None = None
    process_id: int | None = None
    cache_dir: str | None = None
    """Keep decoded pixels in this folder, for later runs too, instead of in memory."""
    cache_size: str | None = None
    """A limit for decoded pixels, such as 500MB. By default half the free memory, then disk."""
    any_scale: bool = False
    """Do not refuse a val or test split whose values are on another scale than train's."""
    overwrite: bool = False
    """Replace a study's results, or the summary of folds, that are not as it left them."""

    def __post_init__(self) -> None:
        for name in ("image_size", "resize"):
            object.__setattr__(self, name, _as_size(name, getattr(self, name)))
        for name in ("cache_dir", "cache_size", "weights", "solver", "image_folder"):
            if (value := getattr(self, name)) is not None:  # a Path, or a number of bytes
                object.__setattr__(self, name, str(value))
        _as_bytes(self.cache_size)
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is tuple:
                object.__setattr__(
                    self, field.name, (value,) if isinstance(value, str) else (*value,)
                )
            elif value is not None:
                _check(field.name, value, get_args(field.type) or (field.type,))
        if self.steps and self.epochs:
            raise UserError("give --steps or --epochs, not both")
        if self.scale_jitter and (
            len(self.scale_jitter) != 2 or self.scale_jitter[0] > self.scale_jitter[1]
        ):
            raise UserError("--scale-jitter takes the least and the largest short side: 256 512")
        if self.folds == 1 or (self.fold or 0) > (self.folds or 0):
            raise UserError("--folds must be at least 2, and --fold from 1 to --folds")

    def with_defaults(self, **defaults: Any) -> Self:
        """Fill in a recipe's values wherever the user left a setting alone."""
        if self.steps or self.epochs:
            defaults = {k: v for k, v in defaults.items() if k not in ("steps", "epochs")}
        if self.augment is False:
            changes = {"mirror", "flip", "shift", "zoom", "shear", "lighting"}
            defaults = {k: type(v)(0) if k in changes else v for k, v in defaults.items()}
        untouched = {f.name for f in fields(self) if getattr(self, f.name) == f.default}
        return replace(self, **{k: v for k, v in defaults.items() if k in untouched})

    @property
    def cache_bytes(self) -> int | None:
        return _as_bytes(self.cache_size)

    @property
    def chooses_on_validation(self) -> bool:
        return bool(self.early_stopping) or self.schedule == "plateau"


_MAY_BE_ZERO = {
    *("process_id", "seed", "momentum", "weight_decay", "l1", "clip", "label_smoothing"),
    *("warmup_steps", "gamma", "power", "max_drops"),
    *("shift", "zoom", "shear", "rotation", "lighting"),
}
_BELOW = {"momentum": 1, "label_smoothing": 1, "holdout": 1, "shift": 1, "shear": 90}
COUNT_LIMIT = 2**31  # steps are counted in 32 bits


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check(name: str, value: Any, types: tuple) -> None:
    choices = [choice for kind in types if get_origin(kind) is Literal for choice in get_args(kind)]
    if (choices := [1, 10] if name == "crops" else choices) and value not in choices:
        raise UserError(f"{flag(name)} is one of {', '.join(map(str, choices))}, not {value!r}")
    if types[0] not in (int, float):
        return
    if not isinstance(value, int | types[0]) or not -inf < value < inf:
        raise UserError(f"{flag(name)} takes a finite {types[0].__name__}, not {value!r}")
    if value < 0 or (value == 0 and name not in _MAY_BE_ZERO):
        least = "0 or more" if name in _MAY_BE_ZERO else "above 0"
        raise UserError(f"{flag(name)} must be {least}, not {value}")
    if value >= (limit := _BELOW.get(name, COUNT_LIMIT)):
        raise UserError(f"{flag(name)} must be below {limit:,}, not {value}")


def _as_size(name: str, value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    if not (match := re.fullmatch(r"([1-9]\d*)(?:[xX]([1-9]\d*))?", text)):
        raise UserError(f"{flag(name)} is a side such as 64, or HxW such as 48x64, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _as_bytes(text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([KMGT]?)(I?)B?", text.upper())):
        raise UserError(f"--cache-size is a size such as 500MB or 20GB, not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
