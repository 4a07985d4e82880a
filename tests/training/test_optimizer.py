import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxconv import UserError
from jaxconv.training import adaptive, multipliers, rate_schedule, sgd
from tests.helpers import tiny_net

DROP = rate_schedule("step", 0.1, drop_every=2)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        # The first three are what Caffe 1.0 computes.
        (sgd(DROP), [0.9, 0.71, 0.529, 0.3561]),
        (sgd(DROP, weight_decay=0.1), [0.89, 0.6821, 0.484308, 0.295811]),
        (sgd(DROP, l1=0.1), [0.89, 0.681, 0.4819, 0.29171]),
        (sgd(DROP, nesterov=True), [0.81, 0.539, 0.3661, 0.20049]),
        (adaptive("adam", DROP), [0.9, 0.8, 0.79, 0.78]),
        (optax.inject_hyperparams(sgd)(DROP, l1=0.1), [0.89, 0.681, 0.4819, 0.29171]),
    ],
)
def test_weights_across_a_rate_drop(tx, expected):
    weight, seen = jnp.array(1.0), []
    state = tx.init(weight)
    for _ in range(4):
        update, state = tx.update(jnp.array(1.0), state, weight)
        seen.append(weight := optax.apply_updates(weight, update))
    np.testing.assert_allclose(seen, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("policy", "settings", "rates"),
    [
        ("inv", {"gamma": 1e-4, "power": 0.75}, {100: 0.992565}),
        ("step", {"drop_every": 10}, {9: 1, 10: 0.1, 25: 0.01}),
        ("step", {"drop_at": (3, 50)}, {2: 1, 3: 0.1, 50: 0.01}),
        ("poly", {"power": 0.5}, {150: 0.5, 300: 0}),
        ("exp", {"gamma": 0.5}, {3: 0.125}),
        ("cosine", {"warmup_steps": 10}, {0: 0.1, 9: 1, 105: 0.5, 300: 0}),
    ],
)
def test_schedules(policy, settings, rates):
    schedule = rate_schedule(policy, 1.0, steps=200, **settings)
    assert {step: schedule(step) for step in rates} == pytest.approx(rates, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize(
    ("policy", "message"), [("poly", "`steps`"), ("step", "`drop_every`"), ("fixed", "not 'fixed'")]
)
def test_a_schedule_says_what_it_lacks(policy, message):
    with pytest.raises(UserError, match=message):
        rate_schedule(policy, 1.0)(0)


def test_multipliers_by_pattern_reach_the_rate_and_the_decay():
    params = {name: {"kernel": 1.0, "bias": 1.0} for name in ("conv1", "fc3")}
    rates = multipliers(tiny_net(), params, "lr_mult", [("*/bias", 2), ("fc3", 10)])
    decays = multipliers(tiny_net(), params, "decay_mult", [("*/bias", 0)])
    tx = sgd(1.0, weight_decay=0.5, lr_mult=rates, decay_mult=decays)
    assert tx.update(params, tx.init(params), params)[0] == {
        "conv1": {"kernel": -1.5, "bias": -2},
        "fc3": {"kernel": -15, "bias": -10},
    }
    with pytest.raises(UserError, match="'fc9' matches no layer.*conv1, fc3"):
        multipliers(tiny_net(), params, "lr_mult", [("fc9", 1)])
