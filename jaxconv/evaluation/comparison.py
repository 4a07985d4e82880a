"""Runs side by side: their scores on the same images, their settings and their curves."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.data.fingerprints import are_copies
from jaxconv.data.images import Images
from jaxconv.errors import reading
from jaxconv.evaluation import pages, plots
from jaxconv.evaluation.metrics import Evaluation, paired_gain, wilson_interval
from jaxconv.files import read_json, replacing
from jaxconv.models import ConvNet, table

SCORES = "scores.npz"
_MOST_LAYERS = 16
_WITHOUT_BEARING = {
    *("coordinator", "process_id", "cache_dir", "cache_size", "overwrite", "tensorboard"),
    *("checkpoint_every", "epochs"),
}


@dataclass(frozen=True, eq=False)
class Scores:
    """Each scored image's name, fingerprint and class, and the rank that a model gave that."""

    names: np.ndarray
    fingerprints: np.ndarray
    labels: np.ndarray
    ranks: np.ndarray

    @classmethod
    def of(cls, evaluation: Evaluation, images: Images, fingerprints: np.ndarray) -> "Scores":
        names = [images.name(row) for row in evaluation.rows.tolist()]
        labels = np.array([name.encode(errors="replace") for name in evaluation.classes])
        encoded = np.array([name.encode(errors="surrogateescape") for name in names])
        return cls(
            encoded,
            fingerprints[evaluation.rows],
            labels[evaluation.labels],
            evaluation.ranks.astype(np.int32),
        )

    def write(self, run: Path) -> None:
        with replacing(run / SCORES) as partial, partial.open("wb") as file:
            np.savez_compressed(file, **vars(self))

    @classmethod
    def read(cls, run: Path) -> "Scores":
        with reading(run / SCORES, "a run's scores"), np.load(run / SCORES) as stored:
            return cls(**stored)

    def beside(self, other: "Scores") -> tuple[np.ndarray, np.ndarray]:
        """Both ranks for the images that they share. Names alone may be those of other data."""
        _, own, theirs = np.intersect1d(self.names, other.names, return_indices=True)
        alike = are_copies(self.fingerprints[own], other.fingerprints[theirs])
        is_same = (self.labels[own] == other.labels[theirs]).all() and 2 * alike.sum() > len(own)
        return (self.ranks[own], other.ranks[theirs]) if is_same else (own[:0], own[:0])


@dataclass(frozen=True, eq=False)
class Entry:
    """A run, or a model without settings and metrics. `scored` says on what."""

    name: str
    scored: str
    scores: Scores
    settings: dict[str, Any]
    layers: dict[str, dict[str, Any]]
    metrics: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, run: Path, scored: str, scores: Scores, model: Classifier) -> "Entry":
        network, layers = model.summary(), _layers_of(model)
        if not ((run / "config.json").exists() and (run / "metrics.jsonl").exists()):
            return cls(name, scored, scores, network, layers)
        summary = read_json(run / "summary.json") if (run / "summary.json").exists() else {}
        settings = (
            network | {"data": summary.get("data")} | read_json(run / "config.json")["settings"]
        )
        with reading(run / "metrics.jsonl", "a run's metrics"):
            lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]  # a live run's may be cut
            return cls(name, scored, scores, settings, layers, [*map(json.loads, lines)])


