import gzip
import struct

import numpy as np
import pytest
import scipy.io
from PIL import Image

from jaxconv import UserError
from jaxconv.data import open_dataset
from jaxconv.data.picture import Hints
from tests.helpers import blobs, write_folders

IMAGES, LABELS = blobs(6, side=28)
NAMES = ("an ant", "bée", "猫")
PATHS = [f"{NAMES[label]}/{number:03}.png" for number, label in enumerate(LABELS)]
ROWS = [(path, NAMES[label]) for path, label in zip(PATHS, LABELS, strict=True)]


@pytest.fixture
def root(tmp_path):
    return write_folders(tmp_path / "data", IMAGES, LABELS, NAMES)


def assert_holds(data, splits=("train",), names=NAMES, images=IMAGES):
    dataset = open_dataset(data)
    assert tuple(dataset.splits) == splits
    expected = sorted((names[y], x.tobytes()) for x, y in zip(images, LABELS, strict=True))
    for split in dataset.splits.values():
        pictures = [split.images.read(i, Hints()).pixels.tobytes() for i in range(len(split))]
        assert (
            sorted(zip([dataset.classes[y] for y in split.labels], pictures, strict=True))
            == expected
        )


def test_class_folders_pass_over_clutter_and_count_the_rest(root, capsys):
    for clutter in (
        "__MACOSX/a.png",
        ".git/a.png",
        "bée/._000.png",
        "bée/Thumbs.db",
        "bée/notes.txt",
    ):
        (root / clutter).parent.mkdir(exist_ok=True)
        (root / clutter).write_text("BMX")
    (root / PATHS[0]).rename(root / "an ant/no-suffix")
    (root / "an ant/loop").symlink_to(root)
    assert_holds(root)
    assert "Left out 1 " in capsys.readouterr().err
    assert_holds(root.parent)


def test_stray_tables_do_not_replace_class_folders(tmp_path):
    write_folders(tmp_path / "train", IMAGES, LABELS, NAMES)
    for stray in ("predictions.csv", "test.csv", "val.txt"):
        (tmp_path / stray).write_text("file,class\na.png,x\n")
        assert_holds(tmp_path)


def test_split_folders_as_kaggle_ships_them(tmp_path):
    for name in ("seg_train/seg_train", "seg_test/seg_test"):
        write_folders(tmp_path / name, IMAGES, LABELS, NAMES)
    assert_holds(tmp_path, ("train", "test"))


def test_one_class_map_from_train(tmp_path):
    write_folders(tmp_path / "Train", IMAGES, LABELS)
    write_folders(tmp_path / "VALID", IMAGES[2::3], LABELS[2::3])
    assert open_dataset(tmp_path).splits["val"].labels.tolist() == [2, 2]
    write_folders(tmp_path / "test", IMAGES[:1], [0], ["dog"])
    with pytest.raises(UserError, match="test has classes that train lacks: 'dog'"):
        open_dataset(tmp_path)
    (tmp_path / "Train/emu").mkdir()
    with pytest.raises(UserError, match="emu: this class has no images"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n" + "".join(f"{p},{c}\n" for p, c in ROWS),
        "\ufeffFile Name;Class\r\n;\r\n" + "".join(f"{p} ; {c}\r\n\r\n" for p, c in ROWS),
        "".join(f'"{c}"\t"{p}"\n' for p, c in ROWS).replace("/", "\\"),
        "My photos\n\n,label,image_path,note\n" + "".join(f"1,{c},{p},x\n" for p, c in ROWS),
        "sep=;\nfile;label\n" + "".join(f"{p};{c}\n" for p, c in ROWS).replace("é", "e\u0301"),
    ],
)
def test_csv_as_people_save_it(root, text):
    (root / "labels.csv").write_bytes(text.encode())
    assert_holds(root / "labels.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"file,label\na.png,x\nb.png,\n", "line 3: the label is missing"),
        ("a.csv", b"file,label\na.png,x,y\n", "line 2: too many cells"),
        ("a.csv", b"file,label,split\na.png,x,old\n", "line 2: 'old' is not train"),
        ("a.csv", b"file,label,class\na.png,x,y\n", "line 1: two columns could be the label"),
        ("a.csv", b"file,label\n\xe9.png,x\n", "line 2: not UTF-8"),
        ("a.csv", b'file,label\na.png,"x\nb.png,y\n', "line 2: a name runs over several lines"),
        ("a.csv", b"a.avif,x\nb.png,y\n", "line 1: is this a title or an image"),
        ("a.txt", b"a.png 0\n\nb.png\n", "line 3: expected a path and a class number"),
    ],
)
def test_bad_lines_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}, {message}"):
        open_dataset(tmp_path / name)


