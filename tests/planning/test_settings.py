"""What was asked always wins: each setting is obeyed or refused."""

from dataclasses import fields, replace

import jax
import numpy as np
import pytest

import jaxconv
from experiments import ksh_imagenet, lenet_mnist
from jaxconv import TrainConfig, UserError
from jaxconv.planning.choices import READ_BEFORE_PLANNING
from jaxconv.planning.config import DEFAULTS
from jaxconv.planning.updates import Plateau
from jaxconv.runs.history import History
from tests.helpers import blobs, drafted, random_classifier, tiny_net

DATA = blobs(24)[0], ["ant", "bee"] * 12
SOURCE = random_classifier(tiny_net(), 12)
UNUSUAL = {
    **{"epochs": 3, "steps": 7, "batch_size": 6, "lr": 0.5, "image_size": 11, "freeze": "conv1"},
    **{"early_stopping": 2, "skip_unreadable": True, "seed": 5, "parallel": "pmap"},
    **{"optimizer": "nesterov", "momentum": 0.5, "momentum2": 0.9, "delta": 0.1},
    **{"weight_decay": 0.1, "l1": 0.1, "clip": 2.0},
    **{"accumulate": 2, "label_smoothing": 0.1, "class_weights": "ant=2", "lr_mult": "fc3=2"},
    **{"head_lr_mult": 3.0, "decay_mult": "fc3=2", "ema": 0.9, "schedule": "constant"},
    **{"warmup_steps": 3, "gamma": 0.5, "power": 2.0, "drop_every": 2, "drop_at": (3,)},
    **{"patience": 7, "max_drops": 1, "holdout": 0.3, "folds": 3, "fold": 2, "validate_every": 3},
    **{"crops": 10, "resize": 20, "fit": "warp", "normalize": "none", "augment": False},
    **{"mirror": False, "flip": True, "shift": 0.3, "zoom": 0.1, "shear": 5.0, "rotation": 5.0},
    **{"scale_jitter": (12, 20), "lighting": 0.1, "mixup": 0.2, "cutmix": 1.0, "any_scale": True},
    **{"precision": "bfloat16", "deterministic": True, "checkpoint_every": 3, "tensorboard": False},
    **{"cache_dir": "pixels", "cache_size": "1MB", "gradient_precision": "bfloat16"},
    **{"group_pattern": "a", "group_blocks": 100.0, "allow_overlap": True},
}
NEEDS = {"gamma": {"schedule": "exp"}, "power": {"schedule": "poly"}, "fold": {"folds": 3}}


def what_is_done(**settings):
    """The plan without its record of the settings, which would differ even if they did nothing."""
    plan = drafted(DATA, SOURCE, **settings)[0]
    return repr(replace(plan, settings=None, network=plan.network.lr_mult))


@pytest.mark.parametrize("name", sorted(set(DEFAULTS) - set(READ_BEFORE_PLANNING)))
def test_every_setting_changes_the_plan_and_its_stated_default_does_not(name):
    others = NEEDS.get(name, {})
    usual = what_is_done(**others)
    assert what_is_done(**others, **{name: UNUSUAL[name]}) != usual
    if DEFAULTS[name] is not None and name not in ("patience", "max_drops", "checkpoint_every"):
        assert what_is_done(**others, **{name: DEFAULTS[name]}) == usual


@pytest.mark.parametrize(
    ("settings", "data"),
    [
        *(({name: UNUSUAL[name]}, DATA) for name in ("gamma", "power", "head_lr_mult")),
        *(
            ({name: UNUSUAL[name], "schedule": "cosine"}, DATA)
            for name in ("drop_at", "drop_every", "patience", "max_drops")
        ),
        ({"decay_mult": "fc3=2", "weight_decay": 0}, DATA),
        ({"power": 2.0, "schedule": "step"}, DATA),
        ({"drop_every": 2, "drop_at": (3,)}, DATA),
        ({"shift": 0.1, "scale_jitter": (12, 20)}, DATA),
        ({"holdout": 0.2, "folds": 2}, DATA),
        ({"holdout": 0.2}, {"train": DATA, "val": DATA}),
        ({"validate_every": 2}, {"train": DATA, "test": DATA}),
    ],
)
def test_a_setting_without_effect_is_refused_unless_it_is_only_a_recipes(settings, data):
    name, *others = settings
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')} would have no effect: it ne"):
        drafted(data, **settings)
    config = TrainConfig(**{x: settings[x] for x in others}).with_defaults(**settings)
    assert drafted(data, config=config)[0].settings[name] is None