@dataclass(frozen=True, eq=False)
class Comparison:
    """Each entry is set against the first."""

    entries: Sequence[Entry]

    def rows(self) -> list[dict[str, Any]]:
        """`paired` counts the images shared with the first, on which any `gain` is taken."""
        rows = []
        for entry in self.entries:
            ranks = entry.scores.ranks
            row: dict[str, Any] = {"run": entry.name, "scored": entry.scored, "count": len(ranks)}
            row |= {"top1": float((ranks < 1).mean()), "top5": float((ranks < 5).mean())}
            row["top1_interval"] = wilson_interval(row["top1"], len(ranks))
            if entry is not self.entries[0]:
                own, first = entry.scores.beside(self.entries[0].scores)
                row["paired"] = len(own)
                for k, key in {1: "gain", 5: "top5_gain"}.items() if len(own) else ():
                    row[key], row[f"{key}_interval"] = paired_gain(own < k, first < k)
            rows.append(row)
        return rows

    def differences(self) -> dict[str, list[Any]]:
        """Each setting that is not the same in all, with its values."""
        names = {name: None for entry in self.entries for name in entry.settings}
        values = {name: [entry.settings.get(name) for entry in self.entries] for name in names}
        settings = {
            name: found
            for name, found in values.items()
            if name not in _WITHOUT_BEARING
            and _differ(
                [x.settings.get(name) for x in self.entries if x.metrics or name in x.settings]
            )
        }
        return settings | self._layer_differences()

    def _layer_differences(self) -> dict[str, list[Any]]:
        """Only for networks that are much alike."""
        tables, found = [entry.layers for entry in self.entries], {}
        for name in {name: None for layers in tables for name in layers}:
            rows = [layers.get(name) for layers in tables]
            present = [*filter(None, rows)]
            keys = [k for k in present[0] if any(x.get(k) != present[0][k] for x in present)]
            if keys or None in rows:
                shown = keys or ["type"]
                found[name] = [x and ", ".join(f"{k} {x.get(k)}" for k in shown) for x in rows]
        shared = set(tables[0]).intersection(*tables)
        return (
            found if 2 * len(shared) > max(map(len, tables)) and len(found) <= _MOST_LAYERS else {}
        )

    def tables(self) -> list[list[list[str]]]:
        """The scores and any differing settings, as text under a header."""
        scores = [["run", "scored on", "images", "top-1 (95% interval)", "top-5"]]
        scores[0] += ["gain in points (paired 95% interval)", "on images"]
        for row in self.rows():
            (low, high), gain = row["top1_interval"], "no shared images" if "paired" in row else ""
            if "gain" in row:
                points = (100 * x for x in (row["gain"], *row["gain_interval"]))
                gain = "{:+.2f} ({:+.2f} to {:+.2f})".format(*points)
            top1 = f"{row['top1']:.2%} ({low:.1%} to {high:.1%})"
            scores.append([row["run"], row["scored"], f"{row['count']:,}", top1])
            scores[-1] += [
                f"{row['top5']:.2%}",
                gain,
                f"{row['paired']:,}" if "gain" in row else "",
            ]
        settings = [[name, *map(_shown, values)] for name, values in self.differences().items()]
        header = ["setting", *(entry.name for entry in self.entries)]
        return [scores, [header, *settings]] if settings else [scores]

    def page(self) -> bytes:
        runs = {x.name: (x.metrics, x.settings["batch_size"]) for x in self.entries if x.metrics}
        return pages.render(
            "comparison",
            title="Comparison",
            tables=self.tables(),
            gains=[row for row in self.rows() if "gain" in row],
            first=self.entries[0].name,
            curves=plots.compared_curves(runs) if runs else None,
        )


def _differ(values: list[Any]) -> bool:
    """A setting that is off is as good as one that is not set."""
    return any((value or None) != (values[0] or None) for value in values)


def _layers_of(classifier: Classifier) -> dict[str, dict[str, Any]]:
    """Each layer's plain fields. One without a name is called after its place among its kind."""
    layers = classifier.model.layers if isinstance(classifier.model, ConvNet) else ()
    found, counts = {}, Counter[str]()
    for layer in table.flatten(layers):
        counts[kind := type(layer).__name__] += 1
        plain = {k: x for k, x in vars(layer).items() if isinstance(x, int | float | str)}
        found[f"layer {plain.pop('name', '') or f'{kind} {counts[kind]}'}"] = {"type": kind} | plain
    return found


def _shown(value: object) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return "-" if value is None or not text else text
