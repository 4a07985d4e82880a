"""Data sets as they are published. Each image's brightness tells its class."""

import numpy as np
import pytest
from PIL import Image

from jaxconv import UserError
from jaxconv.data import open_dataset
from jaxconv.data.picture import Hints

CLASSES = ("ant", "bee", "cat")


def build(root, images, tables):
    """A pattern of paths or rows stands for three, with {i} the class's number and {c} its name."""
    for i, name in enumerate(CLASSES):
        for pattern in images.split():
            (path := root / pattern.format(i=i, c=name)).parent.mkdir(parents=True, exist_ok=True)
            is_decoy = "masks" in pattern or ("unlabelled" in tables and "test" in pattern)
            Image.new("L", (4, 4), 99 if is_decoy else i).save(
                path, "ppm" if "pgm" in pattern else "png"
            )
    for file, (header, *rows) in tables.items():
        one_hot = [",".join(str(int(i == j)) for j in range(3)) for i in range(3)]
        lines = [x.format(i=i, c=c, hot=one_hot[i]) for x in rows for i, c in enumerate(CLASSES)]
        (root / file).write_text("\n".join([header, *lines]))


def counts(dataset):
    for split in dataset.splits.values():
        found = [split.images.read(i, Hints()).pixels[0, 0, 0] for i in range(len(split))]
        assert found == split.labels.tolist()
    assert dataset.classes in (CLASSES, ("0", "1", "2"))
    return " ".join(f"{name} {len(split)}" for name, split in dataset.splits.items())


UNLABELLED = {"unlabelled": [""]}
PAIR = "a/x{i}.png a/y{i}.png"


@pytest.mark.parametrize(
    ("images", "tables", "expected"),
    [
        ("masks/{i}.png images/train/{i}.png", {"train.csv": ["id,label", "{i},{c}"]}, "train 3"),
        ("masks/{i}.png {c}/0.png", {"train.csv": ["file,label", "0.png,{c}"]}, "train 3"),
        (
            "train_images/{i}.png test_masks/{i}.png",
            {"train.csv": ["id,label,split", "{i},{c},train", "{i},{c},test"]},
            "train 3 test 3",
        ),
        (
            "images/{i}.png",
            {"t.csv": ["file,original,label,dataset,is_valid_image", "{i},0.png,{c},coco,1"]},
            "train 3",
        ),
        (
            "images/{i}.png",
            {"t.csv": ["id,url,label,label_name", "{i},http://a/0.jpg,7{i},{c}"]},
            "train 3",
        ),
        ("trainset/{c}/a.png testset/{c}/a.png", {}, "train 3 test 3"),
        ("TrainImages/{c}/a.pgm ValImages/{c}/a.pgm", {}, "train 3 val 3"),
        ("train/{c}/a.png test/test/{i}.png", UNLABELLED, "train 3"),
        ("train/{c}/a.png test/{i}.png", UNLABELLED, "train 3"),
        (
            "top/train/{c}/images/a.png top/val/images/{i}.png",
            {"top/val/val_annotations.txt": ["", "{i}.png\t{c}\t0\t0\t9\t9"]},
            "train 3 val 3",
        ),
        (
            "train/{i}.png valid/{i}.png",
            {
                f"{x}/_classes.csv": ["filename, ant, bee, cat", "{i}.png,{hot}"]
                for x in ("train", "valid")
            },
            "train 3 val 3",
        ),
        (
            "train_images/{i}.png test_images/{i}.png",
            UNLABELLED
            | {
                "train.csv": ["id_code,diagnosis", "{i},{i}"],
                "test.csv": ["id_code", "{i}"],
                "sample_submission.csv": ["id_code,diagnosis", "{i},0"],
            },
            "train 3",
        ),
        (
            "train/{i}.png test/{i}.png",
            UNLABELLED | {"labels.csv": ["id,breed", "{i},{c}"]},
            "train 3",
        ),
        (
            "Train/{i}/a.png Test/{i}.png Meta/{i}.png",
            {
                "Train.csv": ["Width,ClassId,Path", "4,{i},Train/{i}/a.png"],
                "Test.csv": ["Width,ClassId,Path", "4,{i},Test/{i}.png"],
            },
            "train 3 test 3",
        ),
        (
            "images_part_1/x{i}.jpg images_part_2/y{i}.png",
            {"metadata.csv": ["image_id,label", "x{i},{c}", "y{i},{c}"]},
            "train 6",
        ),
        (
            "images/{i}.png masks/{i}.png",
            {"train.csv": ["id,label_id,label_name", "{i},7{i},{c}"]},
            "train 3",
        ),
        (
            "imgs/train/{c}/a.png",
            {"train.csv": ["subject,classname,img", "s,{c},a.png"]},
            "train 3",
        ),
        (PAIR, {"train.csv": ["file,label", "/a/x{i}.png,{c}", "/a/y{i}.png,{c}"]}, "train 6"),
        (PAIR, {"train.txt": ["", "C:\\old\\a\\x{i}.png {i}"]}, "train 3"),
        (
            PAIR,
            {"a.csv": ["filepaths,labels,data set", "a/x{i}.png,{c},Train", "a/y{i}.png,{c},dev"]},
            "train 3 val 3",
        ),
        (
            PAIR,
            {"a.csv": ["file,label,Usage", "a/x{i}.png,{c},Training", "a/y{i}.png,,test"]},
            "train 3",
        ),
        (
            PAIR,
            {"a.csv": ["file,label,is_training_img", "a/x{i}.png,{c},1", "a/y{i}.png,{c},0"]},
            "train 3 test 3",
        ),
        (
            PAIR,
            {
                "a.csv": [
                    "file,ant,bee,cat,is_valid",
                    "a/x{i}.png,{hot},False",
                    "a/y{i}.png,{hot},True",
                ]
            },
            "train 3 val 3",
        ),
        (PAIR, {"train.txt": ["", "a/x{i}.png {i}"], "test.txt": ["", "a/y{i}.png 0"]}, "train 3"),
        (
            PAIR,
            {
                "train.csv": ["file,label", "a/x{i}.png,{c}"],
                "test.csv": ["file,label", "a/y{i}.png,?"],
            },
            "train 3",
        ),
    ],
)
def test_ordinary_layouts_open(tmp_path, images, tables, expected):
    build(tmp_path, images, tables)
    assert counts(open_dataset(tmp_path)) == expected


