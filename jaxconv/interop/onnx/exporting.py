"""Writing the file, in a precision, and running it."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, get_args

import jax
import numpy as np

from jaxconv import inference
from jaxconv.classifier import Classifier
from jaxconv.console import note, progress
from jaxconv.data.images import Arrays, Images, Subset
from jaxconv.data.sampling import in_order, prefetched, spread
from jaxconv.errors import UserError, needs_extra
from jaxconv.files import local_path
from jaxconv.interop.onnx.graph import FLOAT, FLOAT16, Graph
from jaxconv.interop.onnx.inputs import Inputs
from jaxconv.models import ConvNet
from jaxconv.outputs import Outputs

Precision = Literal["float32", "float16", "int8"]
TOLERANCE, HALF_TOLERANCE = 1e-4, 0.05
_BATCH, _CALIBRATION_IMAGES = 8, 128


def export(
    classifier: Classifier,
    path: str | Path,
    overwrite: bool = False,
    *,
    resize: bool = False,
    nodata: float | None = None,
    precision: Precision = "float32",
    sample: Images | None = None,
) -> float:
    """Write `images` (batch, height, width, bands) to `probabilities` and `logits`.

    The file appears only if onnxruntime agrees with jaxconv. Gives the logits' relative difference.
    Over 2 GB, the weights go beside it into PATH.data. int8 takes its ranges from the `sample`.

    >>> jaxconv.interop.onnx.export(jaxconv.load("runs/photos"), "photos.onnx", True) < 1e-4
    True
    """
    onnx, _ = (needs_extra(name, "Exporting") for name in ("onnx", "onnxruntime"))
    if not isinstance(classifier.model, ConvNet) or type(classifier) is not Classifier:
        raise UserError("only a network made from a table of layers can be exported")
    if precision not in get_args(Precision):
        raise UserError(f"a precision is float32, float16 or int8, not {precision!r}")
    if precision == "int8" and sample is None:
        raise UserError("int8 takes its ranges from real images: give --data")
    outputs, path = Outputs("export", overwrite), local_path(path)
    outputs.check(path)
    inputs = Inputs(classifier.preprocessing, resize, nodata)
    graph = _graph_of(onnx, classifier, inputs, precision == "float16")
    if graph.is_large and precision == "int8":
        raise UserError("int8 is made from a float32 file of up to 2 GB: use --precision float16")
    files = [path, path.with_name(f"{path.name}.data")] if graph.is_large else [path]
    outputs.check(*files)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export", dir=path.parent) as scratch, ExitStack() as stack:
        facts = inputs.metadata() | {"classes": json.dumps(classifier.classes)}
        graph.save(draft := Path(scratch, path.name), inputs.shape, len(classifier.classes), facts)
        difference = _difference(draft, classifier, inputs)
        if not difference <= (HALF_TOLERANCE if precision == "float16" else TOLERANCE):
            raise UserError(
                f"onnxruntime differs from jaxconv by {difference:.1e}: nothing written"
            )
        if precision == "int8":
            assert sample is not None
            chosen = Subset(sample, spread(len(sample), _CALIBRATION_IMAGES))
            _quantize(draft, _batches(classifier, inputs, chosen))
            difference = _difference(draft, classifier, inputs)
        for file in files:
            Path(scratch, file.name).replace(stack.enter_context(outputs.writing(file)))
    if graph.is_large:
        note(f"An ONNX file holds 2 GB, so the weights are in {files[1]}: keep the two together")
    return difference


def log_probabilities(path: Path, classifier: Classifier, images: Images) -> Iterator[np.ndarray]:
    """From onnxruntime, on the CPU, with a file that was exported from this classifier."""
    session = _session(path)
    is_resized = session.get_inputs()[0].shape[1] == "height"
    nodata = json.loads(session.get_modelmeta().custom_metadata_map["nodata"])
    inputs, done = Inputs(classifier.preprocessing, is_resized, nodata and float(nodata)), 0
    with progress("Scoring the export", len(images)) as update:
        for batch in _batches(classifier, inputs, images):
            (logits,) = session.run(["logits"], {"images": batch})
            yield logits - np.logaddexp.reduce(logits, 1, keepdims=True)
            update(done := done + len(batch))


def _graph_of(onnx: Any, classifier: Classifier, inputs: Inputs, is_half: bool) -> Graph:
    graph = Graph(onnx, classifier.variables, opset=18 if inputs.resize else 17)
    x, shape = inputs.add_to(graph), classifier.preprocessing.input_shape
    if is_half:  # after the normalisation, since 16-bit pixels do not fit it
        x, graph.float_type = graph.add("Cast", x, to=FLOAT16), np.float16
    x = graph.table(classifier.model.layers, x, shape)
    if is_half:
        x, graph.float_type = graph.add("Cast", x, to=FLOAT), np.float32
    graph.add("Div", x, np.array(float(classifier.calibration.temperature)), output="logits")
    graph.add("Softmax", "logits", output="probabilities", axis=1)
    return graph


def _batches(classifier: Classifier, inputs: Inputs, images: Images) -> Iterator[np.ndarray]:
    """As the file's user would make them. With `resize` each picture is a batch."""
    preprocessing, canvas = classifier.preprocessing, classifier.preprocessing.canvas

    def load(rows: np.ndarray) -> np.ndarray:
        if not inputs.resize:
            canvases = preprocessing.cropped(classifier.canvases(images, rows))
            return canvases[..., inputs.supplied].astype(np.float32, order="C")
        picture = images.read(int(rows[0]), replace(canvas.hints, side=0))
        bands = canvas.prepare_unscaled(picture, images.name(int(rows[0])), preprocessing.mean)
        pixels = np.zeros((1, *bands.shape[:2], canvas.bands.in_file), np.float32)
        pixels[0][..., canvas.bands.read] = bands[..., canvas.bands.measured]
        return pixels

    return prefetched(load, in_order(len(images), 1 if inputs.resize else _BATCH))