@pytest.mark.parametrize("name", ["file_column", "label_column", "split_column", "image_folder"])
def test_a_flag_for_tables_is_refused_where_there_is_none(name, tmp_path):
    np.savez(tmp_path / "a.npz", x=blobs()[0], y=blobs()[1])
    for data in (DATA, tmp_path / "a.npz"):
        with pytest.raises(UserError, match=f"--{name.replace('_', '-')} is for"):
            jaxconv.fit(tiny_net(), data, TrainConfig(**{name: "x"}))


def test_what_is_given_wins_over_a_solver_and_a_solver_over_a_recipe(tmp_path, monkeypatch):
    solver = tmp_path / "solver.prototxt"
    solver.write_text(
        'base_lr: 0.5 max_iter: 9 iter_size: 2 lr_policy: "fixed" '
        'weight_decay: 0.1 regularization_type: "L1"'
    )
    monkeypatch.setattr("jaxconv.runs.run.run", lambda start, dataset, config, *_: config)
    asked = ksh_imagenet.recipe(
        TrainConfig(solver=solver, accumulate=1, l1=0.0), "he", 10, pca=True
    )
    config = jaxconv.fit(tiny_net(), DATA, asked)
    assert (config.accumulate, config.l1, config.lr, config.steps) == (1, 0, 0.5, 9)
    assert (config.schedule, config.epochs, config.batch_size) == ("constant", None, 128)


def test_a_recipe_gives_way_to_another_schedule_and_to_empty_values():
    def plan(**settings):
        return drafted(DATA, config=TrainConfig(**settings).with_defaults(**lenet_mnist.CAFFE))[0]

    rates = [plan(drop_at=(5,)).optimizer.schedule.rate_at(step, 10, 0) for step in (4, 5)]
    assert rates == pytest.approx([0.01, 0.001])
    assert [plan(lr_mult=x).optimizer.lr_mult["fc3"]["bias"] for x in (None, ())] == [2, 1]


def test_default_schedules_follow_the_length():
    cosine, step = (drafted(DATA, lr=1.0, schedule=x)[0].optimizer.schedule for x in (None, "step"))
    assert [cosine.rate_at(t, 200, 0) for t in (0, 9, 105)] == pytest.approx([0.1, 1, 0.5])
    assert [step.rate_at(t, 200, 0) for t in (66, 67, 134)] == pytest.approx([1, 0.1, 0.01])


def test_plateau_drops_after_patience_and_only_so_often():
    history, drops = History(), []
    for history.step, top1 in enumerate([0.1, 0.3, 0.2, 0.3, 0.4, 0.1, 0.1, 0.1, 0.1, 0.1]):
        history.record_validation(top1, 1.0, Plateau(0.1, patience=2, max_drops=2))
        drops.append(history.drops)
    assert drops == [0, 0, 0, 1, 1, 1, 2, 2, 2, 2]
    assert history.best_step == 4


def test_numbers_of_numpy_and_jax_are_taken_for_every_field():
    def as_numpy(value):
        return value if isinstance(value, str) else np.array(value)[()]

    settings = {name: x for name, x in UNUSUAL.items() if name != "epochs"}
    config = TrainConfig(**{name: as_numpy(x) for name, x in settings.items()})
    assert repr(config) == repr(TrainConfig(**settings))
    assert repr(TrainConfig(seed=jax.numpy.int32(3))) == repr(TrainConfig(seed=3))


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
        {"mirror": "False"},
        {"drop_at": (-1,)},
        {"ema": 1.0},
    ],
)
def test_bad_settings_name_their_flag(settings):
    with pytest.raises(UserError, match="--" + next(iter(settings)).replace("_", "-")):
        TrainConfig(**settings)


@pytest.mark.parametrize("name", [x.name for x in fields(TrainConfig) if x.type == bool | None])
def test_a_switch_is_written_in_three_ways(name, command, monkeypatch):
    seen, flag = [], "--" + name.replace("_", "-")
    monkeypatch.setattr(
        jaxconv,
        "cross_validate",
        lambda model, data, config, *_, **__: seen.append((config, model, data)),
    )
    for words in (
        [flag],
        [flag, "True"],
        [flag, "false", "--batch-norm", "False"],
        [f"{flag}=False"],
    ):
        command("train", *words, "photos", "--out", "run", "--folds", 2)
    assert [replace(config, folds=None).given() for config, *_ in seen] == [
        {name: x} for x in (True, True, False, False)
    ]
    assert {data for *_, data in seen} == {"photos"}
    assert seen[2][1] == jaxconv.models.SmallCNN(batch_norm=False)


def test_help_shows_real_defaults(command):
    text = " ".join(command("train", "--help-all").replace("│", " ").split())
    assert "in Adam and RMSProp. (default: 0.999)" in text
    assert "default: None" not in text
