"""Canvases and filters as 8-bit colour pictures."""

import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.data.bands import COLOURS, SENTINEL_2_COLOURS
from jaxconv.data.canvas import resize
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import Conv


def colour_bands(preprocessing: Preprocessing) -> list[int] | None:
    """Red, green and blue, by their names or by Sentinel-2's order."""
    bands = preprocessing.canvas.bands
    if set(COLOURS) <= set(bands.names):
        return [bands.names.index(colour) for colour in COLOURS]
    numbers = SENTINEL_2_COLOURS.get(bands.in_file, ())
    return (
        [*map(bands.sources.index, numbers)] if numbers and {*numbers} <= {*bands.sources} else None
    )


def shown_bands(preprocessing: Preprocessing) -> list[int]:
    """The colours where there are such; else the first three bands, or the first."""
    return colour_bands(preprocessing) or ([0, 1, 2] if len(preprocessing.mean) >= 3 else [0, 0, 0])


def visible(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Deep colours share one scale from black, which keeps their hues. Others are stretched."""
    shown = shown_bands(preprocessing)
    pixels = pixels[..., shown]
    if preprocessing.canvas.depth != "uint8":
        mean, std = np.array([preprocessing.mean, preprocessing.std])[:, shown]
        if colour_bands(preprocessing) and (mean > std / 2).all():
            pixels = pixels / (mean + 3 * std).max() * 255 + 0.5
        else:
            pixels = 128 + 51 * (pixels - mean) / std
    return pixels.clip(0, 255).astype(np.uint8)


def with_heat(picture: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """In grey, and from red to yellow where the heat is."""
    from matplotlib import colormaps

    heat = resize(heat[..., None], picture.shape[:2], "warp")
    colours, opacity = colormaps["autumn"](heat[..., 0] ** 2, bytes=True)[..., :3], 0.7 * heat
    grey = picture.mean(2, np.float32, keepdims=True)
    return (0.8 * (1 - opacity) * grey + opacity * colours).astype(np.uint8)  # type: ignore[no-any-return]


def first_filters(classifier: Classifier) -> np.ndarray | None:
    """(filters, size, size, 3), each scaled to its own largest weight, with grey for zero."""
    if not isinstance(classifier.model, ConvNet):
        return None
    first = next((x for x in table.flatten(classifier.model.layers) if isinstance(x, Conv)), None)
    if first is None or first.groups > 1:
        return None
    kernel = np.asarray(classifier.variables["params"][first.name]["kernel"])
    filters = np.moveaxis(kernel, 3, 0)[..., shown_bands(classifier.preprocessing)]
    largest = np.abs(filters).max((1, 2, 3), keepdims=True).clip(1e-30)
    return (127.5 + 127.5 * filters / largest).astype(np.uint8)


def mosaic(tiles: np.ndarray, columns: int = 16) -> np.ndarray:
    """Tiles in rows, with white lines between them."""
    columns = min(columns, len(tiles))
    tiles = np.pad(tiles, [(0, -len(tiles) % columns), (0, 1), (0, 1), (0, 0)], constant_values=255)
    _, height, width, _ = tiles.shape
    rows = tiles.reshape(-1, columns, height, width, 3).swapaxes(1, 2)
    return rows.reshape(-1, columns * width, 3)[:-1, :-1]
