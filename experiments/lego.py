"""Hamzić (2018): six small networks on photos of LEGO bricks."""

import json
from pathlib import Path
from typing import Any

import jaxconv
from experiments.study import Study, required, summary_of
from jaxconv import TrainConfig
from jaxconv.cli import run_command
from jaxconv.models import SmallCNN

CASES = {  # blocks, filters, epochs
    1: (3, 32, 10),
    2: (3, 64, 10),
    3: (3, 64, 20),
    4: (5, 64, 10),
    5: (5, 128, 10),
    6: (5, 128, 20),
}
# The study gives neither the optimizer, the dense layer's size, nor the augmentation's strength.
DENSE = 128
RECIPE: dict[str, Any] = {
    "batch_size": 10,
    "image_size": (48, 64),
    "resize": (48, 64),
    "fit": "warp",
    "optimizer": "adam",
    "lr": 1e-3,
    "mirror": True,
    "shift": 0.0,
    "zoom": 0.1,
    "shear": 5.0,
}


def main(
    config: TrainConfig,
    data: str | None = None,
    out: Path = Path("runs/lego"),
    cases: tuple[int, ...] = tuple(CASES),
) -> None:
    """Train the study's cases; with --folds K, cross-validate them. --help-all lists more.

    Args:
        data: Class folders of bricks.
        cases: From 1 to 6.
    """
    where = "class folders of bricks, such as Joost Hazelzet's 'Images of LEGO Bricks' on Kaggle"
    study = Study("lego", config, required(data, where), out)
    dataset, out, rows = study.dataset, study.out, []
    if not cases or set(cases) - set(CASES):
        raise jaxconv.UserError("--cases are from 1 to 6")
    print("Five unpadded blocks do not fit 48 rows, so cases 4 to 6 are padded.")
    for case in cases:
        (blocks, filters, epochs), run = CASES[case], out / f"case{case}"
        model = SmallCNN(
            blocks=blocks,
            filters=(filters,) * blocks,
            padding="valid" if blocks == 3 else "same",
            batch_norm=False,
            dense=DENSE,
        )
        settings = config.with_defaults(**RECIPE, epochs=epochs)
        row: dict[str, Any] = {"case": f"{case}: {blocks} blocks of {filters}"}
        if config.folds and not config.fold:
            summary = jaxconv.cross_validate(model, dataset, settings, run)
            row |= {"top-1": summary["top1"], "deviation between folds": summary["top1_deviation"]}
        else:
            jaxconv.fit(model, dataset, settings, run)
            summary = summary_of(run)
            last = [
                json.loads(x)["top1"]
                for x in (run / "metrics.jsonl").read_text().splitlines()[-200:]
            ]
            row |= {"train, last 200 batches": sum(last) / len(last), "top-1": summary["top1"]}
            row |= {"steps": summary["steps"], "seconds": summary["seconds"]}
        rows.append(row)
    study.conclude(rows)


if __name__ == "__main__":
    run_command(main, recipe=RECIPE | {"epochs": "10 or 20, by the case"})
