"""What the studies share: a run as a row of results, and those rows as a table and a chart."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxconv import Classifier, TrainConfig
from jaxconv.cli.tables import print_table, write_csv
from jaxconv.data import Dataset
from jaxconv.data.survey import without_unreadable
from jaxconv.errors import UserError
from jaxconv.evaluation import plots

MOST_COLUMNS = 7
"""A wider table is printed on its side."""

Row = dict[str, Any]
"""Floats are accuracies, as fractions."""


def required(data: str | None, where: str) -> str:
    if data is None:
        raise UserError(f"this study needs --data: {where}")
    return data


def usable(dataset: Dataset, classifier: Classifier, config: TrainConfig) -> Dataset:
    """The images that training kept."""
    return (
        without_unreadable(dataset, classifier.preprocessing.canvas)
        if config.skip_unreadable
        else dataset
    )


def summary_of(run: Path) -> Row:
    """The run's summary, with the seconds that its training loop took."""
    summary: Row = json.loads((run / "summary.json").read_text())
    images = (
        summary["steps"] * json.loads((run / "config.json").read_text())["settings"]["batch_size"]
    )
    return summary | {
        "seconds": round(images / summary["images_per_second"]) if summary["steps"] > 1 else 0
    }


def conclude(out: Path, rows: Sequence[Row], chart: str | None = "top-1") -> None:
    """Print the rows, and write results.csv, and results.png with a bar for each row's `chart`."""
    header = list({column: None for row in rows for column in row})
    cells = [[row.get(column, "") for column in header] for row in rows]
    shown = [header, *([f"{x:.2%}" if isinstance(x, float) else x for x in row] for row in cells)]
    if len(header) > MOST_COLUMNS:
        shown = [*map(list, zip(*shown, strict=True))]
    print_table(shown[0], shown[1:])
    out.mkdir(parents=True, exist_ok=True)
    with (out / "results.csv").open("w", encoding="utf-8", newline="") as file:
        write_csv(file, [header, *cells])
    if chart:
        figure, (axes,) = plots.panels(1, (7, 0.9 + 0.35 * len(rows)))
        shares = {row[header[0]]: row[chart] for row in rows}
        plots.draw_bars(axes, shares, "{:.2%}", f"{chart} accuracy")
        figure.savefig(out / "results.png")
    print(f"The table, the plots and each run's report are in {out}")
