"""A classifier as an ONNX graph, written from its table of layers."""

import json
from functools import partial, reduce
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxconv.classifier import Classifier
from jaxconv.data.bands import COLOURS, ENTROPY
from jaxconv.errors import UserError, needs_extra
from jaxconv.files import local_path
from jaxconv.models import ConvNet
from jaxconv.models import layers as rows
from jaxconv.models.layers import Layer, Shape
from jaxconv.models.table import Branches, Elementwise, Table, is_built_in
from jaxconv.ops.pooling import window_areas
from jaxconv.outputs import Outputs

TOLERANCE = 1e-4
_FITS = {"crop": "scale to cover, then centre", "warp": "stretch", "centre": "centre, unscaled"}


def export(classifier: Classifier, path: str | Path, overwrite: bool = False) -> float:
    """Write `images` (batch, height, width, bands) to `probabilities` and `logits`.

    The file appears only if onnxruntime agrees with jaxconv. Gives the logits' relative difference.

    >>> jaxconv.interop.onnx.export(jaxconv.load("runs/photos"), "photos.onnx", True) < 1e-4
    True
    """
    onnx, runtime = (needs_extra(name, "Exporting") for name in ("onnx", "onnxruntime"))
    if not isinstance(classifier.model, ConvNet) or type(classifier) is not Classifier:
        raise UserError("only a network made from a table of layers can be exported")
    outputs, path = Outputs("export", overwrite), local_path(path)
    outputs.check(path)
    graph, preprocessing = _Graph(onnx, classifier.variables), classifier.preprocessing
    shape, names = preprocessing.input_shape, preprocessing.canvas.bands.names
    # Whichever order the weights read colours in, the file takes red, green, blue.
    given = COLOURS if sorted(names) == sorted(COLOURS) else names
    order, mean = [given.index(name) for name in names], np.array(preprocessing.mean)
    if preprocessing.mean_image is not None:
        top, left = preprocessing.centre
        mean = preprocessing.mean_image[top : top + shape[0], left : left + shape[1]]
    x = graph.add("Sub", graph.add("Gather", "images", np.array(order), axis=3), mean)
    x = graph.add("Transpose", graph.add("Div", x, np.array(preprocessing.std)), perm=[0, 3, 1, 2])
    graph.add("Identity", graph.table(classifier.model.layers, x, shape), output="logits")
    graph.add("Softmax", "logits", output="probabilities", axis=1)
    model = graph.model(shape, len(classifier.classes))
    onnx.helper.set_model_props(model, _metadata(classifier, given))

    noise = np.random.default_rng(0).uniform(-2, 2, (2, *shape))
    pixels = (noise * np.maximum(preprocessing.std, np.abs(mean) / 2) + mean).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        inputs = ((pixels - mean) / np.array(preprocessing.std)).astype(np.float32)
        expected = np.asarray(jax.jit(classifier.model.apply)(classifier.variables, inputs))
    with outputs.writing(path) as draft:
        draft.write_bytes(model.SerializeToString())
        session = runtime.InferenceSession(draft, providers=["CPUExecutionProvider"])
        (found,) = session.run(["logits"], {"images": pixels[..., np.argsort(order)].copy()})
        difference = float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-30))
        if not difference <= TOLERANCE:
            raise UserError(
                f"onnxruntime differs from jaxconv by {difference:.1e}: nothing written"
            )
    return difference


def _metadata(classifier: Classifier, bands: tuple[str, ...]) -> dict[str, str]:
    preprocessing, canvas = classifier.preprocessing, classifier.preprocessing.canvas
    sources = dict(zip(canvas.bands.names, canvas.bands.sources, strict=True))
    rule = {
        "size": canvas.scaled_to or canvas.size,
        "fit": _FITS[canvas.fit],
        "filter": f"{canvas.interpolation}, antialiased",
        "then_crop": preprocessing.crop,
        "crop_offset": np.add(preprocessing.centre, canvas.offset).tolist(),
    }
    facts = {
        "classes": classifier.classes,
        "resize": rule,
        "bands": {name: sources[name] for name in bands},
        "pixels": f"the file's own {canvas.depth} values, as float32"
        + "; entropy is in 32nds of a bit" * (ENTROPY in sources.values()),
    }
    return {name: json.dumps(value) for name, value in facts.items()}


