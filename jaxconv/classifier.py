"""A trained network with everything that it needs to be used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import chain
from math import exp, prod
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

from jaxconv import inference
from jaxconv.calibration import Calibration
from jaxconv.data.batching import Batches
from jaxconv.data.images import Images
from jaxconv.data.inputs import Inputs, open_inputs
from jaxconv.data.loader import Loader
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.record import TrainingRecord
from jaxconv.data.screening import Findings, ScreeningLoader, note_unsuited_sizes
from jaxconv.errors import UserError, check_threshold
from jaxconv.files import local_path, replacing
from jaxconv.model_files import DESCRIPTION, TREES, WEIGHTS, ReadVariables, files_of, read_fields
from jaxconv.models import ConvNet, table
from jaxconv.models.calling import (
    Variables,
    abstract_variables,
    check_shapes,
    check_width,
)
from jaxconv.models.naming import name_of
from jaxconv.outputs import Outputs
from jaxconv.parallel.devices import default_precision, scoring_precision
from jaxconv.parallel.layout import Layout, to_host
from jaxconv.training import TrainState


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """Architecture, weights, preprocessing and class names.

    Attributes:
        trained_on: the images that it and its ancestors have learned, which no score counts.
        trained_in: the precision of its training.
        numbered: a data set's class numbers are places in `classes`, whatever the names. That is
            so for Caffe's nets, and for their children that have the same classes.
        calibration: what makes its probabilities honest, and how a threshold did in its test.
        precision: that of its predictions. By default `trained_in` where the devices have it.
        any_scale: do not refuse 16-bit and float images whose values are unlike training's.
        devices: those that it predicts on; by default all of this process.
    """

    model: nn.Module
    variables: Variables
    preprocessing: Preprocessing
    classes: list[str]
    trained_on: TrainingRecord = field(default_factory=TrainingRecord)
    trained_in: str = field(default="float32", kw_only=True)
    numbered: bool = field(default=False, kw_only=True)
    calibration: Calibration = field(default=Calibration(), kw_only=True)
    precision: str | None = field(default=None, kw_only=True)
    any_scale: bool = field(default=False, kw_only=True)
    devices: Sequence[jax.Device] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if unknown := {self.trained_in, self.precision or "float32"} - {"float32", "bfloat16"}:
            raise UserError(f"a precision is float32 or bfloat16, not {unknown.pop()!r}")

    @classmethod
    def from_state(
        cls, model: nn.Module, state: TrainState, batches: Batches, trained_in: str | None = None
    ) -> "Classifier":
        """The result of a loop of your own, with the classes and preprocessing of its `batches`.

        `trained_in` is the `precision` that the step was given, if any.

        >>> stream = jaxconv.data.batches(jaxconv.data.digits(), batch_size=64)
        >>> state = jaxconv.init_state(LeNet(), optax.sgd(0.01), jax.random.key(0), (28, 28, 1))
        >>> jaxconv.Classifier.from_state(LeNet(), state, stream)
        Classifier(10 classes, input (28, 28, 1))
        """
        variables, shape = to_host(state.eval_variables), batches.input_shape
        check_shapes(variables, abstract_variables(model, shape), "the state")
        check_width(model, shape, len(batches.classes))
        return cls(
            model,
            variables,
            batches.preprocessing,
            batches.classes,
            batches.examples.trained_on,
            trained_in=trained_in or default_precision(jax.local_devices()),
        )

    @property
    def scoring_precision(self) -> str:
        return self.precision or scoring_precision(self.trained_in, self._layout.mesh.local_devices)

    def summary(self) -> dict[str, str]:
        """Its network, size and input, in words."""
        count = sum(x.size for x in jax.tree.leaves(self.variables["params"]))
        shape = "x".join(map(str, self.preprocessing.input_shape))
        return {"network": name_of(self.model), "parameters": f"{count:,}", "input": shape}

    def __repr__(self) -> str:
        return f"Classifier({len(self.classes)} classes, input {self.preprocessing.input_shape})"

    def predict(self, inputs: Inputs, crops: int = 1, batch_size: int | None = None) -> np.ndarray:
        """(N, classes) probabilities for files, folders or arrays, in the order given.

        An image in which every pixel is missing gets the same probability for all classes.

        >>> jaxconv.load("runs/photos").predict("photos/cat").shape
        (20, 2)
        """
        images, findings = self._opened(inputs), Findings()
        batches = self.log_probabilities(images, crops, batch_size, findings)
        probabilities = np.exp(np.concatenate([np.empty((0, len(self.classes)), "f4"), *batches]))
        probabilities[list(findings.empty)] = 1 / len(self.classes)
        return probabilities

    def classify(self, inputs: Inputs, threshold: float = 0.0) -> list[str | None]:
        """Each image's likeliest class, or None if its probability is below the `threshold`.

        >>> jaxconv.load("runs/photos").classify("photos/cat", threshold=0.5)[0] in ("cat", "dog")
        True
        """
        check_threshold(threshold)
        findings = Findings()
        rows = chain.from_iterable(self.log_probabilities(self._opened(inputs), findings=findings))
        names = [self.classes[x.argmax()] if exp(x.max()) >= threshold else None for x in rows]
        return [None if index in findings.empty else name for index, name in enumerate(names)]

    def log_probabilities(
        self,
        images: Images,
        crops: int = 1,
        batch_size: int | None = None,
        findings: Findings | None = None,
    ) -> Iterator[np.ndarray]:
        batches = self._stream(None, images, crops, batch_size, findings)
        return map(self.calibration.applied, batches)

    def features(self, inputs: Inputs, layer: str) -> np.ndarray:
        """(N, features): a named layer's activations, flattened in height, width, channel order."""
        shape = table.output_shape(self._up_to(layer).layers, self.preprocessing.input_shape)
        batches = self.activations(self._opened(inputs), layer)
        return np.concatenate([np.empty((0, prod(shape)), "f4"), *batches])

    def activations(
        self,
        images: Images,
        layer: str,
        batch_size: int | None = None,
        findings: Findings | None = None,
    ) -> Iterator[np.ndarray]:
        batches = self._stream(layer, images, 1, batch_size, findings)
        return (x.reshape(len(x), -1) for x in batches)

    @property
    def levels(self) -> np.ndarray | None:
        """The scale that images must be on. Models of format 1 have only their normalisation."""
        mean, std = self.preprocessing.mean, self.preprocessing.std
        if self.any_scale or self.preprocessing.canvas.depth == "uint8":
            return None
        if self.trained_on.levels is None and any(mean):
            return np.array([[mean, std]])
        return self.trained_on.levels

    def screened(self, images: Images, findings: Findings | None = None) -> ScreeningLoader:
        loader = Loader(images, self.preprocessing)
        return ScreeningLoader(loader, self.levels, findings or Findings())

    def canvases(self, images: Images, indices: np.ndarray | None = None) -> np.ndarray:
        """A split's images at the size and in the bands from which the inputs are cropped."""
        load = Loader(images, self.preprocessing)
        return load(np.arange(len(images)) if indices is None else indices)

    def _up_to(self, layer: str) -> ConvNet:
        if not isinstance(self.model, ConvNet):
            raise UserError("only a network made from a table of layers has named layers")
        return self.model.up_to(layer)

    def _opened(self, inputs: Inputs) -> Images:
        return open_inputs(inputs, self.preprocessing.canvas.bands.in_file)

    def _stream(
        self,
        layer: str | None,
        images: Images,
        crops: int,
        batch_size: int | None,
        findings: Findings | None,
    ) -> Iterator[np.ndarray]:
        forward, views, canvas = self._forward(layer), self._views(crops), self.preprocessing.canvas
        pixels, loader = prod(self.preprocessing.crop), self.screened(images, findings)
        size = inference.batch_size_for(self._layout, pixels, len(images), batch_size)
        batches = inference.batches(loader, self._layout, size)
        yield from forward.stream(self._placed, views, batches, len(images))
        patch_size = self.trained_on.patch_size or (
            canvas.size if canvas.bands.in_file > 3 else None
        )
        note_unsuited_sizes(images, loader.sizes, canvas, patch_size)

    def _forward(self, layer: str | None) -> inference.Forward:
        """To a layer's activations, or else to log-probabilities."""
        if layer not in self._compiled:
            if layer is None:
                outputs = inference.outputs_of(self.model, self.scoring_precision)
                outputs = inference.log_probabilities_of(outputs)
            else:  # what is learnt from features must hold on any device
                outputs = inference.outputs_of(self._up_to(layer), self.precision or "float32")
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

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """It replaces only what `save` left there unchanged, unless it is told to `overwrite`.

        >>> jaxconv.load("runs/photos").save("models/photos")
        """
        folder, outputs = local_path(folder), Outputs("save", overwrite, cure="overwrite=True")
        if (folder / "model" / DESCRIPTION).exists() or (folder / "checkpoints").exists():
            raise UserError(f"{folder} holds a run: save to another folder")
        with outputs.in_turn(folder):  # every process of a loop may save the same model
            outputs.check(folder / DESCRIPTION, folder / WEIGHTS)
            if (folder / TREES).exists() and TREES not in self._files():
                if not overwrite:
                    raise UserError(
                        f"{folder} holds a boosted model: give another, or pass overwrite=True"
                    )
                (folder / TREES).unlink()
            self.write(folder, outputs.writing)

    def write(
        self, folder: Path, writing: Callable[[Path], AbstractContextManager[Path]] = replacing
    ) -> None:
        """Into a folder that is the caller's own. No file is replaced until all are written."""
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            for name, content in self._files().items():
                stack.enter_context(writing(folder / name)).write_bytes(content())

    def _files(self) -> dict[str, Callable[[], bytes]]:
        return files_of(self)

    @classmethod
    def open(
        cls,
        folder: Path,
        model: nn.Module | None = None,
        read_variables: ReadVariables | None = None,
    ) -> "Classifier":
        """`model` is needed for a user's own module, whose code is not stored."""
        return cls(**read_fields(folder, model, read_variables))
