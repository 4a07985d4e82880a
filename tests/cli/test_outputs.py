"""No command destroys a file of the user's, or writes among the data."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxconv
from experiments import lenet_mnist
from jaxconv import TrainConfig, UserError
from jaxconv.models import ConvNet
from jaxconv.models.layers import Dense
from tests.helpers import ROOT, blobs, random_classifier, run_python, tiny_net, write_folders


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    random_classifier(tiny_net(), 12, classes=["ant", "bee", "cat"]).save("net")
    write_folders(tmp_path / "data", *blobs(60))


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("predict ~/net ~/data --out ~/{}", "a.csv"),
        ("export ~/net --out ~/{}", "a.onnx"),
        ("boost ~/net ~/data --rounds 1 --features ~/{} --out ~/trees{}", "a.npz"),
    ],
)
def test_only_its_own_unchanged_output_is_replaced(command, line, name):
    for number in (1, 2):
        command(*line.format(name, number).split())
    Path(name).write_bytes(edited := Path(name).read_bytes() + b"\n")
    before = contents()
    assert "--overwrite" in command(*line.format(name, 3).split(), status=2)
    assert contents() == before
    command(*line.format(name, 3).split(), "--overwrite")
    assert Path(name).read_bytes() != edited


@pytest.mark.parametrize(
    ("folder", "line", "message"),
    [
        (".", "boost net d.npz --features d.npz --overwrite", "is an input"),
        (".", "boost net d.npz --features link.npz --overwrite", "is an input"),
        (".", "boost net data --features data/new/f.npz", "is inside data"),
        (".", "predict net data --out data/new/a.csv", "is inside data"),
        (".", "predict net data/ant --out data/new/a.csv", "taken for a class"),
        (".", "export net --out data/new/a.onnx", "taken for a class"),
        (".", "train data --out run --cache-dir data/pixels", "is inside data"),
        (".", "train d.npz --val data --out data/run", "is inside data"),
        ("data", "attack ../net ant", "taken for a class"),
        ("data", "attack ../other ant/000.png", "taken for a class"),
        (".", "train t.csv --out data/run", "is inside data"),
        (".", "train t.csv --out run --cache-dir data/pixels", "is inside data"),
        (".", "train d.npz --out data/run", "taken for a class"),
        (".", "train data --out gs://bucket/run", "gs:// is not supported"),
        (".", "train s3://bucket/data --out run", "s3:// is not supported"),
        (".", "train data --out run --cache-dir gs://bucket", "gs:// is not supported"),
        (".", "predict net data --out gs://bucket/a.csv", "gs:// is not supported"),
        (".", "export net --out gs://bucket/a.onnx", "gs:// is not supported"),
        (".", "attack net data --out gs://bucket", "gs:// is not supported"),
        (".", "train data --out run --folds 30 --blocks 1", "no class has more than 20"),
        (".", "train data --out run --epochs 1e308", "--epochs must be below"),
        (".", "train data --out run --epochs 2e9 --blocks 1", "the limit is 2 billion"),
    ],
)
def test_refusals_change_nothing(command, monkeypatch, tmp_path, folder, line, message):
    np.savez("d.npz", x=blobs()[0], y=np.array(["ant", "bee", "cat"])[blobs()[1]])
    Path("t.csv").write_text("data/ant/000.png,ant\ndata/bee/001.png,bee")
    Path("link.npz").symlink_to("d.npz")
    random_classifier(tiny_net(), 12).save("other")
    before = contents()
    monkeypatch.chdir(folder)
    assert message in command(*line.split(), status=2)
    monkeypatch.chdir(tmp_path)
    assert contents() == before


def test_save_keeps_off_runs_and_boosted_models(command):
    shutil.copytree(ROOT / "tests/fixtures/run-v1", "run")
    command("boost", "net", "data", "--rounds", 1)
    classifier, before = jaxconv.load("net"), contents()
    for folder in ("run", "run/model", "net-boosted"):
        with pytest.raises(UserError, match="holds a run|already there"):
            classifier.save(folder)
    assert contents() == before
    classifier.save("~/net")
    classifier.save("net-boosted", overwrite=True)
    assert type(jaxconv.load("net-boosted")) is jaxconv.Classifier


def test_results_of_a_study_and_of_folds_are_checked_before_training():
    for name in ("study/results.csv", "folds/summary.json", "folds/fold1/.keep"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
    before = contents()
    with pytest.raises(UserError, match="results.csv is already there"):
        lenet_mnist.main(TrainConfig(), "data", Path("~/study"))
    arguments = ConvNet((Dense("fc", 3),)), "data"
    with pytest.raises(UserError, match="summary.json is already there"):
        jaxconv.cross_validate(*arguments, TrainConfig(folds=2), "~/folds")
    assert contents() == before
    jaxconv.cross_validate(*arguments, TrainConfig(folds=2, steps=1, overwrite=True), "folds")
    assert "top1" in Path("folds/summary.json").read_text()


def test_predict_writes_the_rest_and_names_what_it_cannot_read(command):
    Path("data/bee/bad.jpg").write_text("?")
    assert "bad.jpg" in command("predict", "net", "data", "--out", "a.csv", status=2)
    assert len(Path("a.csv").read_text().splitlines()) == 1 + 60
    rows = command("predict", "net", "data", "--skip-unreadable").splitlines()
    assert [row.split("\t")[:2] for row in rows] == [
        line.split(",")[:2] for line in Path("a.csv").read_text().splitlines()[1:]
    ]


def test_predict_writes_into_a_plain_folder_of_images(command, monkeypatch):
    monkeypatch.chdir(shutil.copytree("data/ant", "new"))
    command("predict", "../net", ".", "--out", "a.csv")
    assert len(Path("a.csv").read_text().splitlines()) == 1 + 20


def test_a_users_own_experiments_folder_is_not_hidden():
    Path("experiments").mkdir()
    Path("experiments/mine.py").write_text("import experiments.study; print('mine')")
    assert run_python("-m", "experiments.mine") == "mine\n"
