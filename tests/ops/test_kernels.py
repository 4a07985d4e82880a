"""What the CPU's kernels promise beyond the values of the definitions."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxconv import ops
from jaxconv.models import ConvNet, layers
from jaxconv.ops.cpu import blocking, calls, library
from tests.helpers import assert_close, run_python
from tests.ops import odd_sizes
from tests.ops.checking import check_against_definition

pytestmark = pytest.mark.usefixtures("on_cpu")
SAME = ((1, 1), (1, 1))
EVERY_KERNEL = ConvNet(
    (
        layers.Conv("a", 20, 3, pad=1), layers.BatchNorm("b"), layers.ReLU(), layers.MaxPool(2, 2),
        layers.LRN(scale=0.1), layers.Conv("c", 40, 3, pad=1), layers.ReLU(),
        layers.Conv("d", 40, 3, stride=2, groups=40), layers.LayerNorm("e"), layers.GELU(),
        layers.Scale("f"), layers.Dense("g", 5),
    )
)  # fmt: skip


@pytest.fixture(scope="module")
def variables(module_on_cpu):
    return jax.jit(EVERY_KERNEL.init)(jax.random.key(0), images(1))


def images(*batch):
    return np.random.default_rng(0).normal(size=(*batch, 18, 18, 3)).astype("f4")


def loss(plain, variables, x, train=False):
    model = EVERY_KERNEL.clone(plain_ops=plain)
    return jnp.sin(model.apply(variables, x, train, mutable=["batch_stats"])[0]).sum()


@pytest.fixture
def only_side(monkeypatch):
    blocking.choose.cache_clear()
    yield lambda side: monkeypatch.setattr(blocking, "_sides", lambda _: [side])
    blocking.choose.cache_clear()


@pytest.mark.parametrize("seed", range(20))
def test_odd_sizes_in_any_blocks(seed):
    odd_sizes.check(seed)


BOUNDS = """
import os, platform, runpy, sys
os.environ["NUMBA_BOUNDSCHECK"] = "1"
{target}
import jax, numpy, pytest
from jaxconv.ops.cpu.calls import launch
from jaxconv.ops.cpu.plans import Pixels, Work
a_pixel_more = [numpy.ones((3, 5), "f4")] * 4, [(2, 5)], Pixels(4, 5), Work(1, 32, 4, pitch=16)
with pytest.raises(jax.errors.JaxRuntimeError, match="bounds check"):
    jax.block_until_ready(launch("sums.channel_sums", *a_pixel_more))
