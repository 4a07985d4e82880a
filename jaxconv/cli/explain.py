from dataclasses import replace
from pathlib import Path
from typing import Annotated

import tyro

import jaxconv
from jaxconv.errors import UserError
from jaxconv.files import local_path
from jaxconv.outputs import Outputs, write_csv


def main(
    model: str,
    paths: Annotated[list[Path], tyro.conf.arg(metavar="PATH...")],
    /,
    out: Path,
    target: str | None = None,
    layer: str | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    any_scale: bool = False,
) -> None:
    """Draw Grad-CAM over each picture: where the model found the evidence for its answer.

    Args:
        model: A run or a model.
        paths: Image files, and folders to search.
        out: A folder for the pictures, index.html and results.csv.
        target: The class to explain, by name or number, instead of the likeliest.
        layer: The convolution or block to look at; by default the last with maps of 3x3 or more.
        skip_unreadable: Leave out files that cannot be read.
        overwrite: Replace files there even if they are not as explain left them.
        any_scale: Do not refuse 16-bit and float images whose values are unlike training's.

    Examples:
        jaxconv explain runs/photos photos/cat --out explained
    """
    import numpy as np
    from PIL import Image

    from jaxconv.data.inputs import open_inputs
    from jaxconv.data.sources.folders import check_not_a_class
    from jaxconv.data.survey import readable
    from jaxconv.evaluation import pages

    if not paths:
        raise UserError(
            "give images after the model: jaxconv explain runs/photos new.jpg --out why"
        )
    out, sources, images = local_path(out), [*map(local_path, paths)], open_inputs(paths)
    classifier, rows = replace(jaxconv.load(model), any_scale=any_scale), []
    canvas = classifier.preprocessing.canvas
    usable = readable(images, canvas).tolist() if skip_unreadable else range(len(images))
    names = [*map(images.name, usable)]
    files = [out / f"{number}-{Path(name).stem[:60]}.png" for number, name in enumerate(names, 1)]
    outputs = Outputs("explain", overwrite, sources)
    outputs.check(out / "index.html", out / "results.csv", *files)
    check_not_a_class(out, classifier.classes, sources)
    explained = jaxconv.explain(classifier, names, target=target, layer=layer)
    for file, found in zip(files, explained, strict=True):
        both = Image.fromarray(np.hstack([found.picture, found.overlay]))
        with outputs.writing(file) as partial:
            both.save(partial, "png", compress_level=1)
        rows.append((found.file, file.name, found.label, round(found.probability, 6)))
    with outputs.writing(out / "results.csv") as partial:
        write_csv(partial, [("file", "saved", "class", "probability"), *rows])
    with outputs.writing(out / "index.html") as partial:
        partial.write_bytes(
            pages.render("explanations", title="Explanations", model=model, rows=rows)
        )
    print(f"Pictures explained: {len(rows):,}. See {out / 'index.html'}")
