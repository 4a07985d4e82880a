"""What each side of a benchmark runs. JAX and PyTorch are imported only by the side that asks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxconv import Classifier
    from jaxconv.models import ConvNet


@dataclass(frozen=True)
class Case:
    """`repeats` steps make one timed call, so that an accelerator's queue does not run empty."""

    model: str
    batch: int
    train: bool = True
    width: float = 1.0
    repeats: int = 1
    precision: str | None = None
    shape: tuple[int, int, int] | None = None
    gradient_precision: str = "float32"

    def __str__(self) -> str:
        at = f" at {'x'.join(map(str, self.shape))}" if self.shape else ""
        return f"{self.model}{at} {'step' if self.train else 'inference'}, batch {self.batch}"

    def network(self) -> tuple["ConvNet", tuple[int, int, int]]:
        from jaxconv.models import by_name

        model = by_name(self.model, width=self.width)
        side = model.image_size or 224
        return model, self.shape or (side, side, 1 if self.model == "lenet" else 3)

    def rows(self) -> list:
        model, shape = self.network()
        return rows_of(model.layers, shape)


def rows_of(layers: tuple, shape: tuple[int, ...]) -> list:
    """A table as plain data, from which the PyTorch side builds its network."""
    from jaxconv.models import description

    rows = []
    for layer in layers:
        branches = [rows_of(branch, shape) for branch in getattr(layer, "tables", ())]
        rows.append((description.to_json(layer), shape, branches))
        shape = layer.output_shape(shape)
    return rows


def sgd() -> Any:
    from jaxconv.training import sgd

    return sgd(1e-4, momentum=0.9, weight_decay=5e-4)


def jaxconv_side(
    case: Case, plain: bool = False, layout: str = "data", devices: int | None = 1
) -> Callable[[], object]:
    """The public step, on inputs that are ready: forward, backward, SGD with momentum."""
    import jax
    import numpy as np

    import jaxconv

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # as the commands set it
    model, shape = case.network()
    model, random = model.clone(plain_ops=plain), np.random.default_rng(0)
    placed = jaxconv.Layout.create(
        layout, model, jaxconv.find_devices(devices), gradient_precision=case.gradient_precision
    )
    images = placed.place_batch(random.standard_normal((case.batch, *shape), np.float32))
    labels = placed.place_batch(random.integers(model.num_classes, size=case.batch, dtype="i4"))
    if not case.train:
        variables = jax.jit(model.init)(jax.random.key(0), images[:1])
        precision = case.precision or jaxconv.default_precision(placed.devices)
        forward = jax.jit(lambda v, x: model.apply(v, x.astype(precision)))
        return lambda: jax.block_until_ready(
            [forward(variables, images) for _ in range(case.repeats)]
        )
    state = jaxconv.init_state(model, sgd(), jax.random.key(0), shape, layout=placed)
    launch = step = jaxconv.make_train_step(model, sgd(), layout=placed, precision=case.precision)
    launches = case.repeats
    if case.model == "lenet" and case.repeats > 1:  # launches bound it, so it steps as `fit` does

        def in_one_launch(state: Any, images: Any, labels: Any) -> Any:
            return jax.lax.scan(lambda s, _: step(s, images, labels), state, length=case.repeats)

        launch, launches = jax.jit(in_one_launch, donate_argnums=0), 1

    def steps() -> None:
        nonlocal state
        for _ in range(launches):
            state, _ = launch(state, images, labels)
        jax.block_until_ready(state)

    return steps


def classifier(case: Case, trained_in: str = "float32") -> "Classifier":
    import jax
    import numpy as np

    import jaxconv

    model, shape = case.network()
    pixels = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    return jaxconv.Classifier(
        model,
        jaxconv.to_host(jax.jit(model.init)(jax.random.key(0), np.zeros((1, *shape), "f4"))),
        jaxconv.data.batches((pixels, [0, 1]), 1, shape[0], augment=False).preprocessing,
        [str(number) for number in range(model.num_classes)],
        trained_in=trained_in,
        devices=jax.devices()[:1],
    )


def predict_side(case: Case, images: int, trained_in: str = "float32") -> Callable[[], object]:
    """As in a user's own program, which has not tuned its process."""
    import numpy as np

    pixels = np.random.default_rng(0).integers(0, 256, (images, *case.network()[1]), np.uint8)
    return partial(classifier(case, trained_in).predict, pixels)


def pytorch_side(rows: list, case: Case, variant: str) -> Callable[[], object]:
    from benchmarks import peer

    return peer.setup(rows, case.batch, case.train, variant, case.repeats, case.precision)


def matrix_product_side(size: int) -> Callable[[], object]:
    import jax
    import jax.numpy as jnp

    from jaxconv import default_precision

    matrix = jnp.ones((size, size), default_precision(jax.devices()))
    product = jax.jit(jnp.matmul)
    return lambda: product(matrix, matrix).block_until_ready()
