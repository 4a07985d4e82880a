"""A run's folder: whose it is, what it was started with, and its log of metrics."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from jaxconv.classifier import DESCRIPTION, WEIGHTS
from jaxconv.errors import UserError, reading
from jaxconv.files import check_unused, naming, read_json, replacing, write_json
from jaxconv.parallel.processes import barrier, is_chief
from jaxconv.training.config import TrainConfig, flag
from jaxconv.training.examples import SPLIT_RULE
from jaxconv.training.job import Job

MAY_CHANGE = {
    *("steps", "epochs", "accumulate", "checkpoint_every", "deterministic", "skip_unreadable"),
    *("parallel", "devices", "coordinator", "processes", "process_id"),
    *("weights", "solver", "cache_dir", "cache_size", "overwrite", "any_scale"),
    *("file_column", "label_column", "split_column", "image_folder"),  # the data is compared itself
}
_OR_START_ANEW = "Undo the change to resume it, or give another --out"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.summary = path / "config.json", path / "summary.json"
        self.metrics, self.checkpoints = path / "metrics.jsonl", path / "checkpoints"
        self.model, self.report = path / "model", path / "report.html"
        self._lock = FileLock(path / ".lock", timeout=0)
        # A finished run that has lost its model makes it again, from the last checkpoint.
        has_model = all((self.model / name).exists() for name in (DESCRIPTION, WEIGHTS))
        self.stored, self.was_finished = self._read(), self.summary.exists() and has_model
        self.split_rule = self.stored.get("split_rule", 1) if self.stored else SPLIT_RULE
        barrier("all have seen the folder as it was")

    def __enter__(self) -> Self:
        # Refuse a second run before its long scan.
        if self.config.exists() and not self.was_finished and is_chief():
            self._take()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release(force=True)

    def continued(self, asked: TrainConfig) -> TrainConfig:
        """The settings as they were chosen at the start, unless the user now asks for others."""
        if not self.stored:
            return asked
        first, settings = (asdict(TrainConfig(**self.stored[key])) for key in ("asked", "settings"))
        fixed = {name: value for name, value in settings.items() if name not in MAY_CHANGE}
        if changes := [
            f"{flag(name)} was {fixed[name]} and is now {'not set' if value is None else value}"
            for name, value in asdict(asked).items()
            if name in fixed and value not in (first[name], fixed[name])
        ]:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changes)}. {_OR_START_ANEW}"
            )
        if (asked.steps, asked.epochs) in [(first["steps"], first["epochs"]), (None, None)]:
            fixed |= {"steps": settings["steps"], "epochs": None}
        return replace(asked, **fixed)

    def is_finished(self, job: Job) -> bool:
        """Also refuses a job that is not the one that this folder was started with."""
        if not self.stored:
            return False
        stored, now = self.stored, json.loads(json.dumps(job.identity))
        for key in ("data", "network", "weights"):
            if stored[key] != now[key]:
                change = _difference(stored[key], now[key], key)
                raise UserError(f"{self.path} holds another run: {change}. {_OR_START_ANEW}")
        if job.config.steps == stored["settings"]["steps"] and self.was_finished:
            return True
        if not (saved := self._saved_steps()):
            raise UserError(f"{self.path} has no checkpoints left to go on from. {_OR_START_ANEW}")
        if job.config.steps < max(saved):
            raise UserError(
                f"{self.path} has taken {max(saved):,} steps, and cannot be shortened to "
                f"{job.config.steps:,}. {_OR_START_ANEW}"
            )
        return False

    def start(self, job: Job, asked: TrainConfig) -> None:
        if is_chief():
            self._claim(job, asked)
        barrier("the folder is ours")

    def _claim(self, job: Job, asked: TrainConfig) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._take()
        if self._read() != self.stored:
            raise UserError(f"another run has started in {self.path}: give another --out")
        self.summary.unlink(missing_ok=True)
        if not self.stored:  # they are of a start that left nothing else
            self.drop_kept()
        settings = {"asked": asdict(asked), "settings": asdict(job.config)}
        write_json(self.config, settings | job.identity | {"split_rule": self.split_rule})

    def kept(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """An array that follows from what the run was started with, made once for all restarts."""
        path = self.path / f".kept-{name}.npz"
        if path.exists():
            with reading(path, "saved work; delete it"), np.load(path) as stored:
                return stored["array"]  # type: ignore[no-any-return]
        array = compute()
        if is_chief():
            with replacing(path) as partial, partial.open("wb") as file:
                np.savez(file, array=array)
        return array

    def drop_kept(self) -> None:
        for path in self.path.glob(".kept-*.npz"):
            path.unlink()

    def rewind_metrics(self, length: int) -> None:
        """Drop the rows after a checkpoint: the steps that follow it will be taken again."""
        if is_chief():
            with self.metrics.open("ab") as file:
                file.truncate(min(length, file.tell()))

    def append_metrics(self, rows: Iterable[dict[str, Any]]) -> int:
        """Gives the file's length."""
        if not is_chief():
            return 0
        with naming(self.metrics), self.metrics.open("ab") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
            return file.tell()

    def read_metrics(self) -> list[dict[str, Any]]:
        with self.metrics.open() as lines:
            return [json.loads(line) for line in lines]

    def _read(self) -> dict[str, Any] | None:
        if self.config.exists():
            stored = read_json(self.config)
            # A run that failed before its first checkpoint holds nothing, and may start afresh.
            return (
                stored
                if self._saved_steps() or self.model.exists() or self.summary.exists()
                else None
            )
        check_unused(self.path)
        return None

    def _saved_steps(self) -> list[int]:
        return [int(x.name) for x in self.checkpoints.glob("*") if x.name.isdecimal()]

    def _take(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"another run is using {self.path}: wait for it, or give another --out"
            ) from None


def _difference(old: Any, new: Any, where: str) -> str:
    parts: list[tuple[Any, Any, Any]] = []
    if isinstance(old, dict) and isinstance(new, dict):
        parts = [(key, old.get(key), new.get(key)) for key in old | new]
    elif isinstance(old, list) and isinstance(new, list):
        pairs = enumerate(zip_longest(old, new))
        parts = [(a.get("name") or i if isinstance(a, dict) else i, a, b) for i, (a, b) in pairs]
    for key, before, after in parts:
        if before != after:
            return _difference(before, after, f"{where}/{key}")
    return f"{where} was {old} and is now {new}"
