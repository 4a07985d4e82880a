"""How each layout scales: its speed, traffic and memory, and a projection to many GPUs."""

import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Literal, get_args

import jaxconv
from benchmarks import processes, workloads
from benchmarks.projection import LAYOUTS, PER_GPU, projected
from benchmarks.sides import SHARED_ENVIRONMENT, machine, race
from benchmarks.step import GPU_REPEATS
from benchmarks.workloads import Case
from jaxconv.cli import cores, note, print_table, replacing, run_command

Part = Literal["processes", "devices", "projection"]
Model = Literal["alexnet", "vgg16"]
Row = dict[str, Any]
Job = tuple[Part, Row, Callable[[], float]]
"""A row without its speed, and how to measure that."""
CPU_BATCH = {"alexnet": 32, "vgg16": 8}
TITLES = {
    "processes": "Weak scaling over processes, each with its own GPU or core",
    "devices": "On the devices of one process",
    "projection": "A projection of the efficiency",
}


def main(
    parts: tuple[Part, ...] = get_args(Part),
    models: tuple[Model, ...] = get_args(Model),
    devices: tuple[int, ...] = (),
    strong: bool = False,
    width: float | None = None,
    gradient_precision: Literal["float32", "bfloat16"] = "float32",
    step_ms: tuple[float, float] = (3.9, 26.5),
    link_gb_per_second: tuple[float, float] = (450, 50),
    minutes: float = 4,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Measure how the layouts scale. Each row is kept as it comes, and the same command resumes.

    Args:
        parts: Several processes beside PyTorch's DDP; the devices of one process; projected.
        devices: The counts to try beside 1. By default all GPUs, or 2 and 8 CPU devices.
        strong: Divide one device's batch among them, where weak scaling gives it to each.
        width: Of the nets that are timed: 1, but 1/16 on CPU devices. Traffic is the full net's.
        step_ms: For the projection: one GPU's step of AlexNet and VGG-16, at 128 images.
        link_gb_per_second: For the projection: a GPU's inside its host, and a host's to others.
        minutes: No row is begun after that.
        out: For scaling.json and scaling.png.
    """
    os.environ.update(SHARED_ENVIRONMENT)
    deadline, file = time.monotonic() + 60 * minutes, out / "scaling.json"
    found = jaxconv.find_devices(None, cpu_default=max(devices, default=8))
    on_gpus = found[0].platform != "cpu"
    counts = [x for x in devices or ([len(found)] if on_gpus else [2, 8]) if 1 < x <= len(found)]
    cases = [
        Case(x, PER_GPU if on_gpus else CPU_BATCH[x], repeats=GPU_REPEATS if on_gpus else 1)
        for x in models
    ]
    cases = [replace(x, width=width or 1, gradient_precision=gradient_precision) for x in cases]
    narrow = [replace(x, width=width or (1 if on_gpus else 1 / 16)) for x in cases]
    jobs = [*over_processes(cases, counts, on_gpus)] if "processes" in parts else []
    jobs += over_devices(narrow, counts, strong, found) if "devices" in parts else []

    setting = machine() | {"device": found[0].device_kind, "gradients": gradient_precision}
    results: dict[str, Any] = {"setting": setting}
    if "projection" in parts:
        steps = {model: ms for model, ms in zip(LAYOUTS, step_ms, strict=True) if model in models}
        results["projection"] = projected(steps, *link_gb_per_second)
    earlier = json.loads(file.read_text()) if file.exists() else {}
    earlier = earlier if earlier.get("setting") == setting else {}
    results |= {part: earlier[part] for part in TITLES if part in earlier and part not in parts}
    unfinished = set(earlier.get("unfinished", ()))  # the rows of a finished part are measured anew
    results["unfinished"] = sorted(unfinished | set(parts))
    out.mkdir(parents=True, exist_ok=True)
    left = []
    for part, row, measure in jobs:
        known = [
            x["images/s"]
            for x in earlier.get(part, ())
            if part in unfinished and row.items() <= x.items()
        ]
        if not known and time.monotonic() > deadline:
            left.append(part)
            continue
        rate, rows = known[0] if known else measure(), results.setdefault(part, [])
        alone = rate if row["count"] == 1 else rows[-1]["images/s"] / rows[-1]["speed-up"]
        rows.append(row | {"images/s": rate, "speed-up": rate / alone})
        note(f"{row['model']}, {row['layout']}, {row['count']} {part}: {rate:,.1f} images/s")
        if not known:
            save(results, file)
    save(results | {"unfinished": sorted((unfinished - set(parts)) | set(left))}, file)

    overhead = "" if on_gpus else "shared cores: overhead only"
    for name in filter(results.get, TITLES):
        show(TITLES[name] + f" ({overhead})" * (name == "devices" and not on_gpus), results[name])
    plot(results, models, overhead, out / "scaling.png")
    if left:
        print(f"Out of time, with {len(left)} rows left: the same command goes on with them")


def over_processes(cases: list[Case], counts: list[int], on_gpus: bool) -> Iterator[Job]:
    """On CPU only the last model, and only as many processes as there are cores."""
    counts = counts if on_gpus else [x for x in counts if x <= cores()][-1:]
    for case in cases if on_gpus else cases[-1:]:
        sides = [("data", 1), *product(LAYOUTS[case.model], counts)]
        sides += product(["DDP"], [1, *counts]) if has_pytorch(on_gpus) else []
        for side, count in filter(_is_possible, sides):
            row = {"model": case.model, "layout": side, "count": count, "width": case.width}
            yield "processes", row, partial(processes.images_per_second, case, side, count, on_gpus)


def over_devices(cases: list[Case], counts: list[int], strong: bool, found: list) -> Iterator[Job]:
    for case in cases:
        network, precision = Case(case.model, 1).network(), jaxconv.default_precision(found)
        how: Any = {"precision": precision, "gradient_precision": case.gradient_precision}
        sides = [("data", 1), *product(LAYOUTS[case.model], counts)]
        for layout, count in filter(_is_possible, sides):
            copies = 1 if strong else count
            sent = jaxconv.bytes_sent(layout, *network, count, PER_GPU * copies, **how)
            timed = replace(case, batch=case.batch * copies)
            row = {
                "model": case.model, "layout": layout, "count": count,
                "MB held": bytes_held(layout, *network, found[:count]) / 1e6,
                "MB sent": sum(sent) / 1e6, "width": case.width, "batch": timed.batch,
            }  # fmt: skip
            yield "devices", row, partial(images_per_second, timed, layout, count)


def has_pytorch(on_gpus: bool) -> bool:
    if not find_spec("torch"):
        return False
    return not on_gpus or bool(import_module("torch").cuda.is_available())


def _is_possible(side: tuple[str, int]) -> bool:
    """Towers come in pairs, and the dense layers have 4,096 outputs to divide."""
    layout, count = side
    return not {"towers": count % 2, "hybrid": 4096 % count}.get(layout)


def images_per_second(case: Case, layout: str, count: int) -> float:
    side = partial(workloads.jaxconv_side, case, layout=layout, devices=count)
    return case.batch * case.repeats / race({layout: side}, 3, seconds=0.3)[layout].seconds


def bytes_held(layout: str, model: Any, shape: tuple[int, int, int], devices: list) -> int:
    """The weights and their momentum, on one device."""
    import jax

    start = partial(jaxconv.init_state, model, workloads.sgd(), jax.random.key(0), shape)
    arrays = jax.tree.leaves(
        jaxconv.Layout.create(layout, model, devices).abstract(jax.eval_shape(start))
    )
    return sum(4 * prod(x.sharding.shard_shape(x.shape)) for x in arrays)


def save(results: dict[str, Any], file: Path) -> None:
    with replacing(file) as draft:
        draft.write_text(json.dumps(results, indent=1))


def show(title: str, rows: list[Row]) -> None:
    def cell(value: object) -> object:
        return (
            f"{value:,.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2}f}"
            if isinstance(value, float)
            else value
        )

    print(title)
    print_table(list(rows[0]), [[cell(row.get(column, "")) for column in rows[0]] for row in rows])


def plot(results: dict[str, Any], models: tuple[Model, ...], caveat: str, path: Path) -> None:
    from jaxconv.evaluation.plots import panels

    charts = [
        ("devices", "count", "MB sent", "MB sent by each device in a step"),
        ("devices", "count", "images/s", f"images/s\n{caveat}".strip()),
        ("projection", "GPUs", None, "projected efficiency\ndashed: gradients in bfloat16"),
    ]
    if not (charts := [chart for chart in charts if chart[0] in results]):
        return
    figure, axes = panels(len(charts), (3.7 * len(charts), 3 * len(models)), rows=len(models))
    for panel, (model, (part, x, y, title)) in zip(axes, product(models, charts), strict=True):
        for layout, (gradients, style) in product(
            LAYOUTS[model], [("float32", "o-"), ("bfloat16", "--")]
        ):
            line = [
                (row[x], row[y or layout])
                for row in results[part]
                if (row["model"], row.get("gradients", "float32")) == (model, gradients)
                and (row.get("layout", layout) == layout or row[x] == 1)
            ]
            colour = f"C{LAYOUTS['alexnet'].index(layout)}"
            if line:
                panel.semilogx(*zip(*line, strict=True), style, c=colour, label=layout, base=2)
        panel.xaxis.set_major_formatter("{x:.0f}")
        panel.set(xlabel="devices" if y else x, ylim=(0, None if y else 1.02))
        panel.set_title(f"{model}: {title}", fontsize=10)
    solid = [line for line in axes[0].lines if line.get_linestyle() == "-"]
    axes[0].legend(handles=solid, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    run_command(main)
