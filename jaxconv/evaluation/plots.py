"""Figures, made without pyplot so that no window opens and no global state changes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxconv.evaluation.metrics import MOST_TABULATED_CLASSES, Evaluation
from jaxconv.evaluation.pictures import mosaic

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def panels(columns: int, size: tuple[float, float], rows: int = 1) -> tuple["Figure", Any]:
    """A figure, and a flat list of its axes."""
    from matplotlib.figure import Figure

    figure = Figure(size, dpi=130, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def curves(metrics: Sequence[dict[str, Any]]) -> "Figure":
    """Loss, accuracy and rate. Training values are averaged down to about a hundred points."""
    has_rate = all("lr" in row for row in metrics)  # a user's optimizer may keep it to itself
    figure, (loss, accuracy, *rate) = panels(3 if has_rate else 2, (10.5, 3))
    validated = [row for row in metrics if "val_loss" in row]

    smoothed = partial(_smoothed, metrics)
    for axes, title, key in [(loss, "Loss", "loss"), (accuracy, "Top-1 accuracy", "top1")]:
        axes.plot(smoothed("step"), smoothed(key), label="training batches")
        if validated:
            points = [(row["step"], row[f"val_{key}"]) for row in validated]
            axes.plot(*zip(*points, strict=True), ".-", label="validation")
        axes.set(title=title, xlabel="step", ylim=(0, None))
    accuracy.set_ylim(0, 1.02)
    accuracy.yaxis.set_major_formatter("{x:.0%}")
    loss.legend(frameon=False)
    for axes in rate:
        axes.plot(smoothed("step"), smoothed("lr"))
        axes.set(title="Learning rate", xlabel="step", ylim=(0, None))
    return figure


def compared_curves(runs: Mapping[str, tuple[Sequence[dict[str, Any]], int]]) -> "Figure":
    """From each run's metrics and batch size, over the images that it has seen."""
    titles = {"loss": "Training loss", "top1": "Training top-1", "val_top1": "Validation top-1"}
    shown = [key for key in titles if any(key in row for rows, _ in runs.values() for row in rows)]
    figure, axes = panels(len(shown), (10.5, 3.2 + 0.25 * -(-len(runs) // 3)))
    for panel, key in zip(axes, shown, strict=True):
        for number, (metrics, batch_size) in enumerate(runs.values()):
            if rows := [row for row in metrics if key in row]:
                images, style = (
                    batch_size * np.array(_smoothed(rows, "step")),
                    ".-" if "val" in key else "-",
                )
                panel.plot(images, _smoothed(rows, key), style, color=f"C{number}")
        panel.set(title=titles[key], xlabel="images seen", xlim=(0, None))
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.locator_params("x", nbins=4)
        if key != "loss":
            panel.yaxis.set_major_formatter("{x:.0%}")
    place: Any = {"loc": "outside lower center", "ncols": 3, "frameon": False}
    for text in figure.legend(axes[0].lines, [*runs], **place).get_texts():
        text.set_parse_math(False)
    return figure


def _smoothed(metrics: Sequence[dict[str, Any]], key: str) -> list[float]:
    values = np.array([row[key] for row in metrics], float)
    return [window.mean() for window in np.array_split(values, min(len(values), 100))]


def filters_by_tower(filters: np.ndarray, towers: int) -> "Figure":
    columns = 16 if len(filters) > 48 else 12
    rows = -(-len(filters) // towers // columns)
    figure, axes = panels(1, (8, towers * (0.45 + 8 * rows / columns)), rows=towers)
    for tower, (panel, part) in enumerate(zip(axes, np.split(filters, towers), strict=True), 1):
        panel.imshow(mosaic(part, columns), interpolation="nearest")
        panel.set_title(f"conv1, tower {tower}")
        panel.set_axis_off()
    return figure


def shares(confusion: np.ndarray) -> np.ndarray:
    return confusion / confusion.sum(1, keepdims=True).clip(1)


def draw_confusion(axes: Any, confusion: np.ndarray, classes: Sequence[str], title: str) -> None:
    """Row-normalised, in percent."""
    axes.imshow(normalised := shares(confusion), cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(normalised):
        text = f"{100 * share:.0f}" if share >= 0.005 else ""
        axes.text(
            column, row, text, ha="center", va="center", size=7, c="w" if share > 0.5 else "k"
        )
    axes.set_xticks(range(len(classes)), classes, rotation=90, size=7, parse_math=False)
    axes.set_yticks(range(len(classes)), classes, size=7, parse_math=False)
    axes.set_xlabel("predicted class, % of the row", size=8)
    axes.set_ylabel("true class", size=8)
    axes.set_title(title, size=9)


def draw_bars(axes: Any, values: Mapping[str, float], form: str, title: str, **style: Any) -> None:
    """From the top down, each with its value in the format `form`."""
    axes.bar_label(axes.barh(list(values), values.values(), **style), fmt=form, padding=3)
    axes.set(title=title, xticks=[], xmargin=0.14)
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()


def draw_picture(axes: Any, pixels: np.ndarray, title: str = "") -> None:
    axes.imshow(pixels[..., 0] if pixels.shape[2] == 1 else pixels, cmap="gray", vmin=0, vmax=255)
    axes.set_title(title, size=9, parse_math=False)
    axes.set_axis_off()


def large_confusion(evaluation: Evaluation) -> "Figure":
    """For too many classes to name. The root scale keeps rare confusions visible.

    Beyond the picture's resolution, neighbouring classes share a cell.
    """
    from matplotlib.colors import PowerNorm

    count = len(evaluation.classes)
    together = -(-count // MOST_TABULATED_CLASSES)
    confusion = np.zeros((-(-count // together),) * 2)
    np.add.at(confusion, (evaluation.labels // together, evaluation.predicted // together), 1)
    figure, (axes,) = panels(1, (9.6, 8.6))
    image = axes.imshow(
        shares(confusion),
        cmap="Blues",
        norm=PowerNorm(0.5, 0, 1),
        interpolation="nearest",
        extent=(-0.5, count - 0.5, count - 0.5, -0.5),
    )
    axes.set(xlabel="predicted class number", ylabel="true class number")
    figure.colorbar(image, shrink=0.6, format="{x:.0%}")
    return figure
