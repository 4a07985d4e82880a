"""How images become the network's inputs: sizes, scaling and augmentation."""

from dataclasses import replace

import flax.linen as nn
import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.data import defaults
from jaxconv.data.augmentation import Augmentation
from jaxconv.data.canvas import Canvas, Fit, Size
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.survey import band_statistics, colour_axes
from jaxconv.errors import UserError
from jaxconv.models import ConvNet, table
from jaxconv.planning import transfer
from jaxconv.planning.choices import Choices
from jaxconv.planning.facts import Facts


def plan_preprocessing(
    choose: Choices, model: nn.Module, source: Classifier | None, facts: Facts
) -> Preprocessing:
    bands = (
        transfer.bands_for(source, facts.bands, bool(choose("bands"))) if source else facts.bands
    )
    size, resize, fit = _sizes(choose, model, source, facts)
    canvas, count = Canvas(bands, resize, facts.depth, fit), len(bands.names)
    if source:
        theirs = source.preprocessing.canvas
        scaled_to = theirs.scaled_to if (resize, fit) == (theirs.size, theirs.fit) else None
        canvas = replace(canvas, interpolation=theirs.interpolation, scaled_to=scaled_to)
    zeros, ones = (0.0,) * count, (1.0,) * count
    statistics = band_statistics(facts.examples.records) if facts.examples else (zeros, ones)
    standard = Preprocessing(canvas, size, *statistics)

    method = choose("normalize", "weights" if source else "standard")
    if method in ("mean-image", "unit") and canvas.depth != "uint8":
        raise UserError(f"{canvas.depth} images need --normalize standard")
    match method:
        case "weights" if source:
            return transfer.preprocessing_for(source, standard)
        case "weights":
            raise UserError("--normalize weights needs --weights")
        case "unit" | "none":
            return replace(standard, mean=zeros, std=(256.0,) * count if method == "unit" else ones)
        case "mean-image":
            blank = np.zeros(canvas.shape, np.float32)
            mean_image = facts.examples.mean_image(standard) if facts.examples else blank
            return replace(standard, std=ones, mean_image=mean_image)
    return standard


def plan_augmentation(
    choose: Choices, preprocessing: Preprocessing, facts: Facts, has_trunk: bool
) -> Augmentation:
    """Before a frozen trunk the default is only to mirror, so that it can be run just once."""
    crop, scales = choose("augment", not has_trunk), choose("scale_jitter") or ()
    may_mirror = choose.config.augment is not False
    has_margin = preprocessing.canvas.size != preprocessing.crop
    lighting = None
    if deviation := choose("lighting"):
        if preprocessing.input_shape[2] < 3:
            raise UserError("PCA lighting needs colour images: pass --lighting 0")
        axes = colour_axes(facts.examples.records) if facts.examples else np.eye(3)
        lighting = (deviation * axes).astype(np.float32)
    return Augmentation(
        crop=crop,
        shift=0.0
        if scales
        else choose("shift", defaults.SHIFT if crop and not has_margin else 0.0),
        mirror=choose("mirror", may_mirror and defaults.suits_mirror(facts.classes, facts.shapes)),
        flip=choose("flip", crop and defaults.suits_flip(facts.classes, facts.shapes)),
        zoom=choose("zoom"),
        shear=choose("shear"),
        rotation=choose("rotation"),
        scales=scales,
        lighting=lighting,
    )


def _sizes(
    choose: Choices, model: nn.Module, source: Classifier | None, facts: Facts
) -> tuple[Size, Size, Fit]:
    """The input's, that of the canvas from which it is cropped, and how pictures are fitted."""
    if source:
        theirs = source.preprocessing
        size, fit = choose("image_size", theirs.crop), choose("fit", theirs.canvas.fit)
        resize = tuple(map(round, np.multiply(size, theirs.canvas.size) / theirs.crop))
    else:
        bands = int(facts.shapes[0, 2])
        smallest = table.least_size(model.layers, bands) if isinstance(model, ConvNet) else 1
        side = getattr(model, "image_size", None) or 64
        size = choose("image_size", defaults.input_size(facts.shapes, side, smallest))
        fit, is_cropped = choose("fit", "crop"), choose.config.augment is not False
        resize = defaults.canvas_size(facts.shapes, size) if is_cropped else size
    if fit == "centre":  # as Caffe does, crop from as much as all the images have
        least = np.maximum(facts.shapes[:, :2].min(0), size)
        resize = int(least[0]), int(least[1])
    if scales := choose("scale_jitter"):
        if scales[0] < max(size):
            raise UserError(f"--scale-jitter must start at the input's size, {max(size)}")
        resize = (sum(scales) // 2,) * 2
    resize = choose("resize", resize)
    if size[0] > resize[0] or size[1] > resize[1]:
        raise UserError(f"--resize must be at least the input's size, {size[0]}x{size[1]}")
    return size, resize, fit
