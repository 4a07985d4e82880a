"""What a kernel is told beside its arrays: tuples of integers, with all strides in floats."""

from typing import NamedTuple

from jaxconv.ops.windows import Padding

Shape = tuple[int, ...]

SPARE = 16
"""The widest vector. In scratch memory a row may be read and written this far past its end."""
ROWS = 6
"""A matrix product keeps so many rows of sums in registers, and reads on to the last of them."""
STRIP, DEPTHWISE_CHANNELS = 7, 32
"""A depthwise convolution keeps so many pixels' sums in registers, and takes so many channels."""


class Work(NamedTuple):
    """How a call is cut up, which may depend on the cores. The results never depend on it.

    Each of the `tasks` takes a block of so many `rows` (tiles, pixels or lines of them), `inputs`
    and `outputs`. A thread has `scratch` floats, in which rows of channels are `pitch` apart.
    """

    tasks: int
    scratch: int
    rows: int = 0
    inputs: int = 0
    outputs: int = 0
    pitch: int = 0


def whole_vectors(floats: int) -> int:
    return floats + -floats % SPARE


class Tiles(NamedTuple):
    """An array of images as numbered windows, each of `rows` x `columns` pixels.

    An image has `down` x `across` of them, `step` apart, the first at (-top, -left). Outside its
    `height` and `width` it is zero. `transform` is a number in TRANSFORMS, or -1 for none.
    """

    start: int
    image_stride: int
    row_stride: int
    pixel_stride: int
    height: int
    width: int
    rows: int
    columns: int
    step: int
    top: int
    left: int
    down: int
    across: int
    transform: int = -1

    @classmethod
    def of(cls, maps: Shape, window: Shape, step: int, padding: Padding, grid: Shape) -> "Tiles":
        _, height, width, channels = maps
        strides = height * width * channels, width * channels, channels
        (rows, columns), (down, across), ((top, _), (left, _)) = window, grid, padding
        return cls(0, *strides, height, width, rows, columns, step, top, left, down, across)

    @property
    def overlap(self) -> int:
        return self.rows - self.step

    def flipped(self) -> "Tiles":
        """Read from the last pixel to the first."""
        span = (self.height - 1) * self.row_stride + (self.width - 1) * self.pixel_stride
        return self._replace(
            start=self.start + span, row_stride=-self.row_stride, pixel_stride=-self.pixel_stride
        )


TRANSFORMS = [
    (kind, points, terms)
    for points in (4, 6, 7, 8)
    for kind in ("input", "interpolate", "evaluate", "collect")
    for terms in ([points] if kind in ("input", "interpolate") else range(2, points))
]
"""Winograd's, along one axis: between a window of `terms` pixels and so many `points`."""


class Convolution(NamedTuple):
    """So many `tiles` of the input `x` and the output `y`, and one of `w` for each input channel.

    `inputs` and `outputs` are those of one group. There are `side` x `side` of Winograd's points,
    or one for a direct convolution. The kernel's gradient is summed in `parts` runs of tiles.
    Tiles of `y` that overlap are added, so a block must then hold whole images.
    """

    x: Tiles
    w: Tiles
    y: Tiles
    tiles: int
    groups: int
    inputs: int
    outputs: int
    side: int
    relu: int = 0
    parts: int = 0
    is_matrix: int = 0


class Layout(NamedTuple):
    """Where matrices stand in scratch memory: one for each point, `plane` apart."""

    start: int
    pitch: int
    plane: int


def convolution_scratch(plan: Convolution, work: Work) -> tuple[Layout, Layout, Layout, int, int]:
    """After a row for the bias: the matrices of x, w and y; room for one tile; and the end."""
    points = plan.side * plan.side
    depth = work.inputs * (plan.w.rows * plan.w.columns if plan.side == 1 else 1)
    # An odd number of cache lines between rows, and between planes, spreads them over the cache.
    narrow = (depth + 2 * SPARE - 1) // SPARE * SPARE | SPARE
    wide = (work.outputs + SPARE - 1) // SPARE * SPARE | SPARE
    rows = work.rows + ROWS - 1
    x = Layout(wide, narrow, rows * narrow | SPARE)
    w = Layout(x.start + points * x.plane, wide, (depth + ROWS - 1) * wide | SPARE)
    y = Layout(w.start + points * w.plane, wide, rows * wide | SPARE)
    room = y.start + points * y.plane
    strip = plan.x.rows * (plan.x.columns + work.rows) * work.inputs if depth > work.inputs else 0
    return x, w, y, room, room + strip + 2 * points * (max(narrow, wide) + SPARE)


def depthwise_scratch(plan: Convolution) -> tuple[int, int, int]:
    """After a tile of x and a strip to spare: the starts of those of w and y, and the end."""
    w = (plan.x.rows * plan.x.columns + STRIP) * DEPTHWISE_CHANNELS
    y = w + plan.w.rows * plan.w.columns * DEPTHWISE_CHANNELS
    return w, y, y + plan.y.rows * plan.y.columns * DEPTHWISE_CHANNELS


class Pixels(NamedTuple):
    """A row of `channels` floats for each of the `pixels`."""

    pixels: int
    channels: int
    is_gated: int = 0


class Pooling(NamedTuple):
    """The windows of `images` maps. For the gradient it keeps 0, 1 or 2 arrays: see the kernel."""

    x: Tiles
    images: int
    relu: int
    keeps: int


class Neighbourhood(NamedTuple):
    """Of local response normalisation: so many channels `before` and `after` each."""

    pixels: int
    channels: int
    before: int
    after: int
    is_gradient: int
