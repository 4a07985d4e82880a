"""The bytes that each device sends in one step: read from the program, and by formula.

Both count a ring: of an array of S bytes over n devices, a gather, a reduce-scatter or an
all-to-all sends S (n - 1) / n, and an all-reduce twice that.
"""

import re
from math import prod
from typing import Any

import jax
import numpy as np

import jaxconv
from benchmarks.workloads import Case, sgd
from jaxconv.models.layers import Conv, Dense
from jaxconv.models.summary import summarize

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all)(?:-start)?\(.*?replica_groups=(.*)"
)


def compiled_abstractly(case: Case, layout: str, devices: list) -> Any:
    """No array is made. The plain operators compile sooner and communicate the same."""
    model, shape = case.network()
    model = model.clone(plain_ops=True)
    placed = jaxconv.Layout.create(layout, model, devices)
    state = jax.eval_shape(lambda: jaxconv.init_state(model, sgd(), jax.random.key(0), shape))
    images = jax.ShapeDtypeStruct((case.batch, *shape), np.float32)
    batch = placed.abstract((images, jax.ShapeDtypeStruct((case.batch,), np.int32)), is_batch=True)
    step = placed.compile_step(jaxconv.make_train_step(model, sgd(), layout=placed), state)
    return step.lower(placed.abstract(state), *batch).compile()


def in_program(text: str) -> int:
    total = 0.0
    for result, kind, groups in _COLLECTIVE.findall(text):
        n = _group_size(groups)
        for bits, dims in re.findall(r"[a-z](\d+)\[([\d,]*)\]", result):
            held = int(bits) // 8 * prod(map(int, filter(None, dims.split(","))))
            total += held * (n - 1) / n * {"all-reduce": 2, "reduce-scatter": n}.get(kind, 1)
    return round(total)


def _group_size(text: str) -> int:
    """XLA writes groups as {{0,1},{2,3}}, as [2,2]<=[4], or as mesh['a'=2,'b'=2] {'b'}."""
    if text.startswith("["):
        return int(re.findall(r"\d+", text)[1])
    first = text.partition("}")[0]
    if text.startswith("mesh"):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", first))
        return prod(int(sizes[axis]) for axis in re.findall(r"\w+", first.partition("{")[2]))
    return first.count(",") + 1


def by_formula(case: Case, layout: str, devices: int, activation_bytes: int = 4) -> int:
    """Gradients are float32. Each crossing of activations happens forwards and backwards."""
    rows = summarize(*case.network())
    inputs = [0, *(prod(row.output) for row in rows)]
    kernels = [(row, size) for row, size in zip(rows, inputs, strict=False) if row.parameters]
    weights, head = sum(row.parameters for row in rows), kernels[-1][0].parameters

    def summed(count: float, n: int) -> float:
        return 2 * 4 * count * (n - 1) / n

    def crossed(values: float, n: int) -> float:
        return 2 * activation_bytes * values * (n - 1) / n

    if layout in ("data", "pmap") or devices == 1:
        return round(summed(weights, devices))
    if layout == "towers":
        shards = devices // 2
        both = [
            size
            for row, size in kernels
            if not (isinstance(row.layer, Conv) and row.layer.groups > 1)
        ]
        return round(
            summed((weights + head) / 2, shards) + crossed(sum(both) * case.batch / shards, 2)
        )
    *hidden, (_, into_head) = [(row, size) for row, size in kernels if isinstance(row.layer, Dense)]
    values = case.batch * (sum(size for _, size in hidden) + into_head / devices)
    local = weights - sum(row.parameters for row, _ in hidden)
    return round(summed(local, devices) + crossed(values, devices))