@pytest.mark.parametrize(
    ("images", "rows", "message", "options", "expected"),
    [
        (
            "a/{i}.png",
            ["file,age,dx", "a/{i}.png,5,{c}"],
            "--label-column",
            {"label_column": "DX"},
            "train 3",
        ),
        (
            "a/{i}.png masks/{i}.png",
            ["left,right,label", "a/{i}.png,masks/{i}.png,{c}"],
            "--file-column",
            {"file_column": "left"},
            "train 3",
        ),
        (
            "a/{i}.png masks/{i}.png",
            ["file,label", "{i}.png,{c}"],
            "--image-folder",
            {"image_folder": "a"},
            "train 3",
        ),
        (
            PAIR,
            ["file,label,s1,s2", "x{i}.png,{c},train,val", "y{i}.png,{c},val,val"],
            "--split-column",
            {"split_column": "s1"},
            "train 3 val 3",
        ),
        (
            PAIR,
            ["file,label,set", "x{i}.png,{c},A"],
            "--split-column none",
            {"split_column": "none"},
            "train 3",
        ),
        (
            "a/{i}.png",
            ["file,ant,bee,cat,note", "{i}.png,{hot},x"],
            "--label-column",
            {"label_column": "ant,bee,cat"},
            "train 3",
        ),
    ],
)
def test_an_ambiguous_table_names_the_flag_that_settles_it(
    tmp_path, monkeypatch, command, images, rows, message, options, expected
):
    monkeypatch.chdir(tmp_path)
    build(tmp_path, images, {"t.csv": rows})
    assert message in command("check", "t.csv", status=2)
    assert counts(open_dataset("t.csv", **options)) == expected
    ((name, value),) = options.items()
    assert "unusable: 0" in command("check", "t.csv", "--" + name.replace("_", "-"), value)


