"""All that a GPU should show, in one command: the tests, the main job, `predict`, and the steps."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

import psutil

from benchmarks import photos
from jaxconv.cli import cores, print_table, run_command

Part = Literal["tests", "job", "predict", "steps", "input"]


def main(
    parts: tuple[Part, ...] = get_args(Part),
    minutes: float = 10,
    trial: bool = False,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Run each part in turn. Results are printed as they come, so a late part costs no other.

    Args:
        minutes: What has not finished by then is stopped, and named.
        trial: Tiny sizes and no PyTorch, to try the command itself on any machine.
        out: For the job's summary, and the other benchmarks' files.
    """
    deadline, rows = time.monotonic() + 60 * minutes, []
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        commands = _commands(Path(scratch), out, trial)
        for part in parts:
            began = time.monotonic()
            if part == "job" and began < deadline:
                _generate(Path(scratch, "photos"), *(24, 2) if trial else (25_600, 1000))
            outcome = _run(commands[part], deadline, Path(scratch))
            if part == "job" and outcome == "done":
                summary = Path(scratch, "run/summary.json").read_text()
                (out / "job.json").write_text(summary)
                outcome = f"{json.loads(summary)['images_per_second']:,.0f} images/s"
            rows.append((part, outcome, f"{time.monotonic() - began:.0f}"))
    print_table(["part", "outcome", "seconds"], rows)
    if any(outcome in ("failed", "out of time") for _, outcome, _ in rows):
        sys.exit(1)


def _commands(scratch: Path, out: Path, trial: bool) -> dict[str, list[str]]:
    def command(text: str, full_size: str, tiny: str, *paths: object) -> list[str]:
        return [*shlex.split(f"{text} {tiny if trial else full_size}"), *map(str, paths)]

    side_by_side = f"-n {min(cores(), 12)}"
    job_folders = "--data", scratch / "photos", "--out", scratch / "run"
    return {
        "tests": command("pytest -q -m 'not slow'", side_by_side, "tests/ops -k empty_batch"),
        "job": command(
            "experiments.ksh_imagenet --init paper --devices 1",
            "--steps 4000",
            "--steps 3 --width 0.05 --batch-size 4 --image-size 67",
            *job_folders,
        ),
        "predict": command(
            "benchmarks.predict", "", "--model lenet --images 8 --batch-size 4 --rounds 1"
        ),
        "steps": command(
            "benchmarks.step --no-plain",
            "--rounds 3 --peers cuda-graph",
            "--rounds 1 --models lenet --batch-size 4 --shape 20 24 2 --precision float32 --peers",
            *("--out", out),
        ),
        "input": command(
            "benchmarks.input",
            f"--rounds 2 --images 8192 --workers {cores()}",
            "--rounds 1 --images 8 --workers 1 --no-peer",
            *("--out", out),
        ),
    }


def _generate(folder: Path, count: int, classes: int) -> None:
    """With ImageNet's share of validation images."""
    photos.generate(folder / "train", count, classes)
    photos.generate(folder / "val", max(count // 25, classes), classes, seed=1)


def _run(command: list[str], deadline: float, scratch: Path) -> str:
    print(f"\npython -m {shlex.join(command)}", flush=True)
    environment = os.environ | {"JAXCONV_CACHE": str(scratch / "cache")}
    with subprocess.Popen([sys.executable, "-m", *command], env=environment) as process:
        try:
            return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "done"
        except subprocess.TimeoutExpired:
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            return "out of time"


if __name__ == "__main__":
    run_command(main)
