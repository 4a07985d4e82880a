import json

import pytest

import jaxconv
from experiments.ksh_imagenet import ABLATIONS, ablated, ablation_row, main
from jaxconv import TrainConfig
from jaxconv.models import AlexNet, ConvNet
from jaxconv.models.layers import LRN, Conv, Dense
from jaxconv.models.summary import summarize
from tests.helpers import blobs, run_python, write_folders


def test_ablations_keep_the_papers_map_sizes():
    rows = summarize(
        ablated(AlexNet(), no_lrn=True, no_overlap=True, one_tower=True), (224, 224, 3)
    )
    outputs = {row.layer.name: row.output for row in rows if hasattr(row.layer, "name")}
    assert "norm1" not in outputs
    assert {row.layer.size for row in rows if "pool" in getattr(row.layer, "name", "")} == {2}
    assert [outputs[name] for name in ("pool1", "pool2", "conv4", "pool5", "fc6")] == [
        *[(27, 27, 48), (13, 13, 128), (13, 13, 192), (6, 6, 256), (4096,)]
    ]


@pytest.mark.slow
def test_papers_recipe_on_two_towers(tmp_path):
    for split in ("train", "val"):
        write_folders(tmp_path / "data" / split, *blobs(13, side=80, seed=len(split)))
    config = TrainConfig(steps=3, batch_size=4, image_size=67, devices=2)
    main(config, str(tmp_path / "data"), tmp_path / "run", width=0.05, init="paper")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    settings = json.loads((tmp_path / "run/config.json").read_text())["settings"]
    assert (summary["count"], summary["crops"]) == (13, 10)
    assert (settings["parallel"], settings["normalize"]) == ("towers", "mean-image")
    assert (tmp_path / "run/filters.png").exists()


@pytest.mark.slow
def test_demo_makes_two_devices_and_learns(tmp_path):
    args = "-m", "experiments.ksh_imagenet", "--epochs", 3, "--width", 0.125
    assert "This is a demo" in run_python(*args, cwd=tmp_path, env={"XLA_FLAGS": ""})
    assert json.loads((tmp_path / "runs/ksh-demo/summary.json").read_text())["top1"] > 0.8


def test_each_ablation_has_its_folder_and_one_command_gives_the_table(tmp_path, monkeypatch):
    """A small net stands in for each of them."""
    trained, fit = {}, jaxconv.fit

    def record(model, data, config, out):
        trained[out.name] = sum(isinstance(x, LRN) for x in model.layers), config.lighting
        small = ConvNet((Conv("conv1", 2, 3), Dense("fc", 3)))
        return fit(small, data, TrainConfig(steps=1, batch_size=4, devices=1), out)

    monkeypatch.setattr(jaxconv, "fit", record)
    monkeypatch.chdir(tmp_path)
    data = str(write_folders(tmp_path / "data", *blobs(12)))
    main(TrainConfig(), data, no_lrn=True)
    assert list(trained) == ["ksh-no-lrn"]
    main(TrainConfig(), data, ablations=True)
    assert trained == {
        "ksh-no-lrn": (0, 0.1),
        **dict.fromkeys(["ksh", "ksh-one-tower", "ksh-no-overlap"], (2, 0.1)),
        "ksh-no-pca": (2, 0),
    }
    rows = (tmp_path / "runs/ksh-ablations/results.csv").read_text().splitlines()
    assert [row.split(",")[0] for row in rows[1:]] == ["full", *ABLATIONS]


def test_the_table_gives_the_rise_in_error():
    found = {"top1": 0.5, "top5": 0.8, "gain": -0.014, "gain_interval": (-0.02, -0.008)}
    assert ablation_row("no-lrn", found)["top-1 rises by"] == "1.4 (0.8 to 2.0)"
