import json

import pytest

from experiments.ksh_imagenet import ablated, main
from jaxconv import TrainConfig
from jaxconv.models import AlexNet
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
