"""The tuned forms in float32 against the plain definitions in float64, and those against loops."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import ops
from tests.helpers import assert_close
from tests.ops.checking import check_against_definition, random_padding


@pytest.fixture(params=["own", "cuda"])
def each_form(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda_forms")


@pytest.mark.parametrize("seed", range(16))
def test_convolution(seed, each_form):
    rng = np.random.default_rng(seed)
    rows, columns, stride, groups = rng.integers(1, [8, 8, 5, 4]).tolist()
    x = rng.normal(size=(rng.integers(1, 8), *rng.integers(7, 18, 2), groups * rng.integers(1, 11)))
    kernel = rng.normal(size=(rows, columns, x.shape[3] // groups, groups * rng.integers(1, 5)))
    conv = partial(ops.conv, stride=stride, padding=random_padding(rng, 3), groups=groups)
    check_against_definition(conv, x, kernel)


@pytest.mark.parametrize("seed", range(8))
def test_depthwise_convolution_on_maps_smaller_than_the_kernel_too(seed):
    rng = np.random.default_rng(seed)
    size, stride = (7, 3, 5, 2)[seed % 4], 1 + seed // 4
    x, kernel = (
        rng.normal(size=(3, *rng.integers(1, 2 + seed, 2), 5)),
        rng.normal(size=(size, size, 1, 5)),
    )
    padding = tuple((size // 2 + more, size // 2) for more in rng.integers(0, 2, 2).tolist())
    check_against_definition(partial(ops.conv, stride=stride, padding=padding, groups=5), x, kernel)


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (4, 4)])
def test_convolution_whose_windows_do_not_overlap(size, stride):
    rng = np.random.default_rng(size)
    conv = partial(ops.conv, stride=stride, padding=random_padding(rng, 1))
    check_against_definition(
        conv, rng.normal(size=(3, 9, 8, 5)), rng.normal(size=(size, size, 5, 4))
    )


@pytest.mark.parametrize("seed", range(8))
def test_convolution_of_one_band(seed, each_form):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, *rng.integers(7, 18, 2), 1))
    kernel = rng.normal(size=(*rng.integers(1, 8, 2), 1, 4))
    check_against_definition(partial(ops.conv, padding=random_padding(rng, 3)), x, kernel)


@pytest.mark.parametrize("shape", [(1, 5, 3), (7, 9, 4), (3, 1024, 1024), (20, 90, 70)])
def test_dense(shape):
    rng = np.random.default_rng(0)
    check_against_definition(ops.dense, rng.normal(size=shape[:2]), rng.normal(size=shape[1:]))


def test_an_empty_batch_has_zero_gradients():
    def total(kernel, weights):
        maps = ops.max_pool(ops.conv(jnp.ones((0, 6, 6, 1)), kernel), 2, 2)
        return ops.dense(maps.reshape(0, 8), weights).sum()

    gradients = jax.grad(total, (0, 1))(jnp.ones((3, 3, 1, 2)), jnp.ones((8, 3)))
    assert not any(gradient.any() for gradient in gradients)


def test_convolution_is_grouped_cross_correlation():
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(1, 7, 7, 4)), rng.normal(size=(3, 3, 2, 6))
    expected = np.zeros((1, 3, 3, 6))
    for i, j, out in np.ndindex(3, 3, 6):
        window = x[0, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3, out // 3 * 2 :][..., :2]
        expected[0, i, j, out] = (window * kernel[..., out]).sum()
    assert_close(ops.conv(jnp.array(x), jnp.array(kernel), stride=2, groups=2), expected)


@pytest.mark.parametrize("seed", range(12))
def test_max_pool(seed, each_form):
    rng = np.random.default_rng(seed)
    size, stride = rng.integers(1, [6, 4]).tolist()
    x = rng.normal(size=(2, *rng.integers(5, 14, 2), 3)) - 1
    pool = partial(ops.max_pool, size=size, stride=stride, padding=random_padding(rng, size - 1))
    check_against_definition(pool, x)


@pytest.mark.parametrize("size", [2, 3])
def test_first_maximum_takes_the_whole_gradient(size, each_form):
    gradient = jax.grad(lambda x: ops.max_pool(x, size, 2).sum())(jnp.ones((1, 5, 5, 1)))
    expected = np.zeros((5, 5))
    expected[:4:2, :4:2] = 1
    np.testing.assert_array_equal(gradient[0, :, :, 0], expected)


def test_relu_is_jaxs_in_both_modes_of_differentiation():
    x = jnp.array([-2, 0, 3, np.inf, -np.inf, np.nan])
    for derivative in (lambda f: f, jax.jacfwd, jax.jacrev):
        np.testing.assert_array_equal(derivative(ops.relu)(x), derivative(jax.nn.relu)(x))


def test_average_counts_padding_but_not_overhang_as_caffe_does():
    pooled = ops.avg_pool(jnp.ones((1, 4, 4, 1)), 3, 2, ((1, 2), (1, 2)))
    assert_close(np.diag(pooled[0, :, :, 0]), np.array([4 / 9, 1, 1 / 4]))


@pytest.mark.parametrize("seed", range(10))
def test_lrn(seed):
    rng = np.random.default_rng(seed)
    size, groups, channels = rng.integers(1, [7, 4, 9]).tolist()
    lrn = partial(ops.lrn, size=size, scale=0.01, beta=[0.75, 0.6][seed % 2], k=2, groups=groups)
    check_against_definition(lrn, 10 * rng.normal(size=(2, 3, 4, groups * channels)))


def test_lrn_is_the_papers_formula_inside_each_tower():
    x = 50 * np.random.default_rng(0).normal(size=(2, 6))
    total = np.array([[(t[max(c - 2, 0) : c + 3] ** 2).sum() for c in range(6)] for t in x])
    actual = ops.lrn(jnp.array(x).reshape(1, 1, 1, 12), 5, 1e-4, 0.75, 2, groups=2)
    assert_close(actual.reshape(2, 6), x / (2 + 1e-4 * total) ** 0.75)


def test_gelu_has_the_definitions_gradient_at_and_near_zero():
    x = np.array([0, 1e-38, -1e-20, 9e-4, -1.1e-3, 0.5, -3, 8, -30])
    check_against_definition(ops.gelu, x, tolerance=1e-6)
