import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxconv import TrainConfig, UserError
from jaxconv.training.history import History
from jaxconv.training.optimizer import learning_rate, multipliers, update_rule
from tests.helpers import tiny_net


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # The first three are what Caffe 1.0 computes.
        ({}, [0.9, 0.71, 0.529, 0.3561]),
        ({"weight_decay": 0.1}, [0.89, 0.6821, 0.484308, 0.295811]),
        ({"l1": 0.1}, [0.89, 0.681, 0.4819, 0.29171]),
        ({"optimizer": "nesterov"}, [0.81, 0.539, 0.3661, 0.20049]),
        ({"optimizer": "adam"}, [0.9, 0.8, 0.79, 0.78]),
    ],
)
def test_weights_across_a_rate_drop(settings, expected):
    config = TrainConfig(**{"optimizer": "sgd", "weight_decay": 0.0, "momentum": 0.9} | settings)
    weight, seen = jnp.array(1.0), []
    state = update_rule(config, 0.0, 1, 1).init(weight)
    for rate in (0.1, 0.1, 0.01, 0.01):
        update, state = update_rule(config, rate, 1, 1).update(jnp.array(1.0), state, weight)
        seen.append(weight := optax.apply_updates(weight, update))
    np.testing.assert_allclose(seen, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "inv", "gamma": 1e-4, "power": 0.75}, {100: 0.992565}),
        ({"schedule": "step", "drop_every": 10}, {9: 1, 10: 0.1, 25: 0.01}),
        ({"schedule": "step", "drop_at": (3, 50)}, {2: 1, 3: 0.1, 50: 0.01}),
        ({"schedule": "poly", "power": 0.5}, {150: 0.5}),
        ({"schedule": "exp", "gamma": 0.5}, {3: 0.125}),
        ({"schedule": "cosine"}, {0: 0.1, 9: 1, 105: 0.5}),
    ],
)
def test_schedules(settings, rates):
    config = TrainConfig(steps=200, lr=1.0, **settings).with_defaults(gamma=0.1)
    for step, rate in rates.items():
        assert learning_rate(config, jnp.array(step), config.steps) == pytest.approx(rate, rel=1e-5)


def test_plateau_drops_after_patience_and_only_so_often():
    config, history, drops = TrainConfig(schedule="plateau", patience=2, max_drops=2), History(), []
    for history.step, top1 in enumerate([0.1, 0.3, 0.2, 0.3, 0.4, 0.1, 0.1, 0.1, 0.1, 0.1]):
        history.record_validation(top1, 1.0, config)
        drops.append(history.drops)
    assert drops == [0, 0, 0, 1, 1, 1, 2, 2, 2, 2]
    assert history.best_step == 4


def test_multipliers_by_pattern():
    params = {name: {"kernel": 0, "bias": 0} for name in ("conv1", "fc3")}
    assert multipliers(tiny_net(), params, "lr_mult", ("*/bias=2", "fc3=10")) == {
        "conv1": {"kernel": 1, "bias": 2},
        "fc3": {"kernel": 10, "bias": 10},
    }
    with pytest.raises(UserError, match="'fc9' matches no layer.*conv1, fc3"):
        multipliers(tiny_net(), params, "lr_mult", ("fc9=1",))


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": float("nan")},
        {"batch_size": 0},
        {"steps": 1.5},
        {"steps": 1, "epochs": 1},
        {"image_size": "64x"},
        {"optimizer": "lion"},
        {"holdout": 1.0},
        {"fold": 2},
        {"crops": 5},
    ],
)
def test_bad_settings_name_their_flag(settings):
    with pytest.raises(UserError, match="--" + next(iter(settings)).replace("_", "-")):
        TrainConfig(**settings)
