"""A trained network with everything that it needs to be used, and its stored form."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from math import prod
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import flax.linen as nn
import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxconv import inference
from jaxconv.data.images import Images
from jaxconv.data.inputs import Inputs, open_inputs
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.errors import UserError, reading
from jaxconv.files import read_json, replacing, write_json
from jaxconv.models import ConvNet, table
from jaxconv.models.calling import Variables, abstract_variables
from jaxconv.parallel.devices import scoring_precision
from jaxconv.parallel.layout import Layout

DESCRIPTION, WEIGHTS = "model.json", "weights.safetensors"


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """Architecture, weights, preprocessing and class names.

    Attributes:
        trained_on: an 8-byte digest of each training image, so that evaluation can tell them.
        trained_in: the precision of its training.
        precision: that of its predictions. By default `trained_in` where the devices have it.
        devices: those that it predicts on; by default all of this process.
    """

    model: nn.Module
    variables: Variables
    preprocessing: Preprocessing
    classes: list[str]
    trained_on: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    trained_in: str = field(default="float32", kw_only=True)
    precision: str | None = field(default=None, kw_only=True)
    devices: Sequence[jax.Device] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if unknown := {self.trained_in, self.precision or "float32"} - {"float32", "bfloat16"}:
            raise UserError(f"a precision is float32 or bfloat16, not {unknown.pop()!r}")

    @property
    def scoring_precision(self) -> str:
        return self.precision or scoring_precision(self.trained_in, self._layout.mesh.local_devices)

    def __repr__(self) -> str:
        return f"Classifier({len(self.classes)} classes, input {self.preprocessing.input_shape})"

    def predict(self, inputs: Inputs, crops: int = 1, batch_size: int | None = None) -> np.ndarray:
        """(N, classes) probabilities for files, folders or arrays, in the order given."""
        batches = self.log_probabilities(self._opened(inputs), crops, batch_size)
        return np.exp(np.concatenate([np.empty((0, len(self.classes)), "f4"), *batches]))

    def log_probabilities(
        self, images: Images, crops: int = 1, batch_size: int | None = None
    ) -> Iterator[np.ndarray]:
        return self._stream(None, images, crops, batch_size)

    def features(self, inputs: Inputs, layer: str) -> np.ndarray:
        """(N, features): a named layer's activations, flattened in height, width, channel order."""
        return np.concatenate(list(self.activations(self._opened(inputs), layer)))

    def activations(
        self, images: Images, layer: str, batch_size: int | None = None
    ) -> Iterator[np.ndarray]:
        if not isinstance(self.model, ConvNet):
            raise UserError("only a network made from a table of layers has named layers")
        return (x.reshape(len(x), -1) for x in self._stream(layer, images, 1, batch_size))

    def _opened(self, inputs: Inputs) -> Images:
        return open_inputs(inputs, self.preprocessing.canvas.bands.in_file)

    def _stream(
        self, layer: str | None, images: Images, crops: int, batch_size: int | None
    ) -> Iterator[np.ndarray]:
        layout, loader = self._layout, Loader(images, self.preprocessing)
        size = inference.batch_size_for(
            layout, prod(self.preprocessing.crop), len(images), batch_size
        )
        batches = inference.batches(loader, layout, size)
        return self._forward(layer).stream(self._placed, self._views(crops), batches, len(images))

    def _forward(self, layer: str | None) -> inference.Forward:
        """To a layer's activations, or else to log-probabilities."""
        if layer not in self._compiled:
            if layer is None:
                outputs = inference.outputs_of(self.model, self.scoring_precision)
                outputs = inference.log_probabilities_of(outputs)
            else:  # what is learnt from features must hold on any device
                outputs = inference.outputs_of(self.model.up_to(layer), self.precision or "float32")
            self._compiled[layer] = inference.Forward(self._layout, outputs)
        return self._compiled[layer]

    @cached_property
    def _views(self) -> Callable[[int], list[inference.View]]:
        return cache(partial(inference.views, self._layout, self.preprocessing))

    @cached_property
    def _layout(self) -> Layout:
        return Layout.create("data", self.model, self.devices or jax.local_devices())

    @cached_property
    def _placed(self) -> Variables:
        return self._layout.place(self.variables)

    @cached_property
    def _compiled(self) -> dict[str | None, inference.Forward]:
        return {}

    def save(self, folder: str | Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        arrays = {
            "/".join(quote(part, safe="") for part in path): np.asarray(value, order="C")
            for path, value in flatten_dict(self.variables).items()
        }
        arrays["trained_on"] = self.trained_on
        if self.preprocessing.mean_image is not None:
            arrays["mean_image"] = np.ascontiguousarray(self.preprocessing.mean_image)
        with replacing(folder / WEIGHTS) as file:
            file.write_bytes(safetensors.numpy.save(arrays))
        description = {
            "classes": self.classes,
            "preprocessing": self.preprocessing.to_json(),
            "network": describe(self.model),
            "trained_in": self.trained_in,
        }
        write_json(folder / DESCRIPTION, description)

    @classmethod
    def open(cls, folder: Path, model: nn.Module | None = None) -> "Classifier":
        """`model` is needed for a user's own module, whose code is not stored."""
        stored = read_json(folder / DESCRIPTION)
        with reading(folder / WEIGHTS, "weights"):
            arrays = safetensors.numpy.load_file(folder / WEIGHTS)
            trained_on = arrays.pop("trained_on")
        with reading(folder / DESCRIPTION, "a model's description"):
            preprocessing = Preprocessing.from_json(
                stored["preprocessing"], arrays.pop("mean_image", None)
            )
            network, classes = stored["network"], list(stored["classes"])
            if model is None and "module" in network:
                raise UserError(
                    f"{folder} holds weights for your own module {network['module']}: "
                    "open it in Python with jaxconv.load(path, model=your_module)"
                )
            model = model or ConvNet(table.from_json(network["layers"]), network["image_size"])
            expected = abstract_variables(model, preprocessing.input_shape)
        variables = unflatten_dict(
            {tuple(map(unquote, k.split("/"))): v for k, v in arrays.items()}
        )
        check_shapes(variables, expected, folder / WEIGHTS)
        trained_in = stored.get("trained_in", "float32")
        return cls(model, variables, preprocessing, classes, trained_on, trained_in=trained_in)


def describe(model: nn.Module) -> dict[str, Any]:
    if isinstance(model, ConvNet):
        return {"image_size": model.image_size, "layers": table.to_json(model.layers)}
    return {"module": type(model).__qualname__}


def check_shapes(found: Variables, expected: Variables, source: object) -> None:
    def shapes(variables: Variables) -> dict[str, Sequence[int]]:
        return {name: value.shape for name, value in flatten_dict(variables, sep="/").items()}

    has, needs = shapes(found), shapes(expected)
    for name in {**needs, **has}:
        if has.get(name) != needs.get(name):
            raise UserError(
                f"{source} does not fit the network: for {name} it has {has.get(name, 'nothing')} "
                f"and the network needs {needs.get(name, 'nothing')}"
            )
