"""Everything between a picture and a network's input. A model is stored with one of these."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconv.data.canvas import Canvas, Size

_STATISTICS = ("mean", "std", "mean_image")


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The network reads a `crop` of (canvas - mean) / std.

    Attributes:
        mean_image: if there is one, it has the canvas's shape and takes the place of `mean`.
    """

    canvas: Canvas
    crop: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mean_image: np.ndarray | None = None

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return *self.crop, self.canvas.shape[2]

    @property
    def margin(self) -> Size:
        return self.canvas.size[0] - self.crop[0], self.canvas.size[1] - self.crop[1]

    @property
    def centre(self) -> Size:
        return self.margin[0] // 2, self.margin[1] // 2

    def as_arrays(self) -> "Preprocessing":
        """A pytree of float32 arrays, which a compiled function can take as an argument."""
        arrays: dict[str, Any] = {
            name: np.asarray(value, np.float32)
            for name in _STATISTICS
            if (value := getattr(self, name)) is not None
        }
        return replace(self, **arrays)

    def normalize(self, canvases: Array) -> Array:
        offset = self.mean if self.mean_image is None else self.mean_image
        mean, std = (
            lax.broadcast_to_rank(jnp.array(x, "f4"), canvases.ndim) for x in (offset, self.std)
        )
        return (canvases.astype(jnp.float32) - mean) / std

    def cropped(self, canvases: np.ndarray) -> np.ndarray:
        """The centre crop of one or several."""
        (top, left), (height, width) = self.centre, self.crop
        return canvases[..., top : top + height, left : left + width, :]

    def view(self, canvases: Array, number: int | Array = 0) -> Array:
        """One of the ten crops: the centre, the four corners, then their mirror images."""
        rows, columns = self.margin
        corners = jnp.array([self.centre, (0, 0), (0, columns), (rows, 0), (rows, columns)])
        top, left = corners[number % 5]
        shape = (len(canvases), *self.input_shape)
        zero = jnp.zeros_like(top)
        crops = lax.dynamic_slice(self.normalize(canvases), (zero, top, left, zero), shape)
        return jnp.where(number < 5, crops, crops[:, :, ::-1])

    def to_json(self) -> dict[str, Any]:
        return {
            "canvas": asdict(self.canvas),
            "crop": self.crop,
            "mean": self.mean,
            "std": self.std,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], mean_image: np.ndarray | None) -> "Preprocessing":
        canvas, crop = Canvas.from_json(stored["canvas"]), tuple(stored["crop"])
        return cls(canvas, crop, tuple(stored["mean"]), tuple(stored["std"]), mean_image)


jax.tree_util.register_dataclass(Preprocessing, _STATISTICS, ("canvas", "crop"))
