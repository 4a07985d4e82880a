"""A classified scene, and its files: a GeoTIFF, the classes' areas and a preview."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from jaxconv.analysis.scenes import Axis, without_georeference_warnings
from jaxconv.console import printable
from jaxconv.data.sampling import in_order
from jaxconv.evaluation import plots
from jaxconv.evaluation.pages import readable
from jaxconv.outputs import Outputs, write_csv

_BLOCK, _MOST_IN_LEGEND = 256, 20
_USUAL_HUES = {  # places in Matplotlib's tab20
    "water|sea|lake|river": (0, 18, 1, 19),
    "road|highway|street": (14, 15),
    "forest|tree|wood": (4,),
    "grass|pasture|vegetation|meadow|shrub": (5, 16),
    "crop|field|agri": (3, 2, 17),
    "urban|buil|resid|indust|town": (6, 8, 7),
    "bare|barren|soil|sand": (10, 11),
}


def files_of(path: Path) -> list[Path]:
    """The map, GDAL's side file with the class names, the areas and the preview."""
    return [path, path.with_name(f"{path.name}.aux.xml"), *map(path.with_suffix, (".csv", ".png"))]


@dataclass(frozen=True, eq=False, repr=False)
class ClassMap:
    """A grid of cells, each decided by the patch around it.

    Attributes:
        classes: each cell's place in `names`, or -1 if all its pixels are missing.
        confidence: that class's probability.
        valid: a packed bit for each pixel that has data; `counts` has their number in each cell.
        pixel_areas: in square metres, for each row of cells.
        preview: every `preview_step`-th pixel of the scene, in 8-bit colour.
    """

    names: list[str]
    classes: np.ndarray
    confidence: np.ndarray
    down: Axis
    across: Axis
    valid: np.ndarray
    counts: np.ndarray
    pixel_areas: np.ndarray | None
    georeference: dict[str, Any]
    preview: np.ndarray
    preview_step: int

    def areas(self) -> list[dict[str, Any]]:
        """For each class, of the pixels that have data."""

        def by_class(amounts: np.ndarray) -> np.ndarray:
            return np.bincount(self.classes.clip(0).ravel(), amounts.ravel(), len(self.names))

        pixels = weights = by_class(self.counts)
        if self.pixel_areas is not None:
            weights = by_class(self.counts * self.pixel_areas[:, None])
        return [
            {
                "number": number,
                "class": name,
                "pixels": int(pixels[number]),
                "share": round(float(weights[number] / weights.sum()), 6),
                "km2": None if self.pixel_areas is None else round(float(weights[number]) / 1e6, 6),
            }
            for number, name in enumerate(self.names)
        ]

    def write(self, path: Path, outputs: Outputs) -> None:
        raster, names, areas, preview = files_of(path)
        outputs.check(raster, names, areas, preview)
        with (
            outputs.writing(raster) as partial,
            outputs.writing(preview) as picture,
            without_georeference_warnings(),
            ThreadPoolExecutor(1) as thread,
        ):
            written = thread.submit(self._write_raster, partial)
            self.figure().savefig(picture, format="png", pil_kwargs={"compress_level": 1})
            written.result()
        with outputs.writing(names) as partial:
            ElementTree.ElementTree(self._category_names()).write(partial, "utf-8")
        with outputs.writing(areas) as partial:
            rows = self.areas()
            write_csv(partial, [list(rows[0]), *(list(row.values()) for row in rows)])

    def figure(self) -> Any:
        """The scene, its classes and their confidence."""
        from matplotlib.patches import Patch

        height, width = self.down.edges[-1], self.across.edges[-1]
        rows, columns = (np.arange(0, side, self.preview_step) for side in (height, width))
        cells = np.ix_(self.down.cells_of(rows), self.across.cells_of(columns))
        valid = np.unpackbits(self.valid[rows], 1)[:, columns]
        colours = _colours(self.names)
        figure, axes = plots.panels(3, (13, 1.7 + np.clip(4.2 * height / width, 1, 8)))
        for panel, pixels in zip(axes, (self.preview, colours[self.classes[cells]]), strict=False):
            panel.imshow(np.dstack([pixels, 255 * valid]), interpolation="nearest")
        confidence = np.ma.array(self.confidence[cells], mask=valid == 0)
        shown = axes[2].imshow(confidence, cmap="cividis", vmin=0, vmax=1, interpolation="nearest")
        figure.colorbar(shown, shrink=0.7, format="{x:.0%}")
        for panel, title in zip(axes, ("scene", "classes", "confidence"), strict=True):
            panel.set_title(title)
            panel.set_axis_off()
        largest = sorted(self.areas(), key=lambda row: -row["share"])[:_MOST_IN_LEGEND]
        handles = [
            Patch(
                color=colours[x["number"]] / 255,
                label=f"{x['share']:.1%} {readable(x['class'])[:30]}",
            )
            for x in largest
            if x["pixels"]
        ]
        legend = figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        return figure

    def _write_raster(self, path: Path) -> None:
        """At the scene's own resolution, so that its missing pixels stay missing one by one."""
        import rasterio

        height, width = int(self.down.edges[-1]), int(self.across.edges[-1])
        kind = np.uint8 if len(self.names) < 256 else np.uint16
        nodata, widths = np.iinfo(kind).max, np.diff(self.across.edges)
        bands = np.stack([self.classes, (100 * self.confidence).round()]).clip(0).astype(kind)
        profile = {"count": 2, "dtype": kind, "nodata": nodata, "photometric": "palette"}
        profile |= {"tiled": True, "compress": "deflate", "zlevel": 1, "interleave": "band"}
        with (
            rasterio.Env(GDAL_PAM_ENABLED=False, GDAL_CACHEMAX=64 << 20),
            rasterio.open(
                path, "w", "GTiff", width, height, **profile, **self.georeference
            ) as file,
        ):
            file.write_colormap(1, dict(enumerate(map(tuple, _colours(self.names).tolist()))))
            file.descriptions = "class", "confidence, in percent"
            file.update_tags(1, **{f"class_{i}": printable(x) for i, x in enumerate(self.names)})
            for rows in in_order(height, _BLOCK):
                strip = bands[:, self.down.cells_of(rows)].repeat(widths, 2)
                np.copyto(strip, nodata, where=np.unpackbits(self.valid[rows], 1, width) == 0)
                file.write(strip, window=((rows[0], rows[-1] + 1), (0, width)))

    def _category_names(self) -> ElementTree.Element:
        root = ElementTree.Element("PAMDataset")
        band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
        categories = ElementTree.SubElement(band, "CategoryNames")
        for name in self.names:
            ElementTree.SubElement(categories, "Category").text = printable(name)
        return root


def _colours(names: list[str]) -> np.ndarray:
    """(classes, 3) in 8 bits. All differ, and water, woods and the like get their usual hues."""
    from matplotlib import colormaps
    from matplotlib.colors import hsv_to_rgb

    later = np.arange(max(len(names) - 20, 0))
    others = np.column_stack([later * 0.618 % 1, 0.45 + later % 3 / 4, 0.95 - later % 4 / 8])
    palette = np.vstack([colormaps["tab20"](range(20))[:, :3], hsv_to_rgb(others)])
    chosen: dict[int, int] = {}
    for number, name in enumerate(names):
        usual = (
            x for words, hues in _USUAL_HUES.items() if re.search(words, name.lower()) for x in hues
        )
        if (hue := next((x for x in usual if x not in chosen.values()), None)) is not None:
            chosen[number] = hue
    order = [*range(0, 20, 2), *range(1, 20, 2), *range(20, len(palette))]
    free = (x for x in order if x not in chosen.values())
    hues = [chosen[number] if number in chosen else next(free) for number in range(len(names))]
    return (255 * palette[hues]).astype(np.uint8)  # type: ignore[no-any-return]
