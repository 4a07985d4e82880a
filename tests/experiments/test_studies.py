import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from experiments import adversarial, deepsat, food101, lego, lenet_mnist
from jaxconv import TrainConfig, UserError
from jaxconv.data import open_dataset
from tests.helpers import blobs, random_classifier, tiny_net

CONFIG = TrainConfig(steps=30, batch_size=8, devices=1)


@pytest.fixture
def data(tmp_path):
    def write(side, bands):
        (train, labels), (test, test_labels) = (
            blobs(n, side, bands=bands, seed=n) for n in (60, 12)
        )
        np.savez(
            tmp_path / "data.npz", x_train=train, y_train=labels, x_test=test, y_test=test_labels
        )
        return str(tmp_path / "data.npz")

    return write


def column(out, name):
    with (out / "results.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("study", [deepsat, food101, lego])
def test_study_without_data_says_where_to_get_it(study):
    with pytest.raises(UserError, match="needs --data: .*(Kaggle|ETH)"):
        study.main(CONFIG)


@pytest.mark.parametrize(
    ("study", "settings", "options", "message"),
    [
        (deepsat, {"folds": 4, "fold": 1}, {}, "leave out --folds"),
        (lenet_mnist, {"bands": "a=0"}, {}, "leave out --bands"),
        (food101, {}, {"runs": ("caffenet-tuned",)}, "none of --runs"),
        (adversarial, {"lr": 0.1}, {"model": "run"}, "already trained: leave out --lr"),
        (adversarial, {}, {"epsilons": (-1,)}, "--epsilons"),
    ],
)
def test_what_would_give_a_wrong_table_is_refused(
    study, settings, options, message, data, tmp_path
):
    with pytest.raises(UserError, match=message):
        study.main(TrainConfig(**settings), data(12, 3), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_same_digit_bands_are_other_images_of_the_class():
    images = np.arange(12, dtype=np.uint8).reshape(12, 1, 1, 1).repeat(2, 1)
    split = lenet_mnist.with_same_digit(open_dataset((images, np.arange(12) % 3))).splits["train"]
    assert split.images.stack(np.array([4]))[0, 0, 0].tolist() == [4, 7, 10, 1]


@pytest.mark.slow
def test_lenet_mnist_and_adversarial(data, tmp_path):
    out, path = tmp_path / "out", data(28, 1)
    lenet_mnist.main(
        TrainConfig(steps=150, batch_size=8, lr=2e-3, devices=1), path, out, ("copies",)
    )
    assert column(out, "top-1") == [1]
    with pytest.raises(UserError, match="results.csv is already there, and not as the adversarial"):
        adversarial.main(CONFIG, path, out)
    adversarial.main(replace(CONFIG, overwrite=True), path, out, epsilons=(0, 128))
    assert column(out, "PGD")[0] > 0.6 > column(out, "PGD")[1]


@pytest.mark.slow
def test_lego(data, tmp_path):
    lego.main(CONFIG, data(20, 3), tmp_path / "out", cases=(1,))
    assert column(tmp_path / "out", "top-1")[0] > 0.6


@pytest.mark.slow
def test_deepsat_resumes(data, tmp_path, monkeypatch, capsys):
    deepsat.main(CONFIG, data(12, 4), tmp_path / "out", 5, 3, 3)
    first = (tmp_path / "out/results.csv").read_text()
    assert min(column(tmp_path / "out", "top-1")) > 0.6
    monkeypatch.setattr(deepsat.trees, "grow", lambda *_, **__: pytest.fail("grown again"))
    deepsat.main(CONFIG, data(12, 4), tmp_path / "out", 5, 3, 3)
    assert "already finished" in capsys.readouterr().err
    assert (tmp_path / "out/results.csv").read_text() == first


@pytest.mark.slow
def test_food101_judges_the_entropy_band(data, tmp_path, capsys):
    random_classifier(tiny_net(), 12).save(tmp_path / "net")
    food101.main(
        CONFIG,
        data(12, 3),
        tmp_path / "out",
        ("vgg", "vgg-entropy"),
        vgg_weights=str(tmp_path / "net"),
    )
    plain, entropy = column(tmp_path / "out", "top-1")
    assert f" vgg: {entropy - plain:+.1%} (paired 95% interval" in capsys.readouterr().out
    runs = (tmp_path / "out" / name / "summary.json" for name in ("vgg", "vgg-entropy"))
    assert column(tmp_path / "out", "top-1") == [json.loads(x.read_text())["top1"] for x in runs]
