"""The layouts: where arrays live on a mesh of data shards by towers, and how a step is launched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any, get_args

import flax.linen as nn
import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxconv.errors import UserError
from jaxconv.parallel import LayoutName
from jaxconv.parallel.splitting import DATA, TOWER, split

Tree = Any


@dataclass(frozen=True)
class Layout:
    """Trees keep their whole shapes in every layout; only the place of their parts differs.

    Attributes:
        split_layers: the layers whose arrays are divided among devices, by output channel.
        gradient_precision: in which gradients are summed over devices. bfloat16 halves their bytes.
    """

    name: str
    mesh: Mesh
    split_layers: frozenset[str] = frozenset()
    gradient_precision: str = "float32"

    @classmethod
    def create(
        cls,
        name: str,
        model: nn.Module,
        devices: Sequence[jax.Device] | None = None,
        *,
        gradient_precision: str = "float32",
    ) -> "Layout":
        """`data`, `pmap`, `towers` or `hybrid`, on the given devices or on all.

        `towers` is the split of Krizhevsky, Sutskever and Hinton, and `hybrid` is Krizhevsky's
        "one weird trick" (https://arxiv.org/abs/1404.5997). One device runs the whole network.

        >>> layout = jaxconv.Layout.create("data", LeNet(), jax.devices()[:1])
        >>> layout.shards
        1
        """
        devices = jax.devices() if devices is None else devices
        count = len(devices)

        def mesh(towers: int) -> Mesh:
            return Mesh(np.array(devices).reshape(-1, towers), (DATA, TOWER))

        if name not in get_args(LayoutName):
            raise UserError(f"a layout is one of {', '.join(get_args(LayoutName))}, not {name!r}")
        if gradient_precision not in ("float32", "bfloat16"):
            raise UserError(
                f"gradients are sent in float32 or bfloat16, not {gradient_precision!r}"
            )
        if name in ("data", "pmap"):
            return cls(name, mesh(1), gradient_precision=gradient_precision)
        _, split_layers = split(name, model, count)
        if count == 1:
            return cls("data", mesh(1))
        return cls(name, mesh(2 if name == "towers" else 1), split_layers, gradient_precision)

    def share_of(self, model: nn.Module) -> nn.Module:
        """The network that one device runs."""
        if not self.split_layers:
            return model
        share, split_layers = split(self.name, model, self.mesh.size)
        if split_layers != self.split_layers:
            raise UserError("the layout was made for another network: create one for this model")
        return share

    @property
    def shards(self) -> int:
        """Into how many parts a batch is cut."""
        return self.mesh.shape[DATA]

    @property
    def batch_axis(self) -> str | None:
        """None for a single shard, where XLA would still copy every array of a collective."""
        return DATA if self.shards > 1 else None

    @property
    def devices(self) -> list[jax.Device]:
        return list(self.mesh.devices.flat)

    @property
    def spans_processes(self) -> bool:
        return len(self.mesh.local_devices) < self.mesh.size

    @property
    def platform(self) -> str:
        return str(self.devices[0].platform)

    @property
    def batches_ahead(self) -> int:
        """How many load at once. One thread copies no faster than one GPU trains."""
        return 2 if self.platform == "cpu" else min(2 + 2 * len(self.mesh.local_devices), 8)

    # Where arrays live

    def specs(self, tree: Tree) -> Tree:
        """A split layer's arrays are divided wherever they stand, in an optimizer's state too."""
        axis = DATA if self.name == "hybrid" else TOWER

        def spec(path: tuple, leaf: Array) -> P:
            shape = np.shape(leaf)
            is_divided = self._is_split(path) and shape and not shape[-1] % self.mesh.shape[axis]
            return P(*[None] * (len(shape) - 1), axis) if is_divided else P()

        return jax.tree.map_with_path(spec, tree)

    def shardings(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs(tree))

    def abstract(self, tree: Tree, is_batch: bool = False) -> Tree:
        """The shapes and shardings that `place` or `place_batch` would give, to compile for."""
        rows = jax.tree.map(lambda _: self._by_rows, tree)
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            tree,
            rows if is_batch else self.shardings(tree),
        )

    def place(self, tree: Tree) -> Tree:
        """Put a state or variables where this layout keeps them."""
        return self._put(tree, self.shardings(tree))

    def place_batch(self, batch: Tree) -> Tree:
        """Spread the rows of a tree of arrays, or of lists, over the data shards."""
        sharding = self._by_rows

        def spread(rows: Any) -> Array:
            if not isinstance(rows, jax.core.Tracer) and getattr(rows, "sharding", 0) == sharding:
                return rows  # type: ignore[no-any-return]
            return self._put(rows if isinstance(rows, Array) else np.asarray(rows), sharding)  # type: ignore[no-any-return]

        return jax.tree.map(spread, batch, is_leaf=lambda x: isinstance(x, list))

    def holds(self, array: Any) -> bool:
        return getattr(getattr(array, "sharding", None), "mesh", None) == self.mesh

    def load_batch(self, load: Callable[[np.ndarray], Tree], indices: np.ndarray) -> Tree:
        """Spread `load(indices)` over the data shards. Each process loads only its own."""
        if not self.spans_processes:
            return self.place_batch(load(indices))
        sharding = self._by_rows
        own = [any(x in sharding.addressable_devices for x in row) for row in self.mesh.devices]

        def spread(x: np.ndarray) -> Array:
            return jax.make_array_from_process_local_data(sharding, x, (len(indices), *x.shape[1:]))

        return jax.tree.map(spread, load(indices.reshape(self.shards, -1)[own].ravel()))

    @cached_property
    def _by_rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, P(DATA))

    def _put(self, tree: Tree, shardings: Tree) -> Tree:
        if not self.spans_processes:
            return jax.device_put(tree, shardings)

        def put(x: Array, sharding: NamedSharding) -> Array:
            if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
                return jax.device_put(x, sharding)
            # Every process has this array whole. `device_put` would send it round to check that.
            return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)

        return jax.tree.map(put, tree, shardings)

    # How functions are launched

    def map_gradients(self, gradients_of: Callable) -> Callable:
        """Run `gradients_of(params, fixed, key, batch) -> (gradients, fixed, metrics)` by device.

        Outside it the trees are whole again, so an optimizer's norms are those of whole layers.
        """

        def on_mesh(params: Tree, fixed: Tree, key: Array, batch: Tree) -> Tree:
            specs = self.specs(params), self.specs(fixed), P()
            return self._map(gradients_of, (*specs, P(DATA)), specs)(params, fixed, key, batch)

        def under_pmap(params: Tree, fixed: Tree, key: Array, batch: Tree) -> Tree:
            mapped = jax.pmap(
                gradients_of,
                DATA,
                in_axes=(None, None, None, 0),
                out_axes=None,
                devices=self.devices,
            )
            by_device = jax.tree.map(lambda x: x.reshape(self.shards, -1, *x.shape[1:]), batch)
            return mapped(params, fixed, key, by_device)

        # `jax.pmap` takes each process's own rows, and cannot be a part of a program over all.
        return under_pmap if self.name == "pmap" and not self.spans_processes else on_mesh

    def mean_gradients(self, gradients: Tree) -> Tree:
        """On a device: from the gradient of its own loss to that of the whole batch's mean loss."""

        def mean(path: tuple, gradient: Array) -> Array:
            if self._is_split(path) and self.name == "hybrid":
                return gradient / self.shards
            # Both towers compute the same loss, so the crossings carry its gradient back twice.
            copies = self.mesh.shape[TOWER] if self._is_split(path) else 1
            if not self.batch_axis:
                return gradient / copies
            sent = (
                gradient.astype("bfloat16") if self.gradient_precision == "bfloat16" else gradient
            )
            return lax.psum(sent, DATA).astype(gradient.dtype) / (self.shards * copies)

        return jax.tree.map_with_path(mean, gradients)

    def map_rows(self, function: Callable, shared: Tree, batch: Tree) -> Tree:
        """`function(shared, batch) -> rows`, with each device on its own share of the batch."""
        return self._map(function, (self.specs(shared), P(DATA)), P(DATA))(shared, batch)

    def compile_step(
        self, step: Callable, state: Tree, donate: bool = True, deterministic: bool = False
    ) -> Any:
        """`jax.jit` of `step(state, ...) -> (state, metrics)`, which keeps the state in place."""
        return jax.jit(
            step,
            out_shardings=(self.shardings(state), NamedSharding(self.mesh, P())),
            donate_argnums=(0,) if donate else (),
            compiler_options={"xla_gpu_deterministic_ops": True} if deterministic else None,
        )

    def compile_forward(self, forward: Callable) -> Any:
        """`jax.jit` of `forward(variables, shared, batch) -> rows`; every device gets all rows."""

        @wraps(forward)
        def on_mesh(variables: Tree, shared: Tree, batch: Tree) -> Tree:
            return self.map_rows(
                lambda both, rows: forward(*both, rows), (variables, shared), batch
            )

        return jax.jit(on_mesh, out_shardings=NamedSharding(self.mesh, P()))

    def _map(self, function: Callable, inputs: tuple, outputs: Any) -> Callable:
        # Unchecked, collectives transpose as under pmap, so one step serves both launchers.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def _is_split(self, path: tuple) -> bool:
        return len(path) > 1 and getattr(path[-2], "key", None) in self.split_layers


def to_host(tree: Tree) -> Tree:
    """As NumPy arrays. With several processes, each of them must call it.

    >>> jaxconv.to_host({"bias": jnp.zeros(2)})
    {'bias': array([0., 0.], dtype=float32)}
    """

    def fetched(x: Any) -> np.ndarray:
        if not getattr(x, "is_fully_addressable", True):
            x = jax.device_put(x, NamedSharding(x.sharding.mesh, P()))
        return np.asarray(x)

    return jax.tree.map(fetched, tree)
