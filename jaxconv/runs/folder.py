"""A run's folder: whose it is, what it was started with, and the files in it."""

import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from jaxconv.classifier import Classifier
from jaxconv.data.examples import SPLIT_RULE
from jaxconv.errors import UserError, flag, reading
from jaxconv.files import check_unused, naming, read_json, replacing, write_json
from jaxconv.model_files import DESCRIPTION, WEIGHTS
from jaxconv.parallel.processes import barrier, is_chief
from jaxconv.planning.config import DEFAULTS, TrainConfig
from jaxconv.runs import identity, migration
from jaxconv.runs.storage import saved_steps

MAY_CHANGE = {
    *("steps", "epochs", "accumulate", "checkpoint_every", "deterministic", "skip_unreadable"),
    *("parallel", "devices", "coordinator", "processes", "process_id", "tensorboard"),
    *("weights", "solver", "cache_dir", "cache_size", "overwrite", "any_scale"),
    "gradient_precision",
    *("file_column", "label_column", "split_column", "image_folder"),  # the data is compared itself
}
UNTRAINED = "untrained"
"""The subfolder with all of a classifier but its trained weights, until the run is finished."""
_OR_START_ANEW = "Undo the change to resume it, or give another --out"


class RunFolder:
    """Of several processes, only the first writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.summary = path / "config.json", path / "summary.json"
        self.metrics, self.tensorboard = path / "metrics.jsonl", path / "tensorboard"
        self.checkpoints, self.model = path / "checkpoints", path / "model"
        self.report, self.last_history = path / "report.html", path / "checkpoints/history.json"
        self._lock = FileLock(path / ".lock", timeout=0)
        # A finished run that has lost its model makes it again, from the last checkpoint.
        has_model = all((self.model / name).exists() for name in (DESCRIPTION, WEIGHTS))
        self.stored, self.was_finished = self._read(), self.summary.exists() and has_model
        self.split_rule = self.stored["split_rule"] if self.stored else SPLIT_RULE
        barrier("all have seen the folder as it was")

    def __enter__(self) -> Self:
        # Refuse a second run before its long scan.
        if self.config.exists() and not self.was_finished and is_chief():
            self._take()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release(force=True)

    def continued(self, asked: TrainConfig) -> TrainConfig:
        """The settings as they were chosen at the start. Asking for others now is refused."""
        if not self.stored:
            return asked
        first, chosen = (TrainConfig(**self.stored[key]).values() for key in ("asked", "settings"))
        now, fixed = asked.values(), [name for name in DEFAULTS if name not in MAY_CHANGE]

        unsure = set(self.stored.get("recipe_may_differ", ())) - set(asked.given())

        def is_same(name: str) -> bool:
            if name in now:
                return name in unsure or now[name] in (first.get(name), chosen.get(name, ()))
            return name in unsure or first.get(name) in (None, DEFAULTS[name], ())

        if changes := [
            f"{flag(name)} was {chosen.get(name, 'not set')} and is now {now.get(name, 'not set')}"
            for name in fixed
            if not is_same(name)
        ]:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changes)}. {_OR_START_ANEW}"
            )
        settings = {name: now.get(name) for name in MAY_CHANGE}
        settings |= {name: chosen.get(name) for name in fixed}
        if (asked.steps, asked.epochs) in [(first.get("steps"), first.get("epochs")), (None, None)]:
            settings |= {"steps": chosen["steps"], "epochs": None}
        return TrainConfig().with_defaults(**settings)

    def check_same_run(self, steps: int, run_identity: dict[str, Any]) -> None:
        """Refuse a run that is not the one that this folder was started with, or cannot go on."""
        if not self.stored:
            return
        is_extended = steps != self.stored["settings"]["steps"]
        if change := identity.first_change(self.stored, run_identity, is_extended):
            raise UserError(f"{self.path} holds another run: {change}. {_OR_START_ANEW}")
        if self.is_finished_at(steps):
            return
        if not (saved := saved_steps(self.checkpoints)) and self.is_compacted:
            saved = [read_json(self.last_history)["step"]]
        if not saved:
            raise UserError(f"{self.path} has no checkpoints left to go on from. {_OR_START_ANEW}")
        if steps < saved[-1]:
            raise UserError(
                f"{self.path} has taken {saved[-1]:,} steps, and cannot be shortened to "
                f"{steps:,}. {_OR_START_ANEW}"
            )

    @property
    def is_compacted(self) -> bool:
        return self.last_history.exists() and (self.model / WEIGHTS).exists()

    def is_finished_at(self, steps: int) -> bool:
        return bool(self.stored and self.was_finished and steps == self.stored["settings"]["steps"])

    def begin(
        self,
        asked: TrainConfig,
        settings: dict[str, Any],
        run_identity: dict[str, Any],
        untrained: Classifier,
    ) -> None:
        if is_chief():
            self.path.mkdir(parents=True, exist_ok=True)
            self._take()
            if self._read() != self.stored:
                raise UserError(f"another run has started in {self.path}: give another --out")
            self.summary.unlink(missing_ok=True)
            if not self.stored:  # an earlier start that saved nothing may have had other data
                self._delete_computed()
            request = {name: getattr(asked, name) for name in DEFAULTS}
            facts = {"asked": request, "settings": settings, "split_rule": self.split_rule}
            given = asked.given()
            facts["recipe"] = {k: x for k, x in asked.values().items() if k not in given}
            write_json(self.config, facts | run_identity)
            untrained.write(self.path / UNTRAINED)
        barrier("the folder is ours")

    def computed_once(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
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

    def rewind_metrics(self, length: int) -> None:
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

    def save_model(self, classifier: Classifier) -> None:
        if is_chief():
            classifier.write(self.model)

    def finish(self, summary: dict[str, Any]) -> None:
        if is_chief():
            self._delete_computed()
            write_json(self.summary, summary)
            shutil.rmtree(self.path / UNTRAINED)

    def _delete_computed(self) -> None:
        for path in self.path.glob(".kept-*.npz"):
            path.unlink()

    def _read(self) -> dict[str, Any] | None:
        if not self.config.exists():
            check_unused(self.path)
            return None
        stored = read_json(self.config)
        # A run that failed before its first checkpoint holds nothing, and may start afresh.
        if not (saved_steps(self.checkpoints) or self.model.exists() or self.summary.exists()):
            return None
        with reading(self.config, "a run's settings"):
            return migration.config_of(stored)

    def _take(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError(
                f"another run is using {self.path}: wait for it, or give another --out"
            ) from None
