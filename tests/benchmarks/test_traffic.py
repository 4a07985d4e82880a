import jax
import pytest

from benchmarks import traffic
from benchmarks.workloads import Case, launched, learner_for


@pytest.mark.parametrize("layout", ["data", "towers", "hybrid"])
def test_program_sends_what_the_formula_says(layout):
    case = Case("alexnet", 256)
    text = traffic.compiled_abstractly(case, layout, jax.devices("cpu")[:4]).as_text()
    assert traffic.in_program(text) == pytest.approx(traffic.by_formula(case, layout, 4), rel=1e-3)


def test_hybrid_sends_under_a_third_of_data():
    programs = (
        traffic.compiled_abstractly(Case("alexnet", 256), x, jax.devices("cpu")[:2])
        for x in ("data", "hybrid")
    )
    data, hybrid = (traffic.in_program(program.as_text()) for program in programs)
    assert data == pytest.approx(4 * 60_965_224, rel=1e-6)
    assert hybrid < data / 3


def test_step_for_cuda_holds_none_of_the_cpu_forms():
    learner = learner_for(Case("alexnet", 32), jax.devices("cpu")[:1])
    batch = jax.ShapeDtypeStruct((32, *learner.shape), "f4"), jax.ShapeDtypeStruct((32,), "i4")
    traced = launched(learner).trace(learner.abstract_state(), (), batch)
    cpu, cuda = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    assert cuda.count("stablehlo.convolution") == 5 * 3 - 1
    for accelerator_form in ("feature_group_count = 2", "select_and_scatter"):
        assert accelerator_form in cuda
        assert accelerator_form not in cpu
    assert "batching_dims = [0] x [0]" in cpu  # Winograd's products
    assert "batching_dims = [0] x [0]" not in cuda
    assert cuda.count("stablehlo.gather") == 0 < cpu.count("stablehlo.gather")