@pytest.mark.parametrize(
    ("start", "gap", "end"), [("", " ", "\n"), ("\ufeff", "\t", " \r\n\r\n"), ("", ";", "\n")]
)
def test_caffe_lists(root, start, gap, end):
    lines = "".join(f"{p}{gap}{2 - y}{end}" for p, y in zip(PATHS, LABELS, strict=True))
    (root / "train.txt").write_bytes((start + lines).encode())
    (root / "val.txt").write_bytes(lines.replace("/", "\\").encode())
    (root / "cat.txt").write_bytes((start + end.join(NAMES[::-1])).encode())
    assert_holds(root, ("train", "val"))
    (root / PATHS[0]).unlink()
    with pytest.raises(UserError, match="train.txt, line 1: .*000.png.*No such file"):
        open_dataset(root).splits["train"].images.read(0, Hints())


def test_food101_layout(tmp_path):
    write_folders(tmp_path / "images", IMAGES, LABELS, NAMES)
    for file in list(tmp_path.rglob("*.png")):
        file.rename(file.with_suffix(".jpg"))
    (tmp_path / "meta").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"meta/{split}.txt").write_text("\n".join(p[:-4] for p in PATHS), "utf-8")
    assert_holds(tmp_path, ("train", "test"))


def test_kaggle_imagenet(tmp_path):
    names, inner = ("n01", "n02", "n03"), tmp_path / "ILSVRC/Data/CLS-LOC"
    write_folders(inner / "train", IMAGES, LABELS, names)
    (inner / "val").mkdir()
    for number, image in enumerate(IMAGES):
        Image.fromarray(image).save(inner / f"val/v{number}.JPEG", "png")
    rows = [f"v{i},{names[y]} 1 2 3 4 {names[y]} 5 6 7 8 " for i, y in enumerate(LABELS)]
    (tmp_path / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows]))
    assert_holds(tmp_path, ("train", "val"), names)


def test_idx_files(tmp_path):
    grey = IMAGES[..., 0]
    for name, array in [("images-idx3", grey), ("labels-idx1", LABELS.astype("u1"))]:
        content = (
            struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        )
        (tmp_path / f"train-{name}-ubyte").write_bytes(content)
        (tmp_path / f"t10k-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    assert_holds(tmp_path, ("train", "test"), "012", grey)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(content[:-1])
    with pytest.raises(UserError, match="train-labels-idx1-ubyte: cannot be read"):
        open_dataset(tmp_path)


def test_arrays(tmp_path):
    assert_holds((IMAGES.astype(int), [NAMES[y] for y in LABELS]))
    pairs = {
        "x_train": IMAGES,
        "y_train": LABELS,
        "val_images": IMAGES,
        "val_labels": np.eye(3)[LABELS],
    }
    np.savez(tmp_path / "a.npz", classes=NAMES, **pairs)
    assert_holds(tmp_path / "a.npz", ("train", "val"))
    with pytest.raises(UserError, match="bands first"):
        open_dataset((IMAGES.transpose(0, 3, 1, 2), LABELS))
    with pytest.raises(UserError, match="6 images and 5 labels"):
        open_dataset((IMAGES, LABELS[:5]))


def test_sat6_files(tmp_path):
    (images, _), one_hot, names = blobs(6, 28, bands=4), np.eye(6, dtype="u1")[LABELS], "abcdef"
    codes = {names[i]: [str(int(i == j)) for j in range(6)] for i in (3, 1, 0, 2, 5, 4)}
    arrays = {"annotations": np.array([["".join(v), k] for k, v in codes.items()], object)}
    (tmp_path / "csv").mkdir()
    for part in ("train", "test"):
        arrays |= {f"{part}_x": np.moveaxis(images, 0, 3), f"{part}_y": one_hot.T}
        np.savetxt(tmp_path / f"csv/X_{part}_sat6.csv", images.reshape(6, -1), "%d", ",")
        np.savetxt(tmp_path / f"csv/y_{part}_sat6.csv", one_hot, "%d", ",")
    (tmp_path / "csv/sat6annotations.csv").write_text(
        "\n".join(",".join([k, *v]) for k, v in codes.items())
    )
    scipy.io.savemat(tmp_path / "sat-6-full.mat", arrays)
    for path in (tmp_path, tmp_path / "csv"):
        assert_holds(path, ("train", "test"), names, images)


@pytest.mark.parametrize(
    ("name", "classes", "counts"),
    [
        ("mnist", 10, [60000, 10000]),
        ("imagenette", 10, [2000, 500]),
        ("food10", 10, [500, 250]),
        ("lego", 11, [2200, 440]),
        ("eurosat-rgb", 10, [2400, 600]),
        ("eurosat-13band", 10, [80]),
        ("sat6-layout", 6, [360, 120]),
        ("sat6-layout/csv", 6, [48, 24]),
    ],
)
def test_real_sets_open_from_their_path(real_data, name, classes, counts):
    dataset = open_dataset(real_data / name)
    assert (len(dataset.classes), [*map(len, dataset.splits.values())]) == (classes, counts)
