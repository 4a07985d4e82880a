"""The whole `jaxconv train` command, against a plain PyTorch script with its model and recipe."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import jaxconv
from benchmarks.sides import KEEP_MEMORY
from benchmarks.workloads import rows_of
from jaxconv.cli import note, print_table, run_command


def main(
    data: Path,
    /,
    model: str = "smallcnn",
    image_size: int = 64,
    epochs: int = 10,
    batch_size: int = 32,
    lr: float = 0.003,
    rounds: int = 3,
) -> None:
    """Time each from its start to its end, in turns. Both validate and save after every epoch.

    Args:
        data: A folder with train/ and val/, and in each a folder of pictures for every class.
        rounds: The first also fills jaxconv's caches of compiled programs, if they are empty.
    """
    if not (data / "train").is_dir() or not (data / "val").is_dir():
        raise jaxconv.UserError(f"{data} must hold the folders train and val")
    dataset = jaxconv.data.open_dataset(data)
    network = jaxconv.models.by_name(model, num_classes=len(dataset.classes))
    epoch = len(dataset.splits["train"].labels) // batch_size
    flags = f"""--model {model} --image-size {image_size} --resize {image_size}
        --steps {epochs * epoch} --validate-every {epoch} --batch-size {batch_size}
        --optimizer adam --lr {lr} --augment False --mirror True"""
    recipe = {"data": str(data), "epochs": epochs, "batch": batch_size, "lr": lr}
    recipe["rows"] = rows_of(network.layers, (image_size, image_size, 3))
    results: dict[str, list[tuple[float, float]]] = {"jaxconv train": [], "PyTorch": []}
    for seed in range(rounds):
        note(f"Round {seed + 1} of {rounds}")
        with TemporaryDirectory() as out:
            command = ["jaxconv", "train", str(data), "--out", out, "--seed", str(seed)]
            seconds, _ = _timed([*command, *flags.split()])
            top1 = json.loads(Path(out, "summary.json").read_text())["top1"]
            results["jaxconv train"].append((seconds, top1))
            given = json.dumps(recipe | {"out": f"{out}/model.pt"})
            seconds, printed = _timed(["benchmarks.plain_script"], given, **KEEP_MEMORY)
            results["PyTorch"].append((seconds, float(printed)))
    medians = {name: median(seconds for seconds, _ in runs) for name, runs in results.items()}
    rows = [
        (
            name,
            ", ".join(f"{seconds:.1f}" for seconds, _ in runs),
            f"{medians[name] / medians['jaxconv train']:.2f}x",
            ", ".join(f"{top1:.1%}" for _, top1 in runs),
        )
        for name, runs in results.items()
    ]
    print_table([f"{model}, {epochs} epochs", "seconds", "jaxconv's gain", "top-1"], rows)


def _timed(module: list[str], given: str = "", **environment: str) -> tuple[float, str]:
    """The script's allocator keeps freed memory, which is its best. The command is as it comes."""
    command, start = [sys.executable, "-m", *module], time.perf_counter()
    done = subprocess.run(
        command, input=given, env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        raise jaxconv.UserError(f"{module[0]} failed: {done.stderr}")
    return time.perf_counter() - start, done.stdout


if __name__ == "__main__":
    run_command(main)
