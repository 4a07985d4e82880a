"""The tuned forms in float32 against the plain definitions in float64, and those against loops."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import ops
from jaxconv.ops import convolution, winograd
from tests.helpers import assert_close

SAME = ((1, 1), (1, 1))


@pytest.fixture(params=["own", "cuda"])
def each_form(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda_forms")


def check_against_definition(operator, *inputs, tolerance=2e-5):
    def value_and_gradients(plain, *arrays):
        y, pull_back = jax.vjp(partial(operator, plain=plain), *arrays)
        cotangent = np.random.default_rng(0).normal(size=y.shape).astype(y.dtype)
        return operator(*arrays, plain=plain), y, pull_back(cotangent)

    inputs = [x.astype(np.float32) for x in inputs]
    run = jax.jit(value_and_gradients, static_argnums=0)
    with jax.enable_x64():
        expected = jax.device_get(run(True, *(x.astype(np.float64) for x in inputs)))
    assert_close(run(False, *inputs), expected, tolerance)


def random_padding(rng, most):
    return tuple(map(tuple, rng.integers(0, most + 1, (2, 2)).tolist()))


@pytest.mark.parametrize("seed", range(30))
def test_convolution(seed, monkeypatch, each_form):
    monkeypatch.setattr(convolution, "PATCH_BYTES", 20_000)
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


@pytest.mark.parametrize(("taps", "tile"), [(t, m) for t in (2, 3, 5, 7) for m in range(2, 10 - t)])
def test_every_winograd_tile(taps, tile, monkeypatch):
    monkeypatch.setattr(winograd, "best_tile", lambda *_: tile)
    monkeypatch.setattr(winograd, "CHUNK_BYTES", 30_000)
    rng = np.random.default_rng([taps, tile])
    x = rng.normal(size=(rng.integers(1, 8), *rng.integers(7, 18, 2), 9)).clip(0)
    conv = partial(ops.conv, padding=random_padding(rng, 3))
    check_against_definition(conv, x, rng.normal(size=(taps, taps, 9, 6)), tolerance=1e-4)


def test_winograd_is_chosen_for_wide_float32_layers_only():
    def tile(dtype, channels):
        x, kernel = jnp.zeros((8, 28, 28, channels), dtype), jnp.zeros((3, 3, channels, 64), dtype)
        return winograd.best_tile(x, kernel, ((1, 1), (1, 1)))

    assert tile("float32", 64)
    assert not tile("bfloat16", 64)
    assert not tile("float32", 3)


@pytest.mark.parametrize("shape", [(1, 5, 3), (7, 9, 4), (3, 1024, 1024)])
def test_dense(shape):
    rng = np.random.default_rng(0)
    check_against_definition(ops.dense, rng.normal(size=shape[:2]), rng.normal(size=shape[1:]))


def test_nan_reaches_the_output_and_nothing_else_changes():
    x = jnp.ones((2, 8, 8, 1)).at[0, 0, 0, 0].set(jnp.nan)
    y = winograd.conv(x, jnp.ones((3, 3, 1, 1)), ((0, 0), (0, 0)), 2)
    assert np.isnan(y[0, 0, 0, 0])
    assert_close(y[1], np.full((6, 6, 1), 9))


def test_an_empty_batch_has_zero_gradients():
    def total(kernel, weights):
        maps = ops.max_pool(ops.conv(jnp.ones((0, 6, 6, 1)), kernel), 2, 2)
        return ops.dense(maps.reshape(0, 8), weights).sum()

    gradients = jax.grad(total, (0, 1))(jnp.ones((3, 3, 1, 2)), jnp.ones((8, 3)))
    assert not any(gradient.any() for gradient in gradients)


def temporary_bytes(function, *shapes):
    inputs = [jax.ShapeDtypeStruct(shape, "f4") for shape in shapes]
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function).lower(*inputs).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("batch", [1, 6])
def test_forward_memory_does_not_grow_with_depth(batch, monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK_BYTES", 1)

    def stack(x, *kernels):
        return reduce(lambda x, kernel: winograd.conv(x, kernel, SAME, 4), kernels, x)

    shallow, deep = (
        temporary_bytes(stack, (batch, 16, 16, 64), *[(3, 3, 64, 64)] * depth) for depth in (3, 9)
    )
    assert deep < 1.2 * shallow


def test_vmap_shares_the_transformed_kernel():
    conv = jax.vmap(lambda x, kernel: winograd.conv(x, kernel, SAME, 4), (0, None))
    transformed = 4 * 36 * 256 * 256
    assert temporary_bytes(conv, (8, 1, 4, 4, 256), (3, 3, 256, 256)) < 2 * transformed


def test_convolution_is_grouped_cross_correlation():
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(1, 7, 7, 4)), rng.normal(size=(3, 3, 2, 6))
    expected = np.zeros((1, 3, 3, 6))
    for i, j, out in np.ndindex(3, 3, 6):
        window = x[0, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3, out // 3 * 2 :][..., :2]
        expected[0, i, j, out] = (window * kernel[..., out]).sum()
    assert_close(ops.conv(jnp.array(x), jnp.array(kernel), stride=2, groups=2), expected)


@pytest.mark.parametrize("seed", range(24))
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


@pytest.mark.slow
@pytest.mark.parametrize("tile", [4, 5, 6])
def test_winograd_on_pretrained_weights_and_real_activations(tile, vgg16, real_data, monkeypatch):
    photo = next(real_data.glob("vgg16/*.JPEG"))
    maps = vgg16.features(photo, "conv2_1").reshape(1, 112, 112, 128)[:, 30:90, 30:90]
    monkeypatch.setattr(winograd, "best_tile", lambda *_: tile)
    conv = partial(ops.conv, padding=((1, 1), (1, 1)))
    check_against_definition(
        conv, maps, vgg16.variables["params"]["conv2_2"]["kernel"], tolerance=1e-4
    )