@pytest.mark.parametrize(
    ("images", "rows", "message"),
    [
        ("{i}.png", ["file,x,y", "{i}.png,1,1"], "line 2: an image needs one label"),
        ("test/{i}.png", ["id,label", "{i},{c}"], "cannot find"),
        ("other/{i}.png", ["file,label", "train/{i}.png,{c}"], "cannot find"),
        (
            "{i}.png",
            ["file,label,category", "{i}.png,{i},indoor"],
            "two columns could be the label",
        ),
        ("{i}.png", ["", "{i}.png,{i},alice"], "several columns could be the label"),
        ("{i}.png", ["x,ant", "{i}.png,{c}"], "is this a title or an image"),
        (
            "{i}.png",
            ["file,label,phase", *(f"{{i}}.png,{{c}},{x}" for x in ("train", "test", "tst"))],
            "line 8: 'tst'",
        ),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, images, rows, message):
    build(tmp_path, images, {"train.csv": rows})
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


def test_classes_that_sound_like_something_else(tmp_path):
    build(
        tmp_path,
        "photos/{i}.png drawings/{i}.png",
        {"t.csv": ["file,author", "photos/{i}.png,{c}"]},
    )
    assert open_dataset(tmp_path).classes == ("drawings", "photos")
    assert open_dataset(tmp_path, label_column="author").classes == CLASSES
    build(tmp_path, "", {"t.csv": ["file,is_car,is_train,is_bus", "photos/{i}.png,{hot}"]})
    assert open_dataset(tmp_path / "t.csv").classes == ("is_bus", "is_car", "is_train")
    build(tmp_path / "b", "train/{c}/a.png train/unknown/a.png test/unknown/{i}.png", {})
    assert open_dataset(tmp_path / "b").splits["test"].labels.tolist() == [3, 3, 3]


def test_split_folders_are_never_classes_but_a_train_may_be_a_vehicle(tmp_path):
    for number, names in enumerate(
        ["train test", "train_images test_images", "seg_train seg_test"]
    ):
        build(tmp_path / str(number), " ".join(f"{x}/{{i}}.png" for x in names.split()), {})
        with pytest.raises(UserError, match="is a split, and needs a subfolder"):
            open_dataset(tmp_path / str(number))
    for number, names in enumerate(
        [("bus", "train"), ("blood_test", "steam_train"), ("bullet_train", "cat", "test_tube")], 5
    ):
        build(tmp_path / str(number), " ".join(f"{x}/{{i}}.png" for x in names), {})
        assert open_dataset(tmp_path / str(number)).classes == names


def test_links_in_circles_and_gdals_side_files_are_no_images(tmp_path):
    build(tmp_path, "{c}/a.png {c}/a.png.ovr {c}/a.png.msk", {})
    for link, target in {
        "up": ".",
        "self": "self",
        "ant/x": "y",
        "ant/y": "x",
        "bee/up": "..",
    }.items():
        (tmp_path / link).symlink_to(target)
    assert counts(open_dataset(tmp_path)) == "train 3"


@pytest.mark.parametrize(
    ("names", "files", "labels"),
    [
        ("batches.meta.txt", ("data_batch_1.bin", "test_batch.bin"), 1),
        ("fine_label_names.txt", ("train.bin", "test.bin"), 2),
    ],
)
def test_cifars_binary_batches(tmp_path, names, files, labels):
    (folder := tmp_path / "cifar-bin").mkdir()
    (folder / names).write_text("\n".join(CLASSES) + "\n\n")
    pixels = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    pixels[:, 0, 0, 0] = range(3)
    rows = [bytes([9, i][-labels:]) + x.transpose(2, 0, 1).tobytes() for i, x in enumerate(pixels)]
    for file in files:
        (folder / file).write_bytes(b"".join(rows))
    dataset = open_dataset(tmp_path)
    assert counts(dataset) == "train 3 test 3"
    np.testing.assert_array_equal(dataset.splits["test"].images.pixels, pixels)
