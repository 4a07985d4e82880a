"""The part of the graph before the network: bands, missing pixels, resizing and normalisation."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxconv.data.bands import COLOURS, ENTROPY, difference_unit
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.errors import UserError
from jaxconv.interop.onnx.graph import FLOAT, INT64, Graph

_FITS = {"crop": "scale to cover, then centre", "warp": "stretch", "centre": "centre, unscaled"}


@dataclass(frozen=True)
class Inputs:
    """What the file's `images` are.

    Attributes:
        resize: they are whole pictures of any size with all their bands, and not crops.
        nodata: this value, and NaN, are filled with the band's training mean.
    """

    preprocessing: Preprocessing
    resize: bool = False
    nodata: float | None = None

    def __post_init__(self) -> None:
        if self.resize and ENTROPY in self.preprocessing.canvas.bands.sources:
            raise UserError("an entropy band cannot be computed in the graph: leave out --resize")

    @property
    def supplied(self) -> list[int]:
        """The places of the bands that are not computed here, with colours in the order RGB."""
        bands = self.preprocessing.canvas.bands
        names = COLOURS if sorted(bands.names) == sorted(COLOURS) else bands.names
        return [bands.names.index(name) for name in names if name not in bands.differences]

    @property
    def shape(self) -> tuple[int | str, ...]:
        if self.resize:
            return "height", "width", self.preprocessing.canvas.bands.in_file
        return *self.preprocessing.crop, len(self.supplied)

    def add_to(self, graph: Graph) -> str:
        """From `images` to the network's input, with its channels first."""
        preprocessing, bands = self.preprocessing, self.preprocessing.canvas.bands
        x, supplied = graph.add("Transpose", "images", perm=[0, 3, 1, 2]), self.supplied
        if self.resize:
            x = graph.add("Gather", x, np.array([bands.sources[i] for i in supplied]), axis=1)
        if self.nodata is not None:
            missing = graph.add("Or", graph.add("IsNaN", x), graph.add("IsInf", x))
            missing = graph.add("Or", missing, graph.add("Equal", x, np.array(float(self.nodata))))
            fill = np.array(preprocessing.mean)[supplied, None, None]
            x = graph.add("Where", missing, fill if self._is_float else fill.round(), x)
        x = self._resized(graph, x) if self.resize else x
        names = [bands.names[place] for place in supplied]
        for name, pair in bands.differences.items():
            a, b = (graph.add("Gather", x, np.array([names.index(y)]), axis=1) for y in pair)
            x, names = graph.add("Concat", x, self._difference(graph, a, b), axis=1), [*names, name]
        x = graph.add("Gather", x, np.array([*map(names.index, bands.names)]), axis=1)
        mean = np.reshape(preprocessing.mean, (-1, 1, 1))
        if preprocessing.mean_image is not None:
            mean = np.moveaxis(preprocessing.cropped(preprocessing.mean_image), 2, 0)
        return graph.add(
            "Div", graph.add("Sub", x, mean), np.reshape(preprocessing.std, (-1, 1, 1))
        )

    def metadata(self) -> dict[str, str]:
        preprocessing, canvas = self.preprocessing, self.preprocessing.canvas
        rule = {
            "size": canvas.scaled_to or canvas.size,
            "fit": _FITS[canvas.fit],
            "filter": f"{canvas.interpolation}, antialiased",
            "then_crop": preprocessing.crop,
            "crop_offset": np.add(preprocessing.centre, canvas.offset).tolist(),
        }
        entropy = "; entropy is in 32nds of a bit" if ENTROPY in canvas.bands.sources else ""
        facts: dict[str, Any] = {
            "resize": "in the graph" if self.resize else rule,
            "bands": {canvas.bands.names[i]: canvas.bands.sources[i] for i in self.supplied},
            "pixels": f"the file's own {canvas.depth} values, as float32{entropy}",
            "nodata": None if self.nodata is None else str(self.nodata),
        }
        return {name: json.dumps(value) for name, value in facts.items()}

    @property
    def _is_float(self) -> bool:
        return self.preprocessing.canvas.depth == "float32"

    def _difference(self, graph: Graph, a: str, b: str) -> str:
        zero, one, total = np.array(0.0), np.array(1.0), graph.add("Add", a, b)
        ratio = graph.add("Clip", graph.add("Div", graph.add("Sub", a, b), total), -one, one)
        ratio = graph.add("Where", graph.add("Equal", total, zero), zero, ratio)
        if not (unit := difference_unit(self.preprocessing.canvas.depth)):
            return ratio
        return graph.add("Round", graph.add("Mul", graph.add("Add", ratio, one), np.array(unit)))

    def _resized(self, graph: Graph, x: str) -> str:
        """As `canvas.resize` does it, and then the centre crop. Sizes are (height, width)."""
        canvas, add = self.preprocessing.canvas, graph.add
        size, covered = np.array(canvas.size), np.array(canvas.scaled_to or canvas.size)
        given = add("Shape", x, start=2)
        target: Any = size
        if canvas.fit != "warp":
            in_proportion = add(
                "Div", add("Mul", covered[::-1], given), add("Gather", given, np.array([1, 0]))
            )
            target = add("Max", covered, in_proportion)
        # One that has the canvas's size is left as it is, and under `centre` any that is as large.
        fits = add("GreaterOrEqual" if canvas.fit == "centre" else "Equal", given, size)
        stays = add("And", fits, add("Gather", fits, np.array([1, 0])))
        target = add("Where", stays, given, target)
        mode = {"bilinear": "linear", "bicubic": "cubic"}[canvas.interpolation]
        as_pillow: Any = {"antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1}
        sizes = add("Concat", add("Shape", x, end=2), target, axis=0)
        x = add("Resize", x, "", "", sizes, mode=mode, **as_pillow)
        if not self._is_float:
            limits = np.iinfo(canvas.depth)
            x = add(
                "Clip", add("Round", x), np.array(float(limits.min)), np.array(float(limits.max))
            )
        half = add("Div", add("Cast", add("Sub", target, size), to=FLOAT), np.array(2.0))
        corner = add("Where", stays, add("Floor", half), add("Round", half))
        start = add("Add", add("Cast", corner, to=INT64), np.array(self.preprocessing.centre))
        end = add("Add", start, np.array(self.preprocessing.crop))
        return add("Slice", x, start, end, np.array([2, 3]))
