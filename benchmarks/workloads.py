"""What each side of a benchmark runs. JAX and PyTorch are imported only by the side that asks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxconv.models import ConvNet
    from jaxconv.training.step import Learner


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    train: bool = True
    width: float = 1.0

    def __str__(self) -> str:
        return f"{self.model} {'step' if self.train else 'inference'}, batch {self.batch}"

    def network(self) -> tuple["ConvNet", tuple[int, int, int]]:
        from jaxconv.models import by_name

        model = by_name(self.model, width=self.width)
        side = model.image_size or 224
        return model, (side, side, 1 if self.model == "lenet" else 3)

    def rows(self) -> list:
        from jaxconv.models import table

        model, shape = self.network()
        return [(table.to_json(layer), size) for layer, size in table.walk(model.layers, shape)]


def learner_for(case: Case, devices: list, layout: str = "data", plain: bool = False) -> "Learner":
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
        precision="bfloat16" if computes_bfloat16(devices[0]) else "float32",
    )
    return Learner(model, Layout.create(layout, model, devices), config, shape, lambda _, x: x)


def launched(learner: "Learner") -> Any:
    return learner.layout.launch_step(
        lambda state, _, batch: learner.step(state, batch), learner.abstract_state()
    )


def jaxconv_side(
    case: Case, plain: bool = False, layout: str = "data", devices: int | None = 1
) -> Callable[[], object]:
    import jax
    import numpy as np

    from jaxconv.models.calling import initial_variables
    from jaxconv.parallel.devices import find_devices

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
        return lambda: jax.block_until_ready(forward(variables, batch[0]))
    state, launch = learner.initial_state(), launched(learner)

    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(launch(state, (), batch))

    return step


def pytorch_side(rows: list, case: Case, variant: str) -> Callable[[], object]:
    from benchmarks import peer

    return peer.setup(rows, case.batch, case.train, variant)


def matrix_product_side(size: int) -> Callable[[], object]:
    import jax
    import jax.numpy as jnp

    from jaxconv.parallel.devices import computes_bfloat16

    matrix = jnp.ones((size, size), "bfloat16" if computes_bfloat16(jax.devices()[0]) else "f4")
    product = jax.jit(jnp.matmul)
    return lambda: product(matrix, matrix).block_until_ready()
