"""Random changes to training images, made on the device from one key per example."""

from dataclasses import dataclass, fields
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.scipy.ndimage import map_coordinates
from jax.tree_util import Partial

from jaxconv.data.preprocessing import Preprocessing


@dataclass(frozen=True, eq=False)
class Augmentation:
    """With every field at its default, an image is seen as in evaluation.

    Attributes:
        crop: take the crop anywhere on the canvas.
        shift: move it by up to this share of its side more; edges are repeated.
        mirror, flip: reverse left and right, or top and bottom, half of the time.
        zoom: scale by up to 1 + zoom either way.
        shear, rotation: up to this many degrees either way.
        scales: shrink the canvas to a random short side in this range before cropping.
        lighting: (3, 3) directions of colour noise for the first three bands, in pixel levels.
    """

    crop: bool = False
    shift: float = 0.0
    mirror: bool = False
    flip: bool = False
    zoom: float = 0.0
    shear: float = 0.0
    rotation: float = 0.0
    scales: tuple[int, ...] = ()
    lighting: np.ndarray | None = None

    @property
    def at_most_mirrors(self) -> bool:
        others = self.crop, self.shift, self.flip, self.zoom, self.shear, self.rotation, self.scales
        return self.lighting is None and not any(others)

    def of(self, preprocessing: Preprocessing) -> Partial:
        """From (keys, canvases) to inputs, as a pytree whose leaves are the statistics."""
        return Partial(Augmentation.__call__, self, preprocessing.as_arrays())

    def __call__(self, preprocessing: Preprocessing, keys: Array, canvases: Array) -> Array:
        return jax.vmap(partial(self._one, preprocessing))(keys, canvases)

    def _one(self, preprocessing: Preprocessing, key: Array, canvas: Array) -> Array:
        draws = random.uniform(key, (11,), jnp.float32)
        place, coins, amounts, colour, scale = jnp.split(draws, [2, 4, 7, 10])
        crop = preprocessing.crop
        border = np.round(self.shift * np.array(crop)).astype(int)
        room = np.array(preprocessing.margin) * self.crop + 2 * border
        first = np.array(preprocessing.centre) * (not self.crop) - border
        corner = first + (place * (room + 1)).astype(jnp.int32)

        image = preprocessing.normalize(canvas)
        if self.scales:
            image = _jittered(image, crop, self.scales, scale[0], place)
            corner = jnp.zeros(2, jnp.int32)
        if self.zoom or self.shear or self.rotation:
            image = _warp(image, corner, crop, self._matrix(2 * amounts - 1))
        else:
            if border.any():
                image = jnp.pad(image, [(border[0],) * 2, (border[1],) * 2, (0, 0)], "edge")
            for axis in (0, 1):
                image = lax.dynamic_slice_in_dim(image, (corner + border)[axis], crop[axis], axis)
        if self.mirror:
            image = jnp.where(coins[0] < 0.5, image[:, ::-1], image)
        if self.flip:
            image = jnp.where(coins[1] < 0.5, image[::-1], image)
        if self.lighting is not None:
            normal = jax.scipy.special.ndtri(colour.clip(1e-7, None))
            change = normal @ jnp.array(self.lighting, "f4") / jnp.array(preprocessing.std[:3])
            image += jnp.pad(change, (0, image.shape[2] - 3))[None, None]
        return image

    def _matrix(self, amounts: Array) -> Array:
        scale = (1 + self.zoom) ** amounts[0]
        slant = jnp.tan(jnp.radians(self.shear * amounts[1]))
        angle = jnp.radians(self.rotation * amounts[2])
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return scale * jnp.array([[cos - sin * slant, -sin], [sin + cos * slant, cos]])


jax.tree_util.register_dataclass(
    Augmentation, ["lighting"], [x.name for x in fields(Augmentation) if x.name != "lighting"]
)


def _jittered(
    image: Array, crop: tuple[int, int], scales: tuple[int, ...], draw: Array, place: Array
) -> Array:
    factor = (scales[0] + draw * (scales[1] - scales[0])) / min(image.shape[:2])
    corner = place * (factor * jnp.array(image.shape[:2]) - jnp.array(crop))
    shape = *crop, image.shape[2]
    return jax.image.scale_and_translate(
        image, shape, (0, 1), jnp.full(2, factor), -corner, "linear"
    )


def _warp(image: Array, corner: Array, crop: tuple[int, int], matrix: Array) -> Array:
    """The crop at `corner`, transformed about its middle."""
    middle = (np.array(crop, np.float32) - 1) / 2
    rows, columns = np.indices(crop, np.float32) - middle[:, None, None]
    places = [
        matrix[axis, 0] * rows + matrix[axis, 1] * columns + corner[axis] + middle[axis]
        for axis in (0, 1)
    ]
    return jax.vmap(lambda band: map_coordinates(band, places, 1, "nearest"), 2, 2)(image)
