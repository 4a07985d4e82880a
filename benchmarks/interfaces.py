"""Each command from its start to its end, and each Python function, on a folder of pictures."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jaxconv
from jaxconv.cli import note, print_table, run_command


def main(data: Path, /, model: str = "smallcnn", image_size: int = 64, steps: int = 50) -> None:
    """Everything runs twice. The second time finds what the first has compiled or scanned.

    Args:
        data: A folder with train/ and val/, and in each a folder of pictures for every class.
    """
    if not (pictures := sorted(data.glob("val/*/*"))):
        raise jaxconv.UserError(f"{data} must hold the folders train and val")
    config = jaxconv.TrainConfig(image_size=(image_size, image_size), steps=steps)
    training = "--model", model, "--image-size", image_size, "--steps", steps
    val, seconds = data / "val", dict[str, list[str]]()
    for _ in range(2):
        with TemporaryDirectory() as folder:
            run = Path(folder, "run")

            def features(run: Path = run) -> object:
                classifier = jaxconv.load(run)
                return classifier.features(val, classifier.model.heads[-1].name)

            calls: dict[str, Callable[[], object]] = {
                "check": _command("check", data),
                f"train, {steps} steps": _command("train", data, "--out", run, *training),
                "predict, one picture": _command("predict", run, pictures[0]),
                f"predict, {len(pictures)} pictures": _command("predict", run, val),
                "evaluate": _command("evaluate", run, data),
                "attack, 16 pictures": _command("attack", run, *pictures[:16], "--out", f"{run}a"),
                "boost": _command("boost", run, data, "--rounds", 20, "--out", f"{run}b"),
                "fit in Python": partial(jaxconv.fit, model, data, config),
                "evaluate in Python": partial(jaxconv.evaluate, run, data),
                "features in Python": features,
            }
            for name, call in calls.items():
                note(name)
                start = time.perf_counter()
                call()
                seconds.setdefault(name, []).append(f"{time.perf_counter() - start:.1f}")
    print_table([model, "first, s", "second, s"], [(name, *x) for name, x in seconds.items()])


def _command(*arguments: object) -> Callable[[], object]:
    def run() -> None:
        command = [sys.executable, "-m", "jaxconv", *map(str, arguments)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise jaxconv.UserError(f"jaxconv {arguments[0]} failed: {done.stderr}")

    return run


if __name__ == "__main__":
    run_command(main)