class _Graph:
    """Nodes in ONNX's NCHW order. Shapes stay in the table's HWC order."""

    def __init__(self, onnx: Any, variables: dict[str, Any]) -> None:
        self.onnx, self.variables = onnx, variables
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, kind: str, *inputs: str | np.ndarray, output: str = "", **settings: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        output = output or f"{kind}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, names, [output], **settings))
        return output

    def model(self, shape: Shape, classes: int) -> Any:
        helper = self.onnx.helper

        def value(name: str, *dims: int) -> Any:
            return helper.make_tensor_value_info(
                name, self.onnx.TensorProto.FLOAT, ["batch", *dims]
            )

        ends = [value("images", *shape)], [value(x, classes) for x in ("probabilities", "logits")]
        graph = helper.make_graph(self.nodes, "classifier", *ends, self.constants)
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name="jaxconv")

    def table(self, layers: Table, x: str, shape: Shape) -> str:
        for layer in layers:
            x, shape = self._layer(layer, x, shape), layer.output_shape(shape)
        return x

    def _layer(self, layer: Layer, x: str, shape: Shape) -> str:
        params = self.variables["params"].get(getattr(layer, "name", None), {})
        bias = [params["bias"]] if "bias" in params else []
        if not is_built_in(layer):  # though it may derive from one that is
            raise UserError(f"your own {type(layer).__name__} layer cannot be exported")
        match layer:
            case rows.Conv():
                kernel = np.transpose(params["kernel"], (3, 2, 0, 1))
                return self.add(
                    "Conv", x, kernel, *bias, group=layer.groups, **_window(layer, shape)
                )
            case rows.Dense():
                return self.add(
                    "Gemm", self._layer(rows.Flatten(), x, shape), params["kernel"], *bias
                )
            case rows.Flatten():
                maps = self.add("Transpose", x, perm=[0, 2, 3, 1]) if len(shape) == 3 else x
                return self.add("Flatten", maps)
            case rows.BatchNorm():
                running = self.variables["batch_stats"][layer.name]
                arrays = params["scale"], *bias, running["mean"], running["var"]
                return self.add("BatchNormalization", x, *arrays, epsilon=layer.epsilon)
            case rows.LRN():
                x = self.add("Reshape", x, np.array([-1, shape[2] // layer.groups, *shape[:2]]))
                alpha, beta, k = map(float, (layer.scale * layer.size, layer.beta, layer.k))
                x = self.add("LRN", x, size=layer.size, alpha=alpha, beta=beta, bias=k)
                return self.add("Reshape", x, np.array([-1, shape[2], *shape[:2]]))
            case rows.MaxPool():
                return self.add("MaxPool", x, **_window(layer, shape))
            case rows.AvgPool():
                x = self.add("AveragePool", x, count_include_pad=1, **_window(layer, shape))
                areas = window_areas(shape, layer.size, layer.stride, layer.padding(shape))
                return self.add("Mul", x, layer.size**2 / areas)
            case rows.AdaptivePool():
                down, across = layer.matrices(shape)
                return self.add("MatMul", self.add("MatMul", down, x), across.T)
            case rows.Scale():
                x = self.add("Mul", x, _by_channel(params["scale"], shape))
                return self.add("Add", x, _by_channel(bias[0], shape)) if bias else x
            case rows.LayerNorm():
                last, back = ([0, 2, 3, 1], [0, 3, 1, 2]) if len(shape) == 3 else ([0, 1], [0, 1])
                x = self.add("Transpose", x, perm=last)
                x = self.add("LayerNormalization", x, params["scale"], *bias, epsilon=layer.epsilon)
                return self.add("Transpose", x, perm=back)
            case rows.GELU():
                erf = self.add("Erf", self.add("Div", x, np.sqrt(2)))
                twice = self.add("Mul", x, self.add("Add", erf, np.array(1.0)))
                return self.add("Mul", twice, np.array(0.5))
            case rows.Power():
                return self._power(x, layer.scale, layer.shift, layer.power)
            case rows.SpatialLRN():
                pool = rows.AvgPool(layer.size, 1, layer.size // 2)
                mean = self._layer(pool, self.add("Mul", x, x), shape)
                return self.add("Mul", x, self._power(mean, layer.alpha, 1, -layer.beta))
            case Elementwise():
                ends = [self.table(branch, x, shape) for branch in layer.tables]
                for i, coefficient in enumerate(layer.coefficients):
                    ends[i] = self.add("Mul", ends[i], np.array(coefficient, float))
                kind = {"add": "Add", "multiply": "Mul", "maximum": "Max"}[layer.operation]
                return reduce(partial(self.add, kind), ends)
            case Branches(loss_weight=0):
                return self.add("Concat", *(self.table(t, x, shape) for t in layer.tables), axis=1)
            case Branches() | rows.Dropout():  # for training only
                return x
            case rows.ReLU() | rows.Tanh() | rows.Sigmoid():
                return self.add(type(layer).__name__.capitalize(), x)
        raise UserError(f"a {type(layer).__name__} layer cannot be exported")

    def _power(self, x: str, *numbers: float) -> str:
        """(x * scale + shift) ** power."""
        for kind, number in zip(("Mul", "Add", "Pow"), numbers, strict=True):
            x = self.add(kind, x, np.array(number, float))
        return x

    def _constant(self, array: np.ndarray) -> str:
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32, copy=False)
        self.constants.append(self.onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return str(self.constants[-1].name)


def _by_channel(values: np.ndarray, shape: Shape) -> np.ndarray:
    return np.reshape(values, (-1, 1, 1) if len(shape) == 3 else -1)


def _window(layer: rows.Sliding, shape: Shape) -> dict[str, Any]:
    (top, bottom), (left, right) = layer.padding(shape)
    pads = [top, left, bottom, right]
    return {"kernel_shape": [layer.size] * 2, "strides": [layer.stride] * 2, "pads": pads}
