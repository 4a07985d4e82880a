"""What each device computes in a step: the gradient of the loss on its share of the batch."""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconv.models import ConvNet, table
from jaxconv.models.calling import Variables, apply_in_training, matmul_precision
from jaxconv.models.layers import BatchNorm, Layer
from jaxconv.parallel.layout import Layout, Tree
from jaxconv.training.losses import Loss, is_right, losses_of
from jaxconv.training.mixing import Targets, mix
from jaxconv.training.state import merged

Metrics = dict[str, Array]


@dataclass(frozen=True)
class Objective:
    """The arguments of `make_train_step`. `axis` is the one over which the batch is divided."""

    model: nn.Module
    loss: Loss
    layout: Layout | None
    axis: str | None
    precision: str
    accumulate: int
    mixup: float
    cutmix: float

    def gradients(
        self, params: Tree, fixed: Variables, key: Array, batch: tuple[Array, Tree]
    ) -> tuple[Tree, Variables, Metrics]:
        """Of the whole batch's mean loss, with the new running statistics and the metrics."""
        images, labels = batch
        _, dropout_key, mixing_key = jax.random.split(key, 3)  # the first is the augmentation's
        # Random numbers follow an example's place in the whole batch, and not its device.
        ids = jnp.arange(len(images))
        if self.axis:
            ids += lax.axis_index(self.axis) * len(images)
            # Under a checked `shard_map`, JAX would otherwise sum the gradients by itself.
            params = lax.pcast(params, self.axis, to="varying")
        targets = Targets(labels)
        if self.mixup or self.cutmix:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(mixing_key, ids)
            images, targets = mix(keys, images, labels, self.mixup, self.cutmix, self.axis)
        with matmul_precision(self.precision):
            examples = images.astype(self.precision), targets, ids
            gradients, (fixed, metrics) = self._accumulated(params, fixed, dropout_key, examples)
        if self.layout:
            gradients = self.layout.mean_gradients(gradients)
        elif self.axis:
            gradients = lax.pmean(gradients, self.axis)
        metrics = lax.pmean(metrics, self.axis) if self.axis else metrics
        return _after_backward_pass(gradients), fixed, metrics

    def _accumulated(self, params: Tree, fixed: Variables, key: Array, examples: Tree) -> Tree:
        gradient, parts = jax.grad(self._total_loss, has_aux=True), self.accumulate
        if parts == 1:
            return gradient(params, fixed, key, *examples)

        def add_part(carry: Tree, part: Tree) -> tuple[Tree, Metrics]:
            total, fixed = carry
            gradients, (fixed, metrics) = gradient(params, fixed, key, *part)
            return (jax.tree.map(lambda t, g: t + g / parts, total, gradients), fixed), metrics

        start = jax.tree.map(jnp.zeros_like, params), fixed
        # The examples are dealt out in turn, so a part has the same ones on any number of devices.
        in_parts = jax.tree.map(
            lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), examples
        )
        (gradients, fixed), metrics = lax.scan(add_part, start, in_parts)
        return gradients, (fixed, jax.tree.map(jnp.mean, metrics))

    def _total_loss(
        self,
        params: Tree,
        fixed: Variables,
        key: Array,
        images: Array,
        targets: Targets,
        ids: Array,
    ) -> tuple[Array, tuple[Variables, Metrics]]:
        model = _keeping_statistics(self.model, set(fixed["params"]) - set(params))
        model = self.layout.share_of(model) if self.layout else model
        variables = merged(fixed, {"params": params})
        logits, sides, statistics = apply_in_training(model, variables, images, key, self.axis, ids)

        def mean_of(measure: Loss, logits: Array) -> Array:
            own = losses_of(measure, logits, targets.labels)
            if targets.partner_labels is None or targets.share is None:
                return own.mean()
            other = losses_of(measure, logits, targets.partner_labels)
            return (targets.share * own + (1 - targets.share) * other).mean()

        loss = mean_of(self.loss, logits)
        total = loss + sum(weight * mean_of(self.loss, side) for weight, side in sides)
        metrics = {"loss": loss, "top1": mean_of(is_right, logits), "total": total}
        return total, (fixed | statistics, metrics)


def _keeping_statistics(model: nn.Module, frozen: set[str]) -> nn.Module:
    """Frozen batch norm goes on using, and does not update, its running statistics."""

    def marked(layer: Layer) -> Layer:
        is_frozen = isinstance(layer, BatchNorm) and layer.name in frozen
        return replace(layer, lr_mult=(0.0, 0.0)) if is_frozen else layer  # type: ignore[type-var]

    is_table = isinstance(model, ConvNet)
    return model.clone(layers=table.rewrite(model.layers, marked)) if is_table else model


def _after_backward_pass(gradients: Tree) -> Tree:
    """Unless the update waits for the whole backward pass, XLA on CPU copies every weight first."""
    firsts = sum(g.ravel()[0] for g in jax.tree.leaves(gradients) if g.ndim > 1)
    zero = 0.0 * jnp.isnan(firsts)
    return jax.tree.map(lambda g: g + zero.astype(g.dtype), gradients)
