"""Strong and weak scaling of each layout: traffic, memory, speed, and a projection to many GPUs."""

import json
import os
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

from benchmarks import pinned, workloads
from benchmarks.sides import SHARED_ENVIRONMENT, machine, race
from benchmarks.workloads import Case
from jaxconv.cli import note, print_table, run_command

LAYOUTS = {"alexnet": ("data", "towers", "hybrid"), "vgg16": ("data", "hybrid")}
PER_DEVICE = {"alexnet": 128, "vgg16": 32}
Model = Literal["alexnet", "vgg16"]
Row = dict[str, Any]


def main(
    parts: tuple[Literal["devices", "processes", "projection"], ...] = (
        "devices",
        "processes",
        "projection",
    ),
    models: tuple[Model, ...] = ("alexnet", "vgg16"),
    devices: tuple[int, ...] = (1, 2, 4, 8),
    width: float | None = None,
    step_ms: tuple[float, float] = (8.0, 27.0),
    link_gb_per_second: float = 12.5,
    out: Path = Path("runs/benchmarks"),
) -> None:
    """Measure how the layouts scale.

    Args:
        parts: On the devices of one process; one and two pinned processes beside DDP; projected.
        width: Of the nets that are timed: 1, or 1/16 on CPU. Traffic is always for the full net.
        step_ms: For the projection: one GPU's step of AlexNet at 128 images, and VGG-16 at 32.
        link_gb_per_second: For the projection: what each GPU can send.
        out: For scaling.json and scaling.png.
    """
    os.environ.update(SHARED_ENVIRONMENT)
    results: dict[str, Any] = {"machine": machine()}
    if "processes" in parts:
        results["processes"] = pinned.weak_scaling(Case("vgg16", 8))
        show("Weak scaling of VGG-16, each process pinned to its own core", results["processes"])
    if "devices" in parts:
        results["devices"], is_virtual = on_devices(models, devices, width)
        caveat = ". CPU devices share cores: these speeds show overhead only" if is_virtual else ""
        show(f"On the devices of one process{caveat}", results["devices"])
        results["timings_are_overhead_only"] = is_virtual
    if "projection" in parts:
        seconds = {model: ms / 1000 for model, ms in zip(LAYOUTS, step_ms, strict=True)}
        results["projection"] = projected({m: seconds[m] for m in models}, 1e9 * link_gb_per_second)
        show(
            f"A projection, for steps of {step_ms} ms and {link_gb_per_second} GB/s",
            results["projection"],
        )
    out.mkdir(parents=True, exist_ok=True)
    (out / "scaling.json").write_text(json.dumps(results, indent=1))
    plot(results, models, out / "scaling.png")


def on_devices(
    models: tuple[Model, ...], counts: tuple[int, ...], width: float | None
) -> tuple[list[Row], bool]:
    from benchmarks import traffic
    from jaxconv import find_devices

    found, rows, timings = find_devices(None, cpu_default=max(counts)), [], {}
    is_virtual, alone = found[0].platform == "cpu", 0.0
    for model, mode, count in product(models, ("weak", "strong"), sorted({1, *counts})):
        for layout in LAYOUTS[model][: 1 if count == 1 else None] if count <= len(found) else ():
            note(f"{model}, {mode}, {layout} on {count}")
            case = Case(model, PER_DEVICE[model] * (count if mode == "weak" else 1))
            program = traffic.compiled_abstractly(case, layout, found[:count])
            sent = traffic.in_program(program.as_text())
            expected = traffic.by_formula(case, layout, count, 4 if is_virtual else 2)
            if is_virtual and abs(sent - expected) > 0.001 * expected:
                raise AssertionError(f"the program sends {sent} bytes, and the formula {expected}")
            timed = replace(
                case,
                batch=case.batch // (4 if is_virtual else 1),
                width=width or (1 / 16 if is_virtual else 1),
            )
            if (key := (timed, layout, count)) not in timings:
                side = partial(workloads.jaxconv_side, timed, layout=layout, devices=count)
                timings[key] = race({layout: side}, rounds=3, seconds=0.3)[layout]
            rate = timed.batch / timings[key].seconds
            alone = rate if count == 1 else alone
            rows.append({
                "model": model, "scaling": mode, "layout": layout, "devices": count,
                "batch": case.batch, "MB sent": sent / 1e6, "by formula": expected / 1e6,
                "MB held": program.memory_analysis().alias_size_in_bytes / 1e6,
                "timed width": timed.width, "timed batch": timed.batch, "images/s": rate,
                "efficiency": rate / alone / count,
                "compile s": timings[key].first_call - timings[key].seconds,
            })  # fmt: skip
    return rows, is_virtual


def projected(step_seconds: dict[Any, float], link: float) -> list[Row]:
    """Weak-scaling efficiency if sending does not overlap computing, with bfloat16 activations."""
    from benchmarks.traffic import by_formula

    rows = []
    for (model, step), count in product(step_seconds.items(), (8, 16, 32, 64, 128, 256)):
        case = Case(model, PER_DEVICE[model] * count)
        shares = {x: step / (step + by_formula(case, x, count, 2) / link) for x in LAYOUTS[model]}
        rows.append(
            {"model": model, "GPUs": count, **shares, "best": max(shares, key=shares.__getitem__)}
        )
    return rows


def show(title: str, rows: list[Row]) -> None:
    def cell(value: object) -> object:
        return (
            f"{value:,.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2}f}"
            if isinstance(value, float)
            else value
        )

    print(title)
    print_table(list(rows[0]), [[cell(row.get(column, "")) for column in rows[0]] for row in rows])


def plot(results: dict[str, Any], models: tuple[Model, ...], path: Path) -> None:
    from jaxconv.evaluation.plots import panels

    overhead = "\n(shared cores: overhead only)" * results.get("timings_are_overhead_only", False)
    charts = [
        ("devices", "devices", "MB sent", "MB sent by each device in a step"),
        ("devices", "devices", "images/s", f"images/s, weak scaling{overhead}"),
        ("projection", "GPUs", None, "projected efficiency"),
    ]
    if not (charts := [chart for chart in charts if chart[0] in results]):
        return
    figure, axes = panels(len(charts), (3.7 * len(charts), 3 * len(models)), rows=len(models))
    for panel, (model, (part, x, y, title)) in zip(axes, product(models, charts), strict=True):
        rows = [r for r in results[part] if r["model"] == model and r.get("scaling") != "strong"]
        for layout in LAYOUTS[model]:
            line = [r for r in rows if r.get("layout", layout) == layout or r[x] == 1]
            colour = f"C{LAYOUTS['alexnet'].index(layout)}"
            panel.semilogx(
                [r[x] for r in line],
                [r[y or layout] for r in line],
                "o-",
                color=colour,
                label=layout,
                base=2,
            )
        panel.xaxis.set_major_formatter("{x:.0f}")
        panel.set(xlabel=x, ylim=(0, None if y else 1))
        panel.set_title(f"{model}: {title}", fontsize=10)
    axes[0].legend(frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    run_command(main)
