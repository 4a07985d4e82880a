"""What the studies share: their data and folder, and their results as a table and a chart."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jaxconv import Classifier, TrainConfig, UserError
from jaxconv.cli import Outputs, local_path, print_table, write_csv
from jaxconv.data import Dataset, digits, open_dataset, without_unreadable
from jaxconv.evaluation import method_of, plots

MOST_COLUMNS = 7
"""A wider table is printed on its side."""
RESULTS = ("results.csv", "results.png")

Row = dict[str, Any]
"""Floats are accuracies, as fractions."""


class Study:
    """Opens the data, or else the digits, and checks at once that it may write its `files`."""

    def __init__(
        self,
        name: str,
        config: TrainConfig,
        data: str | None,
        out: Path,
        files: Iterable[str] = RESULTS,
    ) -> None:
        self.dataset = open_dataset(data, **config.table_options) if data else digits()
        self.out, self.method = local_path(out), method_of(config.crops or 1)
        self.outputs = Outputs(f"the {name} study", bool(config.overwrite), self.dataset.inputs)
        self.outputs.check(*(self.out / file for file in files))

    def save(self, figure: Any, name: str) -> None:
        with self.outputs.writing(self.out / name) as partial:
            figure.savefig(partial, format="png")

    def conclude(self, rows: Sequence[Row], chart: str | None = "top-1") -> None:
        """Print the rows, and write results.csv, and results.png with each row's `chart`."""
        rows = [row | {"scored by": self.method} for row in rows] if self.method and chart else rows
        header = list({column: None for row in rows for column in row})
        cells = [[row.get(column, "") for column in header] for row in rows]
        shown = [
            header,
            *([f"{x:.2%}" if isinstance(x, float) else x for x in row] for row in cells),
        ]
        if len(header) > MOST_COLUMNS:
            shown = [*map(list, zip(*shown, strict=True))]
        print_table(shown[0], shown[1:])
        with self.outputs.writing(self.out / "results.csv") as partial:
            write_csv(partial, [header, *cells])
        if chart:
            figure, (axes,) = plots.panels(1, (7, 0.9 + 0.35 * len(rows)))
            shares = {row[header[0]]: row[chart] for row in rows}
            plots.draw_bars(axes, shares, "{:.2%}", f"{chart} accuracy")
            self.save(figure, "results.png")
        print(f"The table, the plots and each run's report are in {self.out}")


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
    rate = summary["images_per_second"]
    return summary | {"seconds": round(images / rate) if rate else 0}
