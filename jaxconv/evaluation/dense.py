"""VGG's dense evaluation: the network slides over the whole picture, at one or more scales."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconv.classifier import Classifier
from jaxconv.console import progress
from jaxconv.data.canvas import covering
from jaxconv.data.images import Images
from jaxconv.data.sampling import prefetched, spread
from jaxconv.errors import UserError
from jaxconv.models import ConvNet
from jaxconv.models.calling import Variables, apply_in_evaluation
from jaxconv.models.layers import AdaptivePool, Conv, Dense, Flatten, Layer, Shape

LONGEST = 4  # times the short side; the rest of a panorama is cut off


def fully_convolutional(classifier: Classifier) -> tuple[ConvNet, Variables]:
    """Each dense layer becomes the convolution that covers its whole input."""
    model = classifier.model
    shape: Shape = classifier.preprocessing.input_shape
    if not isinstance(model, ConvNet) or type(classifier) is not Classifier or shape[0] != shape[1]:
        raise UserError("dense evaluation needs a table of layers with a square input")
    layers: list[Layer] = []
    params = dict(classifier.variables["params"])
    for layer in model.layers:
        given, shape = (1, 1, *shape)[-3:], layer.output_shape(shape)
        if isinstance(layer, Dense):
            kernel = params[layer.name]["kernel"].reshape(*given, -1)
            params[layer.name] = params[layer.name] | {"kernel": kernel}
            layer = Conv(layer.name, layer.features, given[0], bias=layer.bias)
        if not (isinstance(layer, Flatten) or (isinstance(layer, AdaptivePool) and given == shape)):
            layers.append(layer)
    sliding = model.clone(layers=(*layers, AdaptivePool(), Flatten()))
    return sliding, classifier.variables | {"params": params}


def log_probabilities(
    classifier: Classifier, images: Images, scales: Sequence[int]
) -> Iterator[np.ndarray]:
    """Scores are averaged over positions, and probabilities over mirror images and scales."""
    model, variables = fully_convolutional(classifier)
    if classifier.levels is not None:
        classifier.screened(images)(spread(len(images), 32))
    variables, preprocessing = (
        jax.device_put(variables),
        replace(classifier.preprocessing, mean_image=None),
    )
    if min(scales) < preprocessing.crop[0]:
        raise UserError(f"--dense takes short sides from {preprocessing.crop[0]} up")
    stride = max(prod(getattr(layer, "stride", 1) for layer in model.layers), 8)

    def load(index: int) -> list[np.ndarray]:
        picture = images.read(index, replace(preprocessing.canvas.hints, side=max(scales)))
        canvases = []
        for side in scales:
            # Whole strides only, so that few shapes have to be compiled.
            sizes = covering(picture.pixels.shape, (side, side))
            rows, columns = (min(x - (x - side) % stride, LONGEST * side) for x in sizes)
            canvas = replace(preprocessing.canvas, size=(rows, columns), fit="crop")
            canvases.append(canvas.prepare(picture, images.name(index), preprocessing.mean))
        return canvases

    @jax.jit
    def both_ways(variables: Variables, canvas: Array) -> Array:
        inputs = preprocessing.normalize(jnp.stack([canvas, canvas[:, ::-1]]))
        logits = apply_in_evaluation(model, classifier.scoring_precision, variables, inputs)
        return jax.nn.log_softmax(logits)

    with progress("Scoring", len(images)) as update:
        for done, canvases in enumerate(prefetched(load, range(len(images))), 1):
            views = np.concatenate([both_ways(variables, canvas) for canvas in canvases])
            yield np.logaddexp.reduce(views, keepdims=True) - np.log(np.float32(len(views)))
            update(done)
