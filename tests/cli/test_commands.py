import csv
import json
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

import jaxconv
from jaxconv.cli.main import COMMANDS, main
from jaxconv.parallel.layout import Layout
from tests.helpers import assert_close, blobs, run_python, write_folders

NAMES = ("=1+1", "<b>", "[red]猫")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    images, labels = blobs(60)
    labels[:12] = np.roll(labels[:12], 1)  # so that there are mistakes to show
    write_folders(root / "data", images, labels, NAMES)
    flags = (
        f"--out {root}/run --steps 60 --blocks 1 --filters 4 --lr 0.05 --holdout 0.4 --devices 1"
    )
    main(["train", f"{root}/data", *flags.split()])
    return root / "run", root / "data"


def test_evaluate_scores_what_was_held_out(trained, command):
    summary = json.loads((trained[0] / "summary.json").read_text())
    figures = json.loads(command("evaluate", *trained, "--json", "--batch-size", 7, "--top-k", 9))
    assert (figures["count"], figures["top1"]) == (summary["count"], summary["top1"])
    assert (figures["count"], len(figures["top_k"])) == (24, 3)
    assert all(name in command("evaluate", *trained) for name in NAMES)


def test_scoring_keeps_to_the_devices_asked_for(trained, command, monkeypatch, on_cpu):
    sizes, create = [], Layout.create

    def counted(name, model, devices):
        sizes.append(len(devices))
        return create(name, model, devices)

    monkeypatch.setattr(Layout, "create", counted)
    for name in ("evaluate", "predict"):
        command(name, *trained, "--devices", 2)
    assert sizes == [2, 2]


def test_predict_in_a_fresh_process_gives_evaluates_accuracy(trained, command, tmp_path):
    args = "--out", tmp_path / "p.csv", "--top-k", 2, "--batch-size", 5, "--devices", 3
    run_python("-m", "jaxconv", "predict", *trained, *args)
    with (tmp_path / "p.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["class"] for row in rows} == {"'=1+1", "<b>", "[red]猫"}
    right = [row["file"].split("/")[-2] == row["class"].lstrip("'") for row in rows]
    figures = json.loads(command("evaluate", *trained, "--json", "--split", "train"))
    assert (len(right), np.mean(right)) == (60, figures["top1"])
    assert 0.5 < figures["top1"] < 1


def test_predict_keeps_the_order_of_paths_and_arrays(trained):
    classifier, files = jaxconv.load(trained[0] / "model"), sorted(trained[1].rglob("*.png"))[::-9]
    arrays = np.stack([Image.open(file) for file in files])
    mixed = [str(files[0]), arrays[1], *files[2:]]
    assert_close(classifier.predict(mixed), classifier.predict(arrays))
    assert classifier.predict([]).shape == (0, 3)


def test_ensemble_averages_probabilities_by_class_name(trained):
    from dataclasses import replace

    first = jaxconv.load(trained[0])
    second = replace(first, classes=first.classes[::-1])
    images, labels = blobs(9, seed=5)
    both = (first.predict(images) + second.predict(images)[:, ::-1]) / 2
    result = jaxconv.evaluate([first, second], (images, labels))
    assert result.loss == pytest.approx(-np.log(both[range(9), labels]).mean(), rel=1e-5)


def test_report_is_one_file_in_which_names_stay_text(trained):
    page = (trained[0] / "report.html").read_text("utf-8")
    assert "<b>&lt;b&gt;</b>" in page
    assert "<b><b>" not in page
    assert page.count("src=") == page.count('src="data:image/png') > 14


def test_check_finds_faults_and_copies(tmp_path, command):
    for split, seed in [("train", 0), ("val", 1)]:
        write_folders(tmp_path / split, *blobs(6, seed=seed))
    shutil.copy(tmp_path / "train/ant/000.png", tmp_path / "val/bee/copy.png")
    (tmp_path / "val/cat/bad.jpg").write_text("?")
    found = json.loads(command("check", tmp_path, "--json"))
    assert (found["counts"], found["sizes"]) == ({"train": 6, "val": 8}, {"12x12": 13})
    assert found["duplicates"] == [["train/ant/000.png (train)", "val/bee/copy.png (val)"]]
    assert "bad.jpg" in command("check", tmp_path)


def test_summary(command):
    total = command("summary", "vgg16").split()[-2:]
    assert total == ["138,357,544", "30,940,528,640"]  # twice the published 15.47 G multiply-adds


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train {new} --out {new}", "no such file"),
        ("train {data} --out {new} --model resnet", "choose from smallcnn"),
        ("train {data} --out {new} --model lenet --blocks 2", "lenet has no option blocks"),
        ("train {data} --out {new} --model vgg11 --image-size 16", "at least 32x32"),
        ("train {data} --out {new} --overwrite", "never overwritten"),
        ("train {data} --out {data}/run", "taken for a class"),
        ("train {data}/<b> --out {new}", "is not a data set"),
        ("evaluate {data} {data}", "not a run or a model"),
        ("predict {run} {run}/config.json", "config.json: cannot be read as an image"),
        ("predict {run} {data} --top-k 0", "--top-k must be above 0"),
    ],
)
def test_mistakes_get_one_message_and_leave_nothing(trained, command, tmp_path, line, message):
    args = line.format(run=trained[0], data=trained[1], new=tmp_path / "new").split()
    assert message in command(*args, status=2)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_short(command, name):
    assert 5 < len(command(name, "--help").splitlines()) < 75


def test_training_images_stay_out_of_the_score_when_the_folder_changes(trained, tmp_path):
    data = write_folders(
        shutil.copytree(trained[1], tmp_path / "moved"), *blobs(1, seed=9), NAMES, ".bmp"
    )
    assert len(jaxconv.evaluate(trained[0], data).labels) == 24 + 1
    assert len(jaxconv.evaluate(trained[0], (blobs(60, seed=9)[0], blobs(60)[1])).labels) == 60


def test_single_pictures_in_every_form(trained):
    classifier, palette = jaxconv.load(trained[0]), Image.fromarray(blobs(3)[0][2]).convert("P")
    pixels = np.asarray(palette.convert("RGB"))
    for picture in (palette, [palette], pixels):
        assert_close(classifier.predict(picture), classifier.predict(pixels[None]))
    assert classifier.predict(pixels[..., 0]).shape == (1, 3)


def test_flags_for_tables_and_scales_reach_every_command(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiles").mkdir()
    rows = ["a,b,c,d"]
    for number, (image, label) in enumerate(zip(*blobs(36), strict=True)):
        part, scale = ("train", 1 / 255) if number < 30 else ("val", 1)
        tifffile.imwrite(f"tiles/{number}.tif", np.float32(image * float(scale)), photometric="rgb")
        rows.append(f"{number},{NAMES[label]},{part},x")
    (tmp_path / "t.csv").write_text("\n".join(rows), "utf-8")
    flags = "--file-column a --label-column b --split-column c --image-folder tiles"
    for line in (
        "train t.csv --out run --steps 1 --blocks 1",
        "evaluate run t.csv",
        "boost run t.csv --rounds 1",
    ):
        assert "--any-scale" in command(*f"{line} {flags}".split(), status=2)
        assert "on 6 images (val)" in command(*f"{line} {flags} --any-scale".split())
