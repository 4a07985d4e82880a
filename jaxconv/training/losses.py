"""A loss takes logits and labels, and gives one number for each example."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxconv.errors import UserError

Loss = Callable[[Array, Any], Array]


def as_batch(images: Any, labels: Any) -> tuple[Array, Any]:
    """The labels may be a tuple of arrays, for a loss that needs more than the class."""
    is_tree = isinstance(labels, tuple)
    batch = (
        jnp.asarray(images),
        jax.tree.map(jnp.asarray, labels) if is_tree else jnp.asarray(labels),
    )
    chex.assert_rank(batch[0], 4, custom_message="images are (batch, height, width, bands)")
    leaves = jax.tree.leaves(batch)
    chex.assert_equal_shape_prefix(leaves, 1, custom_message="each image has one label")
    return batch


def cross_entropy(logits: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """-sum(targets * log softmax(logits)), for class numbers or for rows of probabilities.

    `smoothing` moves that share of each target evenly onto all classes (Szegedy et al., 2015,
    https://arxiv.org/abs/1512.00567). A class number that has no logit gives NaN.

    >>> cross_entropy(jnp.zeros((2, 4)), jnp.array([3, 4])).round(3).tolist()
    [1.38..., nan]
    """
    chex.assert_rank(logits, 2)
    targets, classes = labels, logits.shape[1]
    if labels.ndim == 1:
        targets = jax.nn.one_hot(labels, classes, dtype=logits.dtype)
    chex.assert_equal_shape([logits, targets])
    losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, smoothing))
    if labels.ndim == 1:
        return jnp.where((labels >= 0) & (labels < classes), losses, jnp.nan)
    return losses


def losses_of(loss: Loss, logits: Array, labels: Any) -> Array:
    """A loss that sums or averages by itself would depend on how the batch is divided."""
    losses = loss(logits, labels)
    if jnp.shape(losses) != logits.shape[:1]:
        raise UserError(
            f"a loss gives one number for each example: for logits of shape {logits.shape} this "
            f"one gives {jnp.shape(losses)}. Leave the mean over the batch to the step"
        )
    return losses


def is_right(logits: Array, labels: Any) -> Array:
    """Whether the likeliest class is the (first) label, or the largest entry of its row."""
    wanted = jax.tree.leaves(labels)[0].reshape(len(logits), -1)
    return logits.argmax(1) == (wanted[:, 0] if wanted.shape[1] == 1 else wanted.argmax(1))
