"""`Classifier.predict` on arrays, against onnxruntime and OpenVINO on our own ONNX export."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import jaxconv
from benchmarks import workloads
from benchmarks.sides import Setup, machine, race, speed_ratio
from benchmarks.workloads import Case
from jaxconv.cli import print_table, run_command

BATCH = {"smallcnn": 256, "alexnet": 32, "vgg16": 16, "resnet18": 32, "convnext_tiny": 16}


def main(models: tuple[str, ...] = tuple(BATCH), width: float = 1.0, rounds: int = 5) -> None:
    """Time one image and a batch of each model, in float32 on CPU, each side in its own process."""
    if not find_spec("onnxruntime"):
        raise jaxconv.UserError("onnxruntime is missing: install the `all` extra")
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(", ".join(f"{name} {value}" for name, value in machine().items()))
    peers = {"onnxruntime": onnxruntime_side, "OpenVINO": openvino_side}
    for model in models:
        with TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            jaxconv.interop.onnx.export(workloads.classifier(Case(model, 1, width=width)), path)
            for batch in (1, BATCH.get(model, 32)):
                case = Case(model, batch, train=False, width=width)
                shape = batch, *case.network()[1]
                setups: dict[str, Setup] = {"jaxconv": partial(workloads.predict_side, case, batch)}
                for name, side in peers.items():
                    if find_spec(name.lower()):
                        setups[name] = partial(side, path, shape)
                show(case, race(setups, rounds))


def show(case: Case, timings: dict) -> None:
    rows = [
        (
            name,
            f"{1000 * timing.seconds:,.2f}",
            "{median:.2f}x ({low:.2f} to {high:.2f})".format(
                **speed_ratio(timings["jaxconv"], timing)
            ),
            f"{timing.peak_bytes / 1e9:.2f}",
        )
        for name, timing in timings.items()
    ]
    print_table([str(case), "ms", "jaxconv's gain", "peak GB"], rows)


def _pixels(shape: tuple[int, ...]) -> np.ndarray:
    """The peers are given floats that are ready, where `predict` converts its own."""
    return np.random.default_rng(0).integers(0, 256, shape).astype(np.float32)


def onnxruntime_side(path: Path, shape: tuple[int, ...]) -> Callable[[], object]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return partial(session.run, ["probabilities"], {"images": _pixels(shape)})


def openvino_side(path: Path, shape: tuple[int, ...]) -> Callable[[], object]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment] # or it reports its import
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(shape))  # it is faster with a fixed batch
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return partial(compiled.create_infer_request().infer, [_pixels(shape)], share_inputs=True)


if __name__ == "__main__":
    run_command(main)
