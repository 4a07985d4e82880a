"""Adversarial images, by FGSM and PGD, and fooling images from noise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jax import Array

from jaxconv.classifier import Classifier
from jaxconv.errors import UserError
from jaxconv.models.calling import Variables, apply_in_evaluation


@dataclass(frozen=True, eq=False)
class Attacker:
    """Changes canvases: pictures at the size that the model stores, which it reads unresized.

    >>> attacker = jaxconv.analysis.Attacker(jaxconv.load("runs/photos"))
    >>> attacker.fool(targets=np.array([1]), steps=2).dtype.name
    'uint8'
    """

    classifier: Classifier

    def __post_init__(self) -> None:
        canvas = self.classifier.preprocessing.canvas
        if type(self.classifier) is not Classifier:
            raise UserError("trees have no gradient: attack the network that they were grown on")
        whole = sorted(map(str, canvas.bands.sources)) == list("012"[: canvas.bands.in_file])
        if canvas.depth != "uint8" or canvas.bands.in_file not in (1, 3) or not whole:
            raise UserError(
                "attacks are saved as PNG, so they need a model of 8-bit grey or colour"
            )

    def perturb(
        self,
        canvases: np.ndarray,
        labels: np.ndarray,
        epsilon: int,
        steps: int = 1,
        targeted: bool = False,
    ) -> np.ndarray:
        """Move each pixel by at most `epsilon` levels, away from `labels` or towards them.

        One step is FGSM, and more are PGD. Steps are whole levels, so saving loses nothing.
        """
        if not 0 <= epsilon <= 255 or steps < 1:
            raise UserError("--epsilon is from 0 to 255 pixel levels, and --steps at least 1")
        pixels = canvases.astype(np.float32)
        low, high = np.maximum(pixels - epsilon, 0), np.minimum(pixels + epsilon, 255)
        for step in range(steps * bool(epsilon)):
            # Long strides first, then single levels; in all about 2.5 epsilon.
            stride = min(max(round(5 * epsilon * (steps - step) / steps**2), 1), epsilon)
            rise = np.sign(self._gradient(self._variables, pixels, labels))
            pixels = np.clip(pixels + (stride if targeted else -stride) * rise, low, high)
        return pixels.astype(np.uint8)

    def fool(
        self, targets: np.ndarray, steps: int = 40, epsilon: int = 48, seed: int = 0
    ) -> np.ndarray:
        """Uniform noise, changed until the model sees `targets` in it."""
        shape = len(targets), *self.classifier.preprocessing.canvas.shape
        noise = np.random.default_rng(abs(seed)).integers(0, 256, shape, np.uint8)
        return self.perturb(noise, targets, epsilon, steps, targeted=True)

    def as_pictures(self, canvases: np.ndarray) -> np.ndarray:
        """With the bands in a file's order."""
        return canvases[..., np.argsort(self.classifier.preprocessing.canvas.bands.read)]

    @cached_property
    def _variables(self) -> Variables:
        return jax.device_put(self.classifier.variables)  # type: ignore[no-any-return]

    @cached_property
    def _gradient(self) -> Callable[..., Array]:
        model, preprocessing = self.classifier.model, self.classifier.preprocessing

        def log_odds(variables: Variables, pixels: Array, labels: Array) -> Array:
            """Its gradient has the signs of the log-probability's, and never underflows."""
            logits = apply_in_evaluation(model, "float32", variables, preprocessing.view(pixels))
            own = jax.nn.one_hot(labels, logits.shape[1], dtype=bool)
            return logits.sum(where=own) - jax.nn.logsumexp(logits, 1, where=~own).sum()

        return jax.jit(jax.grad(log_odds, 1))
