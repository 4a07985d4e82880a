from pathlib import Path
from typing import Annotated, Literal

import tyro

import jaxconv
from jaxconv.console import printable
from jaxconv.errors import UserError, check_positive
from jaxconv.files import check_unused, local_path
from jaxconv.outputs import check_outside, write_csv

BATCH = 8


def main(
    model: str,
    paths: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="PATH...")] = (),
    /,
    out: Path = Path("adversarial"),
    method: Literal["fgsm", "pgd", "fool"] = "pgd",
    epsilon: int | None = None,
    steps: int | None = None,
    target: str | None = None,
    seed: int = 0,
) -> None:
    """Change images until a model mistakes them. Success is judged on the saved PNG files.

    Args:
        paths: Image files and folders; none for `fool`, which starts from noise.
        out: A new folder for the pictures and results.csv.
        epsilon: The largest change, in levels of 0 to 255: 4, or 48 for `fool`.
        steps: 10 for `pgd`, and 40 for `fool`.
        target: The class to reach, by name or number, instead of any other.

    Examples:
        jaxconv attack runs/photos photos/cat --method fgsm --epsilon 8
    """
    import numpy as np
    from PIL import Image

    from jaxconv.analysis.attacks import Attacker
    from jaxconv.data.dataset import class_number
    from jaxconv.data.inputs import open_inputs
    from jaxconv.data.loader import Loader
    from jaxconv.data.sampling import in_order
    from jaxconv.data.sources.folders import check_not_a_class

    check_positive(steps=steps)
    fools = method == "fool"
    if bool(paths) == fools or (fools and target is None):
        raise UserError(
            "give images to change, or else --method fool with a --target and no images"
        )
    if method == "fgsm" and (steps or 1) > 1:
        raise UserError("fgsm takes one step: leave out --steps, or use --method pgd")
    check_unused(out := local_path(out))
    check_outside(out, sources := [*map(local_path, paths)])
    images, attacker = open_inputs(paths), Attacker(classifier := jaxconv.load(model))
    check_not_a_class(out, classifier.classes, sources)
    classes, load = classifier.classes, Loader(images, classifier.preprocessing)
    goal = None if target is None else class_number(target, classes)
    epsilon = (48 if fools else 4) if epsilon is None else epsilon
    steps = {"fgsm": 1, "pgd": steps or 10, "fool": steps or 40}[method]
    names = [images.name(index) for index in range(len(images))] or ["noise"]
    before = [-1] if fools else classifier.predict(names).argmax(1).tolist()
    files = [out / f"{number}-{Path(name).stem}.png" for number, name in enumerate(names, 1)]
    for rows in in_order(len(names), BATCH):
        labels = np.array([before[row] if goal is None else goal for row in rows])
        if fools:
            changed = attacker.fool(labels, steps, epsilon, seed)
        else:
            changed = attacker.perturb(
                load(rows), labels, epsilon, steps, targeted=goal is not None
            )
        out.mkdir(parents=True, exist_ok=True)
        for row, picture in zip(rows, attacker.as_pictures(changed), strict=True):
            Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0]).save(files[row])

    results = []
    for name, file, old, found in zip(names, files, before, classifier.predict(files), strict=True):
        new, was = found.argmax(), "" if fools else classes[old]
        success = bool(new != old and goal in (None, new))
        results.append((name, str(file), was, classes[new], round(float(found[new]), 6), success))
        print(printable(f"{name}: {was or 'nothing'} -> {classes[new]} ({found[new]:.1%})"))
    header = "file", "saved", "before", "after", "probability", "success"
    write_csv(out / "results.csv", [header, *results])
    print(f"{sum(row[-1] for row in results)} of {len(results)} succeeded: see {out}")
