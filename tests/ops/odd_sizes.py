"""Every kernel on random sizes and blocks. `python -m tests.ops.odd_sizes FIRST_SEED COUNT`."""

import sys
from functools import partial
from unittest.mock import patch

import numpy as np

from jaxconv import ops
from jaxconv.ops.cpu import blocking
from tests.ops.checking import check_against_definition, random_padding


def maps(rng, least=1, channels=None):
    shape = rng.integers(1, 4), *rng.integers(least, 20, 2), channels or rng.integers(1, 40)
    return rng.normal(size=shape)


def convolution(rng):
    taps, groups = rng.choice([1, 1, 2, 3, 3, 4, 5, 7]), rng.choice([1, 1, 2])
    shape = taps, rng.choice([taps, taps, taps, 2]), *rng.integers([2, 1], [40, 90])
    kernel = rng.normal(size=(*shape[:3], groups * shape[3]))
    padding = random_padding(rng, 3, -1) if rng.random() < 0.6 else ((0, 0), (0, 0))
    stride, sides = int(rng.choice([1, 1, 1, 2, 3])), blocking._sides

    def any_block(plan):
        rows, *channels = rng.integers(1, [40, plan.inputs + 1, plan.outputs + 1]).tolist()
        return [(rows + -rows % (plan.y.down * plan.y.across if plan.y.overlap else 1), *channels)]

    def conv(x, kernel, bias, plain):
        return ops.conv(x, kernel, stride, padding, int(groups), plain, bias=bias)

    blocking.choose.cache_clear()
    with (
        patch.object(blocking, "_sides", lambda kernel: [int(rng.choice(sides(kernel)))]),
        patch.object(blocking, "_candidates", any_block),
        patch.object(blocking, "_PART_TILES", 8),
    ):
        x, bias = maps(rng, max(shape[:2]) + 2, groups * shape[2]), rng.normal(size=kernel.shape[3])
        check_against_definition(conv, x, kernel, bias, tolerance=1e-4)
    blocking.choose.cache_clear()


def dense(rng):
    x = rng.normal(size=rng.integers(2, [30, 200]))
    kernel = rng.normal(size=(x.shape[1], rng.integers(1, 100)))

    def layer(x, kernel, bias, plain):
        return ops.dense(x, kernel, plain, bias=bias, relu=True)

    check_against_definition(layer, x, kernel, rng.normal(size=kernel.shape[1]))


def depthwise(rng):
    x = rng.normal(size=rng.integers([1, 1, 1, 2], [4, 40, 12, 70]))
    kernel, stride = (
        rng.normal(size=(*rng.integers(1, 10, 2), 1, x.shape[3])),
        int(rng.integers(1, 4)),
    )
    padding = tuple((taps // 2 + int(rng.integers(2)), taps // 2) for taps in kernel.shape[:2])

    def conv(x, kernel, bias, plain):
        return ops.conv(x, kernel, stride, padding, x.shape[3], plain, bias=bias, relu=True)

    check_against_definition(conv, x, kernel, rng.normal(size=x.shape[3]))


def pooling(rng):
    size, stride = rng.integers(1, [6, 5]).tolist()
    x, padding, relu = maps(rng, size), random_padding(rng, size - 1), bool(rng.integers(2))

    def pool(x, *norm, plain):
        norm = ops.Norm(*norm) if norm else None
        return ops.max_pool(x, size, stride, padding, plain, norm=norm, relu=relu)

    check_against_definition(pool, x, *rng.normal(size=(3 * rng.integers(2), x.shape[3])))


def batch_norm(rng):
    def normalize(x, gain, bias, plain):
        mean, square = ops.moments(x, plain)
        return ops.normalize(x, ops.Norm(mean, gain / square**0.5, bias), plain)

    x = maps(rng, 3) + 1
    check_against_definition(normalize, x, *rng.normal(size=(2, x.shape[3])))


def layer_norm(rng):
    x = maps(rng, channels=rng.integers(3, 70)) + 3
    check_against_definition(
        partial(ops.layer_norm, epsilon=0.01), x, *rng.normal(size=(2, x.shape[3]))
    )


def lrn(rng):
    normalize = partial(ops.lrn, size=int(rng.integers(1, 24)), scale=0.01, beta=0.75, k=2)
    check_against_definition(normalize, 10 * maps(rng))


CHECKS = [convolution, convolution, convolution, dense, depthwise, pooling]
CHECKS += [convolution, batch_norm, layer_norm, lrn]


def check(seed):
    CHECKS[seed % len(CHECKS)](np.random.default_rng(seed))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        print("seed", seed, flush=True)
        check(seed)
