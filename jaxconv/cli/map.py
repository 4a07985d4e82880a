from dataclasses import replace
from pathlib import Path
from typing import Literal

import jaxconv
from jaxconv.cli.tables import print_table
from jaxconv.errors import check_positive


def main(
    model: str,
    scene: Path,
    /,
    out: Path,
    stride: int | None = None,
    patch_size: int | None = None,
    nodata: float | None = None,
    overwrite: bool = False,
    devices: int | None = None,
    precision: Literal["float32", "bfloat16"] | None = None,
    any_scale: bool = False,
) -> None:
    """Classify a scene patch by patch, into a GeoTIFF of class numbers and confidence.

    Args:
        model: A run or a model.
        scene: A GeoTIFF, or any other raster of GDAL's, with the bands of the training images.
        out: The .tif file. The classes' areas (.csv) and a preview (.png) go beside it.
        stride: Pixels between patches; by default a whole patch. Half takes four times as long.
        patch_size: By default that of the training tiles.
        nodata: The value of missing pixels, in place of the file's own.
        overwrite: Replace those files even if they are not as map left them.
        precision: By default that of training, on devices that have it; else float32.
        any_scale: Do not refuse a scene whose values are unlike training's.

    Examples:
        jaxconv map runs/photos scene.tif --out map.tif --stride 8
    """
    check_positive(devices=devices)
    chosen = jaxconv.find_devices(devices)
    classifier = replace(
        jaxconv.load(model), devices=chosen, precision=precision, any_scale=any_scale
    )
    result = jaxconv.map_scene(
        classifier,
        scene,
        out,
        stride=stride,
        patch_size=patch_size,
        nodata=nodata,
        overwrite=overwrite,
    )
    rows = [
        (
            x["class"],
            x["number"],
            f"{x['pixels']:,}",
            f"{x['share']:.1%}",
            "-" if x["km2"] is None else f"{x['km2']:,.4f}",
        )
        for x in result.areas()
        if x["pixels"]
    ]
    print_table(["class", "number", "pixels", "share", "km2"], rows)
    print(f"Wrote {out}, with {out.stem}.csv and {out.stem}.png beside it")
