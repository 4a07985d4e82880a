"""What a Caffe network's data layer did to each image."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxconv.console import note
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.errors import UserError, reading
from jaxconv.files import local_path
from jaxconv.interop.caffe.messages import array_of, kind_of, layers_in, layers_of, parse_binary
from jaxconv.interop.caffe.schema import Blob
from jaxconv.models.layers import Shape

IMAGENET_MEAN = (103.939, 116.779, 123.68)  # blue, green, red, as VGG's authors give it
IMAGENET_CROPS = 224, 227  # from images that were stored at 256
BGR = Bands(("blue", "green", "red"), (2, 1, 0), 3)
# Of CIFAR-10, CIFAR-100 and ImageNet.
_RGB_MEANS = (125.3, 123.0, 113.9), (129.3, 124.1, 112.4), IMAGENET_MEAN[::-1]
_LEAST_TINT = 3


def data_settings(phase: str, *nets: Any) -> dict[str, Any]:
    """Of that phase's data layer, or else of any. A deploy net has none; a snapshot does."""
    for layer in (layer for net in nets for layer in (*layers_in(net, phase), *layers_of(net))):
        if kind_of(layer) in ("data", "imagedata"):
            groups = layer.data_param, layer.image_data_param, layer.transform_param
            given = {field.name: value for group in groups for field, value in group.ListFields()}
            return given | {"reads_files": kind_of(layer) == "imagedata"}
    return {}


def declared_shape(net: Any) -> Shape | None:
    shapes = [*net.input_shape, *(shape for x in net.layer for shape in x.input_param.shape)]
    dims = list(shapes[0].dim if shapes else net.input_dim[:4])
    if dims and (len(dims) != 4 or not all(0 < size <= 10_000 for size in dims[1:])):
        raise ValueError(f"its input, {dims}, is not a batch of images up to 10,000 pixels a side")
    return (dims[2], dims[3], dims[1]) if dims else None


def preprocessing_for(
    shape: Shape,
    settings: dict[str, Any],
    mean: str | Path | None,
    order: str | None,
    near: Path,
    imagenet: bool,
) -> Preprocessing:
    """(pixels - mean) * scale, on the centre of an image at the size at which it was stored."""
    crop, bands = (shape[0], shape[1]), shape[2]
    size = (256, 256) if crop[0] == crop[1] in IMAGENET_CROPS else crop
    size = settings.get("new_height") or size[0], settings.get("new_width") or size[1]
    values = _mean(settings, mean, near, imagenet)
    if values.shape[-1] not in (1, bands) or not np.isfinite(values).all():
        raise UserError(f"{mean or near}: the mean has {values.shape[-1]} bands, the net {bands}")
    size = values.shape[:2] if values.ndim == 3 else size
    if not (crop[0] <= size[0] <= 10_000 and crop[1] <= size[1] <= 10_000):
        raise UserError(f"{mean or near}: images of {size} do not suit the net's input of {crop}")
    if not 0 < (scale := settings.get("scale", 1)) < np.inf:
        raise UserError(f"{near}: scale must be above 0, not {scale}")
    values = values * np.ones(bands, np.float32)
    by_band = tuple(values.reshape(-1, bands).mean(0, np.float64).tolist())
    is_rgb = bands != 3 or (order or _order_of(by_band, settings, near)) == "rgb"
    canvas = Canvas(Bands.all(bands) if is_rgb else BGR, size, fit="warp")
    # Without a data layer or a mean image these are VGG's weights, which saw unstretched photos.
    if imagenet and not settings and values.ndim == 1:
        canvas = replace(canvas, fit="crop")
    if (
        "crop_size" in settings
        and size == crop
        and "new_height" not in settings
        and values.ndim == 1
    ):
        canvas = replace(canvas, fit="centre")  # the stored size is not known
    doubt = ". If the net reads RGB, pass --order rgb" if not (is_rgb or order) else ""
    names = ", ".join(canvas.bands.names)
    fitted = {"warp": "stretched", "crop": "scaled and cut", "centre": "cut, unscaled,"}[canvas.fit]
    note(f"Images are {fitted} to {size[0]}x{size[1]}")
    note(f"Input: {names}, minus {np.round(by_band, 1)}, times {scale:g}{doubt}")
    return Preprocessing(
        canvas, crop, by_band, (1 / scale,) * bands, values if values.ndim == 3 else None
    )


def _order_of(mean: tuple[float, ...], settings: dict[str, Any], near: Path) -> str:
    """Caffe decodes files to BGR, but a database holds whatever it was written with."""
    if settings.get("reads_files") or mean[2] > mean[0] + _LEAST_TINT:
        return "bgr"
    is_known = any(np.abs(np.subtract(mean, x)).max() < 1 for x in _RGB_MEANS)
    if is_known or "cifar" in settings.get("source", "").lower():
        return "rgb"
    if mean[0] > mean[2] + _LEAST_TINT:
        raise UserError(
            f"{near}: the mean, {np.round(mean, 1)}, is brightest in its first band, as photos are "
            "in RGB and not in Caffe's usual BGR. Give jaxconv import --order rgb or --order bgr"
        )
    return "bgr"


def _mean(
    settings: dict[str, Any], given: str | Path | None, near: Path, imagenet: bool
) -> np.ndarray:
    if given is not None:
        with suppress(ValueError):
            return np.array(str(given).split(","), np.float32)
        return _read_mean(local_path(given))
    if "mean_value" in settings:
        return np.array(settings["mean_value"], np.float32)
    if name := settings.get("mean_file"):
        if found := find_named(name, near):
            return _read_mean(found)
        if not imagenet:
            raise UserError(f"{near} was trained with the mean {name}: give jaxconv import --mean")
    if imagenet:
        note("No mean was found, so ImageNet's mean colour is used: jaxconv import --mean sets one")
    return np.array(IMAGENET_MEAN if imagenet else [0], np.float32)


def find_named(name: str, near: Path) -> Path | None:
    """A file that a prototxt names: from the working folder, as Caffe reads it, or beside it."""
    places = near.parent / name, Path(name), near.with_name(Path(name).name)
    return next((place for place in places if place.is_file()), None)


def _read_mean(path: Path) -> np.ndarray:
    with reading(path, "a mean image"):
        is_numpy = path.suffix == ".npy"
        planes = np.load(path) if is_numpy else array_of(parse_binary(path, Blob, "a mean image"))
        return np.moveaxis(planes.reshape(planes.shape[-3:]), 0, 2).astype(np.float32)
