import jax
import pytest

from benchmarks import traffic
from benchmarks.workloads import Case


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
