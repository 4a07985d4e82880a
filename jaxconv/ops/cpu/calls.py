"""Calling a kernel from JAX, and giving a pair of kernels their place in differentiation."""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxconv.ops.cpu.plans import Shape, Work
from jaxconv.resources import cores

UNUSED: Shape = (1,)
"""The shape of an output that a kernel is told not to write."""
TASK_FLOATS = 1 << 15
"""What a task of a simple pass over memory should cover, to repay its start."""
huge_page_reach = 0
"""How far around a large output, in its own lengths, the kernels ask for huge pages.

XLA's temporaries are one block whose ends are unknown. To reach them is to touch the settings of
other memory too, so only the process's owner raises this, through `tune_process`.
"""


@cache
def threads() -> int:
    return cores()


def launch(
    kernel: str, inputs: Sequence[Any], outputs: Sequence[Shape], plan: tuple, work: Work
) -> list[Array]:
    """The kernel trusts `plan`, which must be made from the shapes of these arrays."""
    chex.assert_type(inputs, np.float32)
    name, (first, *others) = f"jaxconv.{kernel}", _varying_alike(inputs)
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in outputs]
    results = jax.ffi.ffi_call(name, shapes, vmap_method="sequential")(
        _registering.bind(first, kernel=name),
        *others,
        plan=_integers(plan),
        work=_integers((threads(), huge_page_reach, work)),
    )
    return _varying_alike([first, *results])[1:]


def _integers(fields: tuple) -> np.ndarray:
    """A field that is none must raise, since to drop it would move all the others."""
    leaves = jax.tree.leaves(fields, is_leaf=lambda field: field is None)
    return np.array([*map(operator.index, leaves)], np.int64)


def _varying_alike(arrays: Sequence[Array]) -> list[Array]:
    """A checked `shard_map` knows which arrays differ between devices, but not of an FFI call."""
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(frozenset().union(*axes) - own) for own in axes]
    return [lax.pcast(x, m, to="varying") if m else x for x, m in zip(arrays, missing, strict=True)]


def differentiable(
    definition: Callable[..., Any],
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[..., tuple],
    *inputs: Array,
) -> Array:
    """`definition(*inputs)`, as kernels compute it and its gradient in float32.

    `forward(is_training, *inputs)` gives the result and what it saves. `backward(saved, dy,
    *inputs)` gives the gradients. Derivatives of those two in turn are the definition's.
    """

    def derivative_of_forward(primals: tuple, tangents: tuple) -> tuple:
        y, saved = training(*primals)
        tangent = jax.jvp(definition, primals, tangents)[1]
        return (y, saved), (tangent, jax.tree.map(jnp.zeros_like, saved))

    def derivative_of_backward(primals: tuple, tangents: tuple) -> tuple:
        def by_definition(dy: Any, *inputs: Array) -> tuple:
            return jax.vjp(definition, *inputs)[1](dy)  # type: ignore[no-any-return]

        return gradients(*primals), jax.jvp(by_definition, primals[1:], tangents[1:])[1]

    def keeping(*inputs: Array) -> tuple:
        y, saved = training(*inputs)
        return y, (saved, inputs)

    training = jax.custom_jvp(lambda *inputs: forward(True, *inputs))
    gradients = jax.custom_jvp(lambda *arguments: backward(*arguments))
    training.defjvp(derivative_of_forward)
    gradients.defjvp(derivative_of_backward)
    operator = jax.custom_vjp(lambda *inputs: forward(False, *inputs)[0])
    operator.defvjp(keeping, lambda kept, dy: gradients(kept[0], dy, *kept[1]))
    return operator(*_varying_alike([x.astype(jnp.float32) for x in inputs]))  # type: ignore[no-any-return]


def _register(x: Any, kernel: str) -> Any:
    from jaxconv.ops.cpu import library

    library.register(kernel)
    return x


# The identity. A kernel is compiled when this is lowered, so a program for a GPU compiles none.
_registering = Primitive("register_kernel")
_registering.def_impl(_register)
_registering.def_abstract_eval(lambda x, kernel: x)
mlir.register_lowering(_registering, lambda _, x, kernel: [_register(x, kernel)])
batching.defvectorized(_registering)
