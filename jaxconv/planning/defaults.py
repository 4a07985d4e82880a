"""What to train when no model is named. It follows from the data alone, never from the machine."""

from dataclasses import dataclass, field
from math import sqrt
from typing import Any

import numpy as np

from jaxconv.data.bands import COLOURS, SENTINEL_2_COLOURS
from jaxconv.planning.config import TrainConfig
from jaxconv.planning.facts import Facts

WEIGHTS = "hf:timm/convnext_tiny.in12k_ft_in1k"
LARGE_SET = 10_000
"""From this many images on, there is enough to teach every layer."""


@dataclass(frozen=True)
class Choice:
    """The name of a model to train from scratch, or a recipe that has weights."""

    explanation: str
    model: str | None = None
    recipe: dict[str, Any] = field(default_factory=dict)


def choose_model(facts: Facts, config: TrainConfig) -> Choice:
    count, side = len(facts.labels), float(np.median(facts.shapes[:, :2].min(1)))
    names = facts.bands.names
    if count >= LARGE_SET and side < 32 and len(names) == 1:
        return Choice(
            "Model: smallcnn from scratch, which suits so many tiny grey images", "smallcnn"
        )
    if config.bands and not set(names) & set(COLOURS):
        why = "since --bands names no red, green or blue for pretrained weights to read"
        return Choice(f"Model: smallcnn from scratch, {why}", "smallcnn")

    size = min([_input_side(side, count), *(config.resize or ())])
    recipe: dict[str, Any] = {"weights": WEIGHTS, "image_size": size, "label_smoothing": 0.1}
    if side < 128:  # a small image has no margin to spare
        recipe["resize"] = size
    if names != COLOURS and not config.bands and len(names) > 1:
        recipe["bands"] = with_colours(len(names))
    # New bands reach the network only through its first layer, which must then learn.
    has_other_bands = len(names) > 1 and not set(names) <= set(COLOURS)
    recipe |= _what_learns(size, count, is_all=has_other_bands or count >= LARGE_SET)
    if config.optimizer not in (None, "adam"):  # the rate is Adam's
        del recipe["lr"]
    if config.lr or "lr" not in recipe:  # the multiplier was for the recipe's rate
        del recipe["head_lr_mult"]

    chosen = config.with_defaults(**recipe)
    height, width = chosen.image_size
    parts = [
        f"{height}x{width} pixels",
        f"frozen {' '.join(chosen.freeze)}" if chosen.freeze else "all layers learn",
    ]
    parts += [f"bands {recipe['bands']}"] if "bands" in recipe else []
    return Choice(
        f"Model: ConvNeXt-T with timm's ImageNet weights ({WEIGHTS}, from the Hugging Face hub); "
        f"{', '.join(parts)}. --model or --weights chooses another",
        recipe=recipe,
    )


def _input_side(side: float, count: int) -> int:
    """A multiple of the network's stride, 32.

    Small images are enlarged, so that the last stage has more than a pixel or two to look at.
    Photos get the weights' own size if they are few or very many, and else a smaller one, to keep
    the run short.
    """
    if side < 128:
        return 64 if side < 80 else 96
    wanted = 224 if count >= LARGE_SET else max(160 * sqrt(500 / count), 96)
    return 32 * round(min(wanted, side, 224) / 32)


def _what_learns(size: int, count: int, is_all: bool) -> dict[str, Any]:
    """The last stage; at 64 pixels, which are far from what the weights saw, the last two.

    The layers before them run once for each image and its mirror image. A few images get a lower
    rate and more epochs.
    """
    if is_all or size <= 64:
        frozen, rate, epochs = () if is_all else ("stem*", "stages.[01].*"), 3e-4, 3
    else:
        frozen, rate, epochs = ("stem*", "stages.[012].*"), 5e-4, 4
    rate = rate if count >= 1000 else 2e-4
    epochs = min(max(round(2000 / count), epochs), 20)
    return {"freeze": frozen, "lr": rate, "head_lr_mult": round(3e-3 / rate), "epochs": epochs}


def with_colours(count: int) -> str:
    """Unless they are Sentinel-2's, the first bands stand in for red, green and blue."""
    places = dict(zip(SENTINEL_2_COLOURS.get(count, range(count)), COLOURS, strict=False))
    return ",".join(f"{places.get(band, f'band{band}')}={band}" for band in range(count))
