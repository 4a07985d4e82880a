"""What the layouts send: `bytes_sent` against XLA's compiled program, and the choice among them."""

import re
from math import prod

import jax
import numpy as np
import optax
import pytest

import jaxconv
from jaxconv import Layout, TrainConfig
from jaxconv.models import AlexNet, LeNet, ResNet18
from jaxconv.parallel.traffic import quietest_layout
from jaxconv.runs.placement import choose_placement
from tests.helpers import assert_close, blobs, drafted, tiny_net

COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all)(?:-start)?\(.*?replica_groups=(.*)"
)
SHAPE, SGD = (224, 224, 3), optax.sgd(0.1)


def lowered(model, shape, layout, batch_size):
    """No array is made."""
    state = jax.eval_shape(lambda: jaxconv.init_state(model, SGD, jax.random.key(0), shape))
    images = jax.ShapeDtypeStruct((batch_size, *shape), np.float32)
    batch = layout.abstract((images, jax.ShapeDtypeStruct((batch_size,), np.int32)), is_batch=True)
    step = layout.compile_step(jaxconv.make_train_step(model, SGD, layout=layout), state)
    return step.lower(layout.abstract(state), *batch)


def sent_by(program):
    total = 0.0
    for result, kind, groups in COLLECTIVE.findall(program):
        n = group_size(groups)
        for bits, dims in re.findall(r"[a-z](\d+)\[([\d,]*)\]", result):
            held = int(bits) // 8 * prod(map(int, filter(None, dims.split(","))))
            total += held * (n - 1) / n * {"all-reduce": 2, "reduce-scatter": n}.get(kind, 1)
    return total


def group_size(text):
    """XLA writes groups as {{0,1},{2,3}}, as [2,2]<=[4], or as mesh['a'=2,'b'=2] {'b'}."""
    if text.startswith("["):
        return int(re.findall(r"\d+", text)[1])
    first = text.partition("}")[0]
    if text.startswith("mesh"):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", first))
        return prod(int(sizes[axis]) for axis in re.findall(r"\w+", first.partition("{")[2]))
    return first.count(",") + 1


@pytest.mark.parametrize("name", ["data", "towers", "hybrid"])
def test_the_program_sends_what_is_counted(name):
    model = AlexNet().clone(plain_ops=True)  # which compile sooner, and send the same
    layout = Layout.create(name, model, jax.devices("cpu")[:4])
    counted = jaxconv.bytes_sent(name, model, SHAPE, 4, 256, precision="float32")
    program = lowered(model, SHAPE, layout, 256).compile().as_text()
    assert sent_by(program) == pytest.approx(sum(counted), rel=1e-3)


@pytest.mark.parametrize("name", ["data", "pmap", "towers", "hybrid"])
def test_gradients_are_sent_in_bfloat16_and_stay_close(name):
    model, (images, labels), updates = tiny_net(), blobs(16, 10), []
    for precision in ("float32", "bfloat16"):
        layout = Layout.create(name, model, jax.devices("cpu")[:4], gradient_precision=precision)
        # The CPU's compiler widens the sum again, so the program is read before it.
        text = lowered(model, (10, 10, 3), layout, 16).as_text()
        summed = re.findall(r"}\) : \(tensor<3x3x3x\d+x(\w+)>\) ->", text)
        assert summed[0] == {"float32": "f32", "bfloat16": "bf16"}[precision]
        state = jaxconv.init_state(model, SGD, jax.random.key(0), (10, 10, 3), layout=layout)
        step = jaxconv.make_train_step(model, SGD, layout=layout, donate=False)
        after = step(state, images / np.float32(128), labels)[0]
        updates.append(after.params["conv1"]["kernel"] - state.params["conv1"]["kernel"])
    assert updates[1].dtype == np.float32
    assert_close(*updates, 0.02)


@pytest.mark.parametrize(
    ("model", "devices", "batch_size", "expected"),
    [
        (AlexNet(), 2, 256, "towers"),
        (AlexNet(), 8, 1024, "hybrid"),
        (AlexNet(), 128, 16384, "data"),
        (AlexNet(), 6, 768, "towers"),  # 4,096 outputs do not divide by 6
        (AlexNet(), 3, 384, "data"),
        (ResNet18(), 8, 1024, "data"),
        (AlexNet(width=0.1), 2, 16, "data"),  # too little to gain
    ],
)
def test_the_layout_that_sends_least_is_chosen(model, devices, batch_size, expected):
    assert quietest_layout(model, SHAPE, devices, batch_size, 1) == expected


def test_only_several_gpus_get_another_default_layout(request):
    def chosen(model, count, **settings):
        config = TrainConfig(image_size=224, **settings)
        draft, facts, *_ = drafted(blobs(), model, config)
        layout = choose_placement(draft, facts, jax.devices("cpu")[:count], config).layout
        return layout.name, layout.gradient_precision

    assert chosen(AlexNet(), 4) == ("data", "float32")
    request.getfixturevalue("as_gpu")
    assert chosen(AlexNet(), 4, gradient_precision="bfloat16") == ("hybrid", "bfloat16")
    assert chosen(AlexNet(), 4, parallel="data")[0] == "data"
    assert chosen(AlexNet(), 4, freeze=("fc6", "fc7"))[0] == "data"
    assert chosen(LeNet(), 1)[0] == "data"