runpy.run_module("tests.ops.odd_sizes", run_name="__main__")
"""
TARGETS = {
    "this CPU": "",
    # LLVM splits the vectors into those that this CPU has.
    "as AVX-512": "from jaxconv.ops.cpu import target; target.LANES, target.REGISTERS = 16, 32",
    "the plainest CPU": "os.environ['NUMBA_CPU_NAME'] = 'generic'",
}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "first"), [*zip(TARGETS, (100, 200, 300), strict=True)])
def test_odd_sizes_under_bounds_checking(target, first):
    printed = run_python("-c", BOUNDS.format(target=TARGETS[target]), first, 10)
    assert printed.split()[-1] == str(first + 9)


@pytest.mark.parametrize(("taps", "side"), [(2, 8), (3, 4), (3, 6), (3, 7), (3, 8), (5, 8), (7, 8)])
def test_winograd_is_within_1e_4_of_float64(taps, side, only_side):
    only_side(side)
    rng = np.random.default_rng([taps, side])
    x, kernel = rng.normal(size=(3, 13, 17, 70)).clip(0), rng.normal(size=(taps, taps, 70, 6))
    check_against_definition(partial(ops.conv, padding=SAME), x, kernel, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("side", [6, 7, 8])
def test_winograd_on_pretrained_weights_and_real_activations(side, vgg16, real_data, only_side):
    photo = next(real_data.glob("vgg16/*.JPEG"))
    maps = vgg16.features(photo, "conv2_1").reshape(1, 112, 112, 128)[:, 30:90, 30:90]
    only_side(side)
    kernel = vgg16.variables["params"]["conv2_2"]["kernel"]
    check_against_definition(partial(ops.conv, padding=SAME), maps, kernel, tolerance=1e-4)


def test_winograd_is_chosen_for_wide_layers_only():
    def side(inputs):
        shapes = (8, 28, 28, inputs), (3, 3, inputs, 64), (8, 28, 28, 64)
        return blocking.choose(*shapes, SAME, False, 2)[0].side

    assert side(3) == 1 < side(64)


def test_no_bit_depends_on_the_number_of_threads(variables, monkeypatch):
    programs, results = set(), []
    for threads in (1, 2, 64):
        monkeypatch.setattr(calls, "cores", lambda threads=threads: threads)
        calls.threads.cache_clear()
        step = jax.jit(jax.value_and_grad(partial(loss, False, train=True), (0, 1)))
        text = step.lower(variables, images(24)).as_text()
        programs.add(tuple(re.findall(r"work = dense<\[\d+, \d+, (\d+)", text)))
        results.append(jax.tree.leaves(step(variables, images(24))))
    calls.threads.cache_clear()
    assert len(programs) == 3  # the work was cut up in three ways
    for result in results[1:]:
        np.testing.assert_equal(jax.device_get(result), jax.device_get(results[0]))


def in_checked_shard_map(gradient):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("batch",))
    mapped = jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())
    return lambda variables, x: mapped(variables, x.reshape(-1, *x.shape[2:]))


def of_penalty(gradient):
    return jax.grad(
        lambda variables, x: (gradient(variables, x[0])["params"]["a"]["kernel"] ** 2).sum()
    )


TRANSFORMATIONS = {
    "vmap": lambda gradient: jax.jit(jax.vmap(gradient, (None, 0))),
    "pmap": lambda gradient: jax.pmap(gradient, in_axes=(None, 0)),
    "shard_map": lambda gradient: jax.jit(in_checked_shard_map(gradient)),
    "grad": lambda gradient: jax.jit(of_penalty(gradient)),
    "eager": lambda gradient: lambda variables, x: gradient(variables, x[0]),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_gradients_under_jaxs_transformations(name, variables):
    transformed = (TRANSFORMATIONS[name](jax.grad(partial(loss, plain))) for plain in (False, True))
    assert_close(*(function(variables, images(2, 3)) for function in transformed), 1e-4)


def test_bfloat16_is_rounded_at_most_between_layers(variables):
    logits = (
        jax.jit(EVERY_KERNEL.apply)(variables, images(3).astype(x)) for x in ("bfloat16", "f4")
    )
    assert_close(*logits, 0.05)


def test_nan_reaches_its_own_images_output_and_no_other(variables):
    x = images(2)
    x[0, 9, 9, 0] = np.nan
    logits = jax.jit(EVERY_KERNEL.apply)(variables, x)
    assert np.isnan(logits[0]).all()
    assert_close(logits[1], EVERY_KERNEL.clone(plain_ops=True).apply(variables, x[1:])[0], 1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.conv(x, jnp.ones((3, 3, 4, 2)), bias=jnp.ones(3)),
        lambda x: ops.conv(x, jnp.ones((3, 3, 2, 3)), groups=2),
        lambda x: ops.conv(x, jnp.ones((3, 3, 3, 2))),
        lambda x: ops.conv(x, jnp.ones((3, 3, 1, 4)), groups=4, bias=jnp.ones(1)),
        lambda x: ops.conv(x, jnp.ones((3, 3, 1, 4)), -1000, groups=4),
        lambda x: ops.conv(x, jnp.ones((3, 3, 4, 2), "bfloat16")),
        lambda x: ops.max_pool(x, 0, 2),
        lambda x: ops.avg_pool(x, 3, -1),
        lambda x: ops.lrn(x, -31, 1e-4, 0.75, 2),
        lambda x: ops.dense(x[0, 0], jnp.ones((5, 2))),
        lambda x: ops.layer_norm(x, jnp.ones(1), jnp.ones(1), 1e-6),
        lambda x: ops.max_pool(x, 2, 2, norm=ops.Norm(*jnp.ones((3, 1)))),
    ],
)
def test_shapes_that_do_not_fit_never_reach_a_kernel(call):
    with pytest.raises(AssertionError, match="Chex"):
        call(jnp.ones((2, 6, 6, 4)))


def test_a_list_for_padding_none_for_false_and_mixed_types_are_as_in_the_definitions():
    x, kernel = images(2), np.ones((3, 3, 3, 2), "f4")
    for call in (
        partial(ops.conv, x, kernel, 1, [[1, 1], [1, 1]], relu=None),
        partial(ops.conv, x, kernel[:, :, :1, [0] * 3], 400, groups=3),
        partial(ops.max_pool, x, 2, 2, relu=None),
        partial(ops.dense, x[0, 0].astype("bfloat16"), kernel[0, 0], relu=None),
    ):
        found, expected = (jax.jit(partial(call, plain=plain))() for plain in (False, True))
        assert found.dtype == expected.dtype
        assert_close(found, expected)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_batch_norm_of_values_whose_mean_is_a_thousand_deviations(is_pooled):
    def operator(x, mean, gain, bias, plain):
        norm = ops.Norm(mean, gain, bias)
        return (
            ops.max_pool(x, 2, 2, plain=plain, norm=norm)
            if is_pooled
            else ops.normalize(x, norm, plain)
        )

    check_against_definition(operator, images(4) + 1000, np.full(3, 1000), *np.ones((2, 3)))


def test_a_program_for_a_gpu_compiles_no_kernel(variables, monkeypatch):
    registered = []
    monkeypatch.setattr(library, "register", registered.append)
    traced = jax.jit(jax.grad(partial(loss, False, train=True))).trace(variables, images(2))
    assert "jaxconv." not in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not registered
    traced.lower(lowering_platforms=("cpu",))
    assert len(set(registered)) == 11


def test_a_kernel_needs_nothing_but_the_c_library():
    from jaxconv.ops.cpu.kernels import handler, lrn

    module = handler.module_of(lrn.normalize)
    outside = {x.name for x in module.functions if x.is_declaration and "llvm." not in x.name}
    assert outside == {"aligned_alloc", "calloc", "free", "madvise", "sched_yield"}


def test_damaged_code_is_compiled_again_and_a_cache_is_not_needed(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(library, "_compiled", lambda kernel: compiled.append(kernel) or b"code")
    monkeypatch.setenv("JAXCONV_CACHE", str(tmp_path))
    assert [library._machine_code("a"), library._machine_code("a"), len(compiled)] == [
        b"code"
    ] * 2 + [1]
    (stored,) = tmp_path.glob("kernels/*/a")
    stored.write_bytes(stored.read_bytes()[:-1])
    assert (library._machine_code("a"), len(compiled)) == (b"code", 2)
    monkeypatch.setenv("JAXCONV_CACHE", str(Path(stored, "not a folder")))
    said = []
    monkeypatch.setattr(library, "_say", lambda _, message: said.append(message))
    assert library._machine_code("a") == b"code"
    assert "set JAXCONV_CACHE" in said[-1]


def test_a_stored_kernel_loads_without_numba():
    script = """
import sys, jax.numpy as jnp, jaxconv
assert "llvmlite" not in sys.modules
y = jaxconv.ops.conv(jnp.ones((1, 3, 3, 2)), jnp.ones((3, 3, 2, 1)))
print(y.item(), "numba" in sys.modules)"""
    ops.conv(jnp.ones((1, 3, 3, 2)), jnp.ones((3, 3, 2, 1)))
    assert run_python("-c", script).split() == ["18.0", "False"]
