"""A classifier's stored form: a description in JSON, and its arrays as safetensors."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import flax.linen as nn
import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxconv.calibration import Calibration
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.data.record import TrainingRecord
from jaxconv.errors import reading
from jaxconv.files import as_json, read_json
from jaxconv.models import ConvNet, description
from jaxconv.models.calling import Variables, abstract_variables, check_shapes, has_own_code

DESCRIPTION, WEIGHTS, TREES = "model.json", "weights.safetensors", "trees.ubj"
ReadVariables = Callable[[Variables], dict[tuple[str, ...], Any]]
"""It is given the variables' shapes, and gives newer ones by their paths."""


def files_of(classifier: Any) -> dict[str, Callable[[], bytes]]:
    """By name, with the one that marks a folder as a model first, which appears last."""
    model, variables, preprocessing = (
        classifier.model,
        classifier.variables,
        classifier.preprocessing,
    )
    record, arrays = classifier.trained_on.stored()
    for path, value in flatten_dict(variables).items():
        arrays["/".join(quote(part, safe="") for part in path)] = np.asarray(value, order="C")
    optional = {"mean_image": preprocessing.mean_image, "counts": classifier.calibration.counts}
    arrays |= {name: np.ascontiguousarray(x) for name, x in optional.items() if x is not None}
    facts: dict[str, Any] = {
        "classes": classifier.classes,
        "preprocessing": preprocessing.to_json(),
        "network": description.describe(model),
        "trained_in": classifier.trained_in,
        "trained_on": record,
        "numbered": classifier.numbered,
        "calibration": classifier.calibration.to_json(),
    }
    shape = preprocessing.input_shape
    if has_own_code(model):  # a run stores its classifier at its start, with only frozen variables
        expected = abstract_variables(model, shape)
        if len(jax.tree.leaves(variables)) == len(jax.tree.leaves(expected)):
            facts["sample_outputs"] = description.sample_outputs(model, variables, shape)
    return {DESCRIPTION: as_json(facts).encode, WEIGHTS: partial(safetensors.numpy.save, arrays)}


def read_fields(
    folder: Path, model: nn.Module | None, read_variables: ReadVariables | None
) -> dict[str, Any]:
    """Those of a `Classifier`."""
    stored = read_json(folder / DESCRIPTION)
    with reading(folder / WEIGHTS, "weights"):
        arrays = safetensors.numpy.load_file(folder / WEIGHTS)
    with reading(folder / DESCRIPTION, "a model's description"):
        mean_image = arrays.pop("mean_image", None)
        preprocessing = Preprocessing.from_json(stored["preprocessing"], mean_image)
        record = TrainingRecord.from_stored(stored.get("trained_on"), arrays, preprocessing.canvas)
        calibration = Calibration(
            **stored.get("calibration", {}), counts=arrays.pop("counts", None)
        )
        classes, shape = list(stored["classes"]), preprocessing.input_shape
        if model is None:
            model = description.rebuild(stored["network"], folder)
        elif isinstance(model, ConvNet) and not (folder / TREES).exists():
            model = model.with_classes(len(classes))  # as `fit` did
        expected = abstract_variables(model, shape)
    found = {tuple(map(unquote, name.split("/"))): x for name, x in arrays.items()}
    variables = unflatten_dict(found | (read_variables(expected) if read_variables else {}))
    check_shapes(variables, expected, folder / WEIGHTS)
    if "sample_outputs" in stored and not read_variables:
        outputs = description.sample_outputs(model, variables, shape)
        description.check_outputs(outputs, stored["sample_outputs"], folder)
    return {
        "model": model,
        "variables": variables,
        "preprocessing": preprocessing,
        "classes": classes,
        "trained_on": record,
        "trained_in": stored.get("trained_in", "float32"),
        "numbered": stored.get("numbered", not record),
        "calibration": Calibration()
        if read_variables
        else calibration,  # it is for its own weights
    }
