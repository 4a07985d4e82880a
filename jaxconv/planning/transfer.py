"""Fitting pretrained weights to other classes, bands, depth and image size."""

from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.console import note
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import resize
from jaxconv.data.dataset import class_places
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.errors import UserError, first_few
from jaxconv.models import ConvNet, table
from jaxconv.models.calling import Variables
from jaxconv.models.layers import AdaptivePool, Conv, Dense, Layer, Shape, Trainable
from jaxconv.models.table import Branches, Table

PHOTO_MEAN, PHOTO_STD = 115.0, 58.0  # of ImageNet's 8-bit pixels


def check_same_weights(asked: ConvNet, source: Classifier, name: object) -> None:
    """The network that a user named must be the weights' own, but for its classes."""
    shape = source.preprocessing.input_shape
    assert isinstance(source.model, ConvNet)

    def parameters(model: ConvNet) -> dict[str, object]:
        main = [x for x in model.with_classes(1).layers if not getattr(x, "loss_weight", 0)]
        table.check_input(tuple(main), shape)
        rows = [
            (x, given) for x, given in table.walk(tuple(main), shape) if isinstance(x, Trainable)
        ]
        return {x.name: x.parameter_shapes(given) for x, given in rows}

    has, needs = parameters(source.model), parameters(asked)
    if differing := [layer for layer in needs | has if has.get(layer) != needs.get(layer)]:
        raise UserError(
            f"{name} does not fit this model: for {differing[0]} it has "
            f"{has.get(differing[0], 'nothing')} and the model "
            f"{needs.get(differing[0], 'nothing')}. "
            "Leave out --model to use the weights' own network"
        )
    if asked.with_classes(1).layers != source.model.with_classes(1).layers:
        note(f"Using the pooling, normalisation and dropout that {name} was trained with")


def bands_for(source: Classifier, found: Bands, chosen: bool) -> Bands:
    """Grey and colour files serve for each other; any other bands must be named."""
    theirs = source.preprocessing.canvas.bands
    if not chosen and (
        found.in_file == theirs.in_file or {found.in_file, theirs.in_file} <= {1, 3}
    ):
        return theirs
    if not set(found.names) & set(theirs.names):
        example = ",".join(f"{name}={place}" for place, name in enumerate(theirs.names))
        raise UserError(
            f"the weights read {', '.join(theirs.names)}: say which of the images' {found.in_file} "
            f"bands those are, as in --bands {example},other={len(theirs.names)}"
        )
    return found


def preprocessing_for(source: Classifier, own: Preprocessing) -> Preprocessing:
    """Known bands are scaled as the weights saw them, and others are mapped onto that range."""
    theirs, mean, std = source.preprocessing, np.array(own.mean), np.array(own.std)
    places = _places(source, own.canvas.bands)
    known, same_depth = places >= 0, own.canvas.depth == theirs.canvas.depth
    their_mean, their_std = np.array(theirs.mean)[places], np.array(theirs.std)[places]
    if theirs.canvas.depth == "uint8":
        # Read the band as a photo would be: its own deviation becomes a photo's.
        per_level = std / PHOTO_STD
        mean, std = mean - known * (PHOTO_MEAN - their_mean) * per_level, their_std * per_level
    kept = known & same_depth
    mean, std = np.where(kept, their_mean, mean), np.where(kept, their_std, std)
    image = theirs.mean_image if same_depth else None
    if image is not None:
        image = np.where(kept, resize(image, own.canvas.size, "warp")[..., places], mean).astype(
            "f4"
        )
    return replace(own, mean=tuple(mean.tolist()), std=tuple(std.tolist()), mean_image=image)


