"""An ONNX graph, and the nodes for each kind of layer."""

from contextlib import ExitStack
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np

from jaxconv.errors import UserError
from jaxconv.models import layers as rows
from jaxconv.models.layers import Layer, Shape
from jaxconv.models.table import Branches, Elementwise, Table, is_built_in
from jaxconv.ops.pooling import window_areas

FLOAT, INT64, FLOAT16 = 1, 7, 10  # ONNX's numbers for these types
MOST_BYTES = 2 * 10**9  # in one file: a protobuf message holds 2 GiB
_SMALL_BYTES = 1024


class Graph:
    """Nodes in ONNX's NCHW order. Shapes stay in the table's HWC order."""

    def __init__(self, onnx: Any, variables: dict[str, Any], opset: int) -> None:
        self.onnx, self.variables, self.opset = onnx, variables, opset
        self.float_type: type = np.float32
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}

    @property
    def is_large(self) -> bool:
        return sum(array.nbytes for array in self.constants.values()) > MOST_BYTES

    def add(self, kind: str, *inputs: str | np.ndarray, output: str = "", **settings: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        output = output or f"{kind}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, names, [output], **settings))
        return output

    def save(self, path: Path, shape: tuple, classes: int, metadata: dict[str, str]) -> None:
        """A large one's weights go into PATH.data."""
        helper, tensors = self.onnx.helper, []
        with ExitStack() as stack:
            beside = path.with_name(f"{path.name}.data")
            data = stack.enter_context(beside.open("wb")) if self.is_large else None
            for name, array in self.constants.items():
                is_outside = data and array.nbytes > _SMALL_BYTES
                tensors.append(
                    self._written(data, name, array)
                    if is_outside
                    else self.onnx.numpy_helper.from_array(array, name)
                )

        def value(name: str, *dims: int | str) -> Any:
            return helper.make_tensor_value_info(name, FLOAT, ["batch", *dims])

        ends = [value("images", *shape)], [value(x, classes) for x in ("probabilities", "logits")]
        graph = helper.make_graph(self.nodes, "classifier", *ends, tensors)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=8, producer_name="jaxconv"
        )
        helper.set_model_props(model, metadata)
        path.write_bytes(model.SerializeToString())

    def _written(self, file: Any, name: str, array: np.ndarray) -> Any:
        kind, proto = self.onnx.helper.np_dtype_to_tensor_dtype(array.dtype), self.onnx.TensorProto
        tensor = proto(name=name, dims=array.shape, data_type=kind, data_location=proto.EXTERNAL)
        place = {"location": Path(file.name).name, "offset": file.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        file.write(np.ascontiguousarray(array).data)
        return tensor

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
        name, kind = (
            f"c{len(self.constants)}",
            np.int64 if array.dtype.kind == "i" else self.float_type,
        )
        self.constants[name] = array.astype(kind, copy=False)
        return name


def _by_channel(values: np.ndarray, shape: Shape) -> np.ndarray:
    return np.reshape(values, (-1, 1, 1) if len(shape) == 3 else -1)


def _window(layer: rows.Sliding, shape: Shape) -> dict[str, Any]:
    (top, bottom), (left, right) = layer.padding(shape)
    pads = [top, left, bottom, right]
    return {"kernel_shape": [layer.size] * 2, "strides": [layer.stride] * 2, "pads": pads}
