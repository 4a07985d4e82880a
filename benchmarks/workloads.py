"""What each side of a benchmark runs. JAX and PyTorch are imported only by the side that asks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxconv.models import ConvNet
    from jaxconv.training.step import Constants, Learner


@dataclass(frozen=True)
class Case:
    """`repeats` steps make one timed call, so that an accelerator's queue does not run empty."""

    model: str
    batch: int
    train: bool = True
    width: float = 1.0
    repeats: int = 1

    def __str__(self) -> str:
        return f"{self.model} {'step' if self.train else 'inference'}, batch {self.batch}"

    def network(self) -> tuple["ConvNet", tuple[int, int, int]]:
        from jaxconv.models import by_name

        model = by_name(self.model, width=self.width)
        side = model.image_size or 224
        return model, (side, side, 1 if self.model == "lenet" else 3)

    def rows(self) -> list:
        from jaxconv.models import table

        def rows_of(layers: table.Table, shape: tuple[int, ...]) -> list:
            rows = []
            for layer in layers:
                branches = [rows_of(branch, shape) for branch in getattr(layer, "tables", ())]
                rows.append((table.to_json(layer), shape, branches))
                shape = layer.output_shape(shape)
            return rows

        model, shape = self.network()
        return rows_of(model.layers, shape)


def learner_for(
    case: Case, devices: list, layout: str = "data", plain: bool = False, precision: Any = None
) -> "Learner":
    """The library's own step, on inputs that are ready: forward, backward, SGD with momentum."""
    from jaxconv import TrainConfig
    from jaxconv.parallel.devices import computes_bfloat16
    from jaxconv.parallel.layout import Layout
    from jaxconv.training.step import Learner

    model, shape = case.network()
    model = model.clone(plain_ops=plain)
    config = TrainConfig(
        steps=1,
        momentum=0.9,
        gamma=0.1,
        batch_size=case.batch,
        lr=1e-4,
        optimizer="sgd",
        schedule="constant",
        weight_decay=5e-4,
        precision=precision or ("bfloat16" if computes_bfloat16(devices[0]) else "float32"),
    )
    return Learner(model, Layout.create(layout, model, devices), config, shape)


def constants() -> "Constants":
    import jax
    import numpy as np

    from jaxconv.training.step import Constants

    return Constants(np.int32(1), jax.tree_util.Partial(_as_they_are))


def _as_they_are(_keys: Any, inputs: Any) -> Any:
    return inputs


def launched(learner: "Learner") -> Any:
    return learner.layout.launch_step(learner.step, learner.abstract_state())


def jaxconv_side(
    case: Case, plain: bool = False, layout: str = "data", devices: int | None = 1
) -> Callable[[], object]:
    import jax
    import numpy as np

    from jaxconv.models.calling import initial_variables
    from jaxconv.parallel.devices import find_devices
    from jaxconv.training.feed import MOST_STEPS, Resident

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # as the commands set it
    learner = learner_for(case, find_devices(devices), layout, plain)
    model, random = learner.model, np.random.default_rng(0)

    def examples(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images = random.standard_normal((len(rows), *learner.shape), np.float32)
        return images, random.integers(model.num_classes, size=len(rows))

    batch = learner.layout.load_batch(examples, np.arange(case.batch))
    if not case.train:
        variables = jax.jit(lambda: initial_variables(model, jax.random.key(0), learner.shape))()
        forward = jax.jit(lambda v, x: model.apply(v, x.astype(learner.config.precision)))
        return lambda: jax.block_until_ready(
            [forward(variables, batch[0]) for _ in range(case.repeats)]
        )
    state, launch, launches = learner.initializer(), launched(learner), case.repeats
    shared = learner.layout.place(constants())
    if (
        case.model == "lenet" and case.repeats > 1
    ):  # launches bound it, so it steps as the loop does
        images, labels = jax.device_get(batch)
        feed = Resident(
            learner, jax.ShapeDtypeStruct(learner.shape, np.float32), capacity=case.batch
        )
        feed.take(images.__getitem__, labels)
        launch, launches = feed.launch, 1
        shared = learner.layout.place(np.int32(case.repeats)), shared, feed.on_devices
        batch = learner.layout.load_batch(np.asarray, np.indices((case.batch, MOST_STEPS))[0])

    def steps() -> None:
        nonlocal state
        for _ in range(launches):
            state, _ = launch(state, shared, batch)
        jax.block_until_ready(state)

    return steps


def pytorch_side(rows: list, case: Case, variant: str) -> Callable[[], object]:
    from benchmarks import peer

    return peer.setup(rows, case.batch, case.train, variant, case.repeats)


def matrix_product_side(size: int) -> Callable[[], object]:
    import jax
    import jax.numpy as jnp

    from jaxconv.parallel.devices import computes_bfloat16

    matrix = jnp.ones((size, size), "bfloat16" if computes_bfloat16(jax.devices()[0]) else "f4")
    product = jax.jit(jnp.matmul)
    return lambda: product(matrix, matrix).block_until_ready()
