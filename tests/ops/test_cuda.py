"""What is lowered for CUDA. The values of its forms are tested beside the CPU's."""

import re
from functools import cache
from unittest.mock import patch

import jax
import pytest

import jaxconv
from benchmarks.workloads import Case, sgd


@cache
def lowered(model, platform="cuda"):
    (model, shape), tx = Case(model, 8).network(), sgd()
    state = jax.eval_shape(lambda: jaxconv.init_state(model, tx, jax.random.key(0), shape))
    with patch("jaxconv.parallel.devices.computes_bfloat16", return_value=True):
        step = jaxconv.make_train_step(model, tx)
    batch = jax.ShapeDtypeStruct((8, *shape), "f4"), jax.ShapeDtypeStruct((8,), "i4")
    traced = jax.jit(step).trace(state, *batch)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def convolved(text):
    """The shapes of the two operands of each convolution."""
    return re.findall(r"stablehlo.convolution.*: \(tensor<(\S+)xbf16>, tensor<(\S+)xbf16>\)", text)


MODELS = ["alexnet", "smallcnn", "lenet", "nin", pytest.param("googlenet", marks=pytest.mark.slow)]


@pytest.mark.parametrize("model", MODELS)
def test_step_has_no_scatter_no_groups_and_none_of_the_cpus_gathers_or_loops(model):
    text = lowered(model)
    assert not re.findall(r"stablehlo\.\w*scatter|stablehlo\.gather|_group_count = [2-9]", text)
    assert not re.findall(r"stablehlo\.while.*bf16", text)


@pytest.mark.parametrize("model", MODELS)
def test_no_sum_is_taken_in_bfloat16(model):
    text = lowered(model)
    sums = re.findall(
        r"stablehlo.reduce\(.* applies stablehlo.add .* -> tensor<\S*?(b?f\d+)>", text
    )
    windows = re.findall(r"stablehlo.reduce_window.*\n.*\n.*stablehlo.add .*<(b?f\d+)>", text)
    assert {*sums, *windows} == {"f32"}
    assert bool(windows) == (model == "googlenet")


def test_strided_first_layer_is_folded_and_each_group_is_one_convolution():
    operands = convolved(lowered("alexnet"))
    assert operands[0] == ("8x57x57x48", "3x3x48x96")
    assert len(operands) == 3 * (1 + 2 + 1 + 2 + 2) - 1


def test_only_a_small_first_layer_is_a_product_of_patches():
    assert re.search(
        r"dot_general.*tensor<8x64x64x32xbf16>, tensor<32x32xbf16>", lowered("smallcnn")
    )
    assert convolved(lowered("smallcnn"))[0] == ("8x32x32x32", "3x3x32x64")
    assert convolved(lowered("vgg11"))[0] == ("8x224x224x3", "3x3x3x64")


def test_a_tpu_gets_the_definitions():
    text = lowered("alexnet", "tpu")
    assert "feature_group_count = 2" in text
    assert "select_and_scatter" in text
