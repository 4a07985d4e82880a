"""The layouts: one per-device function, launched on a mesh of data shards by towers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxconv.errors import UserError, nearest
from jaxconv.models import ConvNet
from jaxconv.parallel import splitting
from jaxconv.parallel.splitting import DATA, TOWER

Tree = Any


@dataclass(frozen=True)
class Layout:
    """Trees keep their whole shapes in every layout; only the place of their parts differs.

    Attributes:
        model: the network that one device runs.
        split_layers: the layers whose arrays are divided, by output channel, over `split_axis`.
    """

    name: str
    mesh: Mesh
    model: nn.Module
    split_layers: frozenset[str] = frozenset()
    split_axis: str = TOWER

    @classmethod
    def create(cls, name: str, model: nn.Module, devices: Sequence[jax.Device]) -> "Layout":
        def mesh(towers: int) -> Mesh:
            return Mesh(np.array(devices).reshape(-1, towers), (DATA, TOWER))

        if name == "pmap" and jax.process_count() > 1:
            raise UserError("the pmap layout runs in one process: use --parallel data")
        if name in ("data", "pmap"):
            return cls(name, mesh(1), model)
        if not isinstance(model, ConvNet):
            raise UserError(f"the {name} layout needs a table of layers: use --parallel data")
        count, is_hybrid = len(devices), name == "hybrid"
        layers, names = (
            splitting.hybrid(model.layers, count) if is_hybrid else splitting.towers(model.layers)
        )
        if count == 1:
            return cls("data", mesh(1), model)
        if is_hybrid:
            return cls(name, mesh(1), model.clone(layers=layers), names, DATA)
        if count % 2:
            raise UserError(f"towers need pairs of devices: use {nearest(count, 2)}")
        return cls(name, mesh(2), model.clone(layers=layers), names)

    @property
    def shards(self) -> int:
        """Into how many parts a batch is cut."""
        return self.mesh.shape[DATA]

    @property
    def batch_axis(self) -> str | None:
        """None for a single shard, where XLA would still copy every array of a collective."""
        return DATA if self.shards > 1 else None

    @property
    def spans_processes(self) -> bool:
        return len(self.mesh.local_devices) < self.mesh.size

    @property
    def platform(self) -> str:
        return str(self.mesh.devices.flat[0].platform)

    @property
    def batches_ahead(self) -> int:
        """How many load at once. One thread copies no faster than one GPU trains."""
        return 2 if self.platform == "cpu" else min(2 + 2 * len(self.mesh.local_devices), 8)

    def specs(self, tree: Tree) -> Tree:
        def spec(path: tuple, leaf: Array) -> P:
            is_split = self._is_split(path) and leaf.ndim > 0
            return P(*[None] * (leaf.ndim - 1), self.split_axis) if is_split else P()

        return jax.tree.map_with_path(spec, tree)

    def shardings(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs(tree))

    def abstract(self, tree: Tree, is_batch: bool = False) -> Tree:
        """The shapes and shardings that `place` or `load_batch` would give, to compile for."""
        rows = jax.tree.map(lambda _: NamedSharding(self.mesh, P(DATA)), tree)
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            tree,
            rows if is_batch else self.shardings(tree),
        )

    def place(self, tree: Tree) -> Tree:
        """From arrays that every process has whole."""
        if not self.spans_processes:
            return jax.device_put(tree, self.shardings(tree))

        def placed(x: Array, sharding: NamedSharding) -> Array:
            return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

        return jax.tree.map(placed, tree, self.shardings(tree))

    def to_host(self, tree: Tree) -> Tree:
        if self.spans_processes:
            tree = jax.jit(lambda x: x, out_shardings=NamedSharding(self.mesh, P()))(tree)
        return jax.device_get(tree)

    def load_batch(self, load: Callable[[np.ndarray], Tree], indices: np.ndarray) -> Tree:
        """Spread `load(indices)` over the data shards. Each process loads only its own."""
        sharding = NamedSharding(self.mesh, P(DATA))
        if not self.spans_processes:
            return jax.device_put(load(indices), sharding)
        own = [any(x in sharding.addressable_devices for x in row) for row in self.mesh.devices]

        def spread(x: np.ndarray) -> Array:
            return jax.make_array_from_process_local_data(sharding, x, (len(indices), *x.shape[1:]))

        return jax.tree.map(spread, load(indices.reshape(self.shards, -1)[own].ravel()))

    def mean(self, tree: Tree) -> Tree:
        """Inside a step: over the data shards."""
        return lax.pmean(tree, self.batch_axis) if self.batch_axis else tree

    def sum_gradients(self, gradients: Tree) -> Tree:
        """Inside a step: from each device's gradient of its own loss to that of the mean loss."""

        def total(path: tuple, gradient: Array) -> Array:
            if self._is_split(path) and self.split_axis == DATA:
                return gradient / self.shards
            # Both towers compute the same loss, so the crossings carry its gradient back twice.
            copies = self.mesh.shape[TOWER] if self._is_split(path) else 1
            return self.mean(gradient) / copies

        return jax.tree.map_with_path(total, gradients)

    def sum_leaves(self, values: Tree) -> Any:
        """Inside a step: the sum of one number per parameter, each taken on this device's part."""
        leaves = jax.tree.leaves_with_path(values)
        whole = sum(value for path, value in leaves if not self._is_split(path))
        parts = [value for path, value in leaves if self._is_split(path)]
        return whole + (lax.psum(sum(parts), self.split_axis) if parts else 0)

    def launch_step(self, step: Callable, state: Tree, deterministic: bool = False) -> Any:
        """Compile `step(state, shared, batch) -> (state, metrics)`, donating the state."""
        options = {"xla_gpu_deterministic_ops": True} if deterministic else None
        specs = self.specs(state)
        mapped = self._map(step, (specs, P(), P(DATA)), (specs, P()))
        return jax.jit(
            self._pmapped(step) if self.name == "pmap" else mapped,
            out_shardings=(self.shardings(state), NamedSharding(self.mesh, P())),
            donate_argnums=0,
            compiler_options=options,
        )

    def launch_forward(self, forward: Callable) -> Any:
        """Compile `forward(variables, shared, batch) -> rows`; every device gets all the rows."""

        @wraps(forward)
        def on_mesh(variables: Tree, shared: Tree, batch: Tree) -> Array:
            specs = self.specs(variables), P(), P(DATA)
            return self._map(forward, specs, P(DATA))(variables, shared, batch)

        return jax.jit(on_mesh, out_shardings=NamedSharding(self.mesh, P()))

    def _map(self, function: Callable, inputs: tuple, outputs: Any) -> Callable:
        # Unchecked, collectives transpose as under pmap, so one step serves both launchers.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def _pmapped(self, step: Callable) -> Callable:
        devices = list(self.mesh.devices.flat)
        mapped = jax.pmap(step, DATA, in_axes=(None, None, 0), out_axes=None, devices=devices)

        @wraps(step)
        def on_whole_batch(state: Tree, shared: Tree, batch: Tree) -> Tree:
            by_device = jax.tree.map(lambda x: x.reshape(self.shards, -1, *x.shape[1:]), batch)
            return mapped(state, shared, by_device)

        return on_whole_batch

    def _is_split(self, path: tuple) -> bool:
        return len(path) > 1 and getattr(path[-2], "key", None) in self.split_layers