def _difference(path: Path, classifier: Classifier, inputs: Inputs) -> float:
    """On noise of the canvas's size, which nobody resizes, relative to the largest logit."""
    preprocessing, canvas = classifier.preprocessing, classifier.preprocessing.canvas
    mean, std = (
        np.array(x)[canvas.bands.measured] for x in (preprocessing.mean, preprocessing.std)
    )
    noise = np.random.default_rng(0).uniform(-2, 2, (2, *canvas.size, len(mean)))
    values = noise * np.maximum(std, np.abs(mean) / 2) + mean
    if canvas.depth != "float32":
        values = values.round().clip(np.iinfo(canvas.depth).min, np.iinfo(canvas.depth).max)
    pixels = np.zeros((2, *canvas.size, canvas.bands.in_file), canvas.depth)
    pixels[..., canvas.bands.read] = values
    images = Arrays(pixels if inputs.nodata is None else np.ma.masked_equal(pixels, inputs.nodata))
    logits = jax.jit(inference.outputs_of(classifier.model, "float32"))
    view = preprocessing.as_arrays(), 0
    expected = np.asarray(logits(classifier.variables, view, classifier.canvases(images)))
    expected = expected / classifier.calibration.temperature
    session = _session(path)
    found = [
        session.run(["logits"], {"images": x})[0] for x in _batches(classifier, inputs, images)
    ]
    return float(
        np.abs(np.concatenate(found) - expected).max() / max(np.abs(expected).max(), 1e-30)
    )


def _session(path: Path, simplified: Path | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if simplified:
        options.optimized_model_filepath = str(simplified)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _quantize(path: Path, batches: Iterator[np.ndarray]) -> None:
    """In place. Convolutions and dense layers compute in integers, scaled by channel."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({"images": batch} for batch in batches), None)

    _session(path, folded := path.with_name("folded"))  # batch norm goes into the kernels
    logging.disable(max(before := logging.root.manager.disable, logging.WARNING))
    try:
        quantization.quantize_static(
            folded,
            path,
            Reader(),
            op_types_to_quantize=["Conv", "Gemm", "Relu", "MaxPool"],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            reduce_range=True,  # 8-bit weights overflow the sums of processors without VNNI
            extra_options={"CalibMovingAverage": True},  # the batches' mean range
        )
    finally:
        logging.disable(before)
