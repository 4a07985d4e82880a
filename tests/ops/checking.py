from functools import partial

import jax
import numpy as np

from tests.helpers import assert_close


def value_and_gradients(operator, plain, *arrays):
    y, pull_back = jax.vjp(partial(operator, plain=plain), *arrays)
    cotangent = np.random.default_rng(0).normal(size=y.shape).astype(y.dtype)
    return operator(*arrays, plain=plain), y, pull_back(cotangent)


def check_against_definition(operator, *inputs, tolerance=2e-5):
    """The tuned form in float32, with and without gradients, against the plain one in float64."""
    inputs = [x.astype(np.float32) for x in inputs]
    run = jax.jit(partial(value_and_gradients, operator), static_argnums=0)
    with jax.enable_x64():
        expected = jax.device_get(run(True, *(x.astype(np.float64) for x in inputs)))
    assert_close(run(False, *inputs), expected, tolerance)


def random_padding(rng, most, least=0):
    return tuple(map(tuple, rng.integers(least, most + 1, (2, 2)).tolist()))