def adapted(
    source: Classifier, classes: list[str], preprocessing: Preprocessing
) -> tuple[nn.Module, Variables, list[str], list[str]]:
    """The model, the variables to start from, the layers that start anew, and notes on those."""
    theirs, bands = source.preprocessing, preprocessing.canvas.bands
    has_same_bands = bands.names == theirs.canvas.bands.names
    if not isinstance(source.model, ConvNet):
        if list(source.classes) != classes or not has_same_bands:
            raise UserError(
                "only a table of layers can be fitted to other classes or bands. For a module of "
                "your own, give the layers to keep as `variables=`"
            )
        return source.model, source.variables, [], []
    model = source.model.with_classes(len(classes))
    if preprocessing.crop != theirs.crop:
        model = model.clone(layers=_pooled(model.layers, theirs.input_shape))
    params, notes = source.variables["params"], list[str]()
    if not has_same_bands:
        params, notes = _for_other_bands(source, bands)
    new = [] if list(source.classes) == classes else [head.name for head in source.model.heads]
    order = [x.name for x in table.flatten(model.layers) if isinstance(x, Trainable)]
    loaded = first_few([name for name in order if name not in new], 16)
    notes.append(f"Loaded: {loaded}. New: {', '.join(new) or 'none'}")
    kept = {name: layer for name, layer in params.items() if name not in new}
    if new and (known := class_places(source.classes, classes)).max() >= 0:
        kept |= {name: _with_known_rows(params[name], known) for name in new}
        notes.append(
            f"{(known >= 0).sum():,} of the {len(classes):,} classes keep their weights in it"
        )
    return model, source.variables | {"params": kept}, new, notes


def _with_known_rows(head: dict[str, np.ndarray], places: np.ndarray) -> dict[str, np.ndarray]:
    """A class that is new begins as the mean of the old ones, so it is never the likeliest."""
    return {
        name: np.where(places >= 0, x[..., places], x.mean(-1, keepdims=True))
        for name, x in jax.device_get(head).items()
    }


def _pooled(layers: Table, shape: Shape) -> Table:
    """At another image size, maps are averaged to the size that the first dense layer reads."""
    result: list[Layer] = []
    for layer in layers:
        if isinstance(layer, Dense) and len(shape) == 3:
            result.append(AdaptivePool(*shape[:2]))
        if isinstance(layer, Branches):
            layer = replace(layer, tables=tuple(_pooled(branch, shape) for branch in layer.tables))
        result.append(layer)
        shape = layer.output_shape(shape)
    return tuple(result)


def _for_other_bands(source: Classifier, bands: Bands) -> tuple[Variables, list[str]]:
    assert isinstance(source.model, ConvNet)
    params, places = source.variables["params"], _places(source, bands)
    theirs, notes = source.preprocessing.canvas.bands.names, []
    first = next(x for x in source.model.layers if isinstance(x, Trainable | Branches))
    if not isinstance(first, Conv) or first.groups > 1:
        raise UserError(f"{first.name} cannot take other bands than {', '.join(theirs)}")
    kernel = np.asarray(params[first.name]["kernel"])[:, :, places] * (places >= 0)[:, None]
    if added := [name for name in bands.names if name not in theirs]:
        notes.append(f"New bands start at zero weight in {first.name}: {', '.join(added)}")
    if dropped := [name for name in theirs if name not in bands.names]:
        notes.append(f"The weights for these bands are left out: {', '.join(dropped)}")
    return params | {first.name: params[first.name] | {"kernel": kernel}}, notes


def notes_on_idle_bands(source: Classifier, bands: Bands, learning: set[str]) -> list[str]:
    if not isinstance(source.model, ConvNet) or (_places(source, bands) >= 0).all():
        return []
    first = next(x for x in table.flatten(source.model.layers) if isinstance(x, Trainable))
    if first.name in learning:
        return []
    return [f"{first.name} is frozen, so the new bands have no effect: leave it out of --freeze"]


def _places(source: Classifier, bands: Bands) -> np.ndarray:
    """Each band's place among the weights' bands, or -1."""
    names = source.preprocessing.canvas.bands.names
    return np.array([names.index(name) if name in names else -1 for name in bands.names])
