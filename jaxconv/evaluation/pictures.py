"""Canvases and filters as 8-bit colour pictures."""

import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.data.bands import COLOURS
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import Conv


def shown_bands(preprocessing: Preprocessing) -> list[int]:
    """Red, green and blue where there are such; else the first three bands, or the first."""
    names = preprocessing.canvas.bands.names
    if set(COLOURS) <= set(names):
        return [names.index(colour) for colour in COLOURS]
    return [0, 1, 2] if len(names) >= 3 else [0, 0, 0]


def visible(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Deep data is stretched over two and a half deviations either side of the mean."""
    if preprocessing.canvas.depth != "uint8":
        pixels = 128 + 51 * (pixels - np.array(preprocessing.mean)) / np.array(preprocessing.std)
    return pixels[..., shown_bands(preprocessing)].clip(0, 255).astype(np.uint8)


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
