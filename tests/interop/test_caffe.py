import jax
import lmdb
import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

import jaxconv
from jaxconv import TrainConfig, UserError
from jaxconv.data import open_dataset
from jaxconv.data.images import Arrays
from jaxconv.data.picture import Hints
from jaxconv.data.sources.lmdb import datum_class
from jaxconv.interop import caffe
from jaxconv.interop.caffe.schema import Net
from tests.helpers import assert_close, read_metrics
from tests.interop import reference

NET = """
layer { name: "in" type: "Data" top: "x" top: "y" data_param { batch_size: 4 }
  transform_param { crop_size: 9 scale: 0.5 mean_value: 10 mean_value: 20 mean_value: 30 } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "c" param { lr_mult: 0 }
  convolution_param { num_output: 4 kernel_size: 3 stride: 2 pad: 1 } }
layer { name: "relu" type: "ReLU" bottom: "c" top: "c" }
layer { name: "side" type: "InnerProduct" bottom: "c" top: "s"
  inner_product_param { num_output: 3 } }
layer { name: "loss1" type: "SoftmaxWithLoss" bottom: "s" bottom: "y" loss_weight: 0.3 }
layer { name: "norm" type: "LRN" bottom: "c" top: "n" lrn_param { alpha: 0.0001 } }
layer { name: "both" type: "Concat" bottom: "c" bottom: "n" top: "b" }
layer { name: "pool" type: "Pooling" bottom: "b" top: "p"
  pooling_param { kernel_size: 2 stride: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "p" top: "f" inner_product_param { num_output: 3 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "f" bottom: "y" }
"""
RANDOM = np.random.default_rng(0)
BLOBS = {
    name: [RANDOM.normal(0, 0.03, size).astype("f4") for size in (shape, shape[:1])]
    for name, shape in [("conv", (4, 3, 3, 3)), ("side", (3, 100)), ("fc", (3, 72))]
}


@pytest.fixture
def files(tmp_path):
    net = text_format.Parse(NET, Net())
    for layer in net.layer:
        for array in BLOBS.get(layer.name, []):
            layer.blobs.add(data=[array.tobytes()]).shape.dim.extend(array.shape)
    (tmp_path / "net.prototxt").write_text(NET)
    (tmp_path / "net.caffemodel").write_bytes(net.SerializeToString())
    return tmp_path / "net.prototxt", tmp_path / "net.caffemodel"


def test_imported_net_predicts_from_an_ordinary_file(files, tmp_path, command, monkeypatch):
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfant\r\nbee\r\ncat\r\n\r\n")
    monkeypatch.chdir(tmp_path)
    command(*command("import", "--help").partition("Examples:")[2].split()[1:])
    image = RANDOM.integers(0, 256, (9, 9, 3), np.uint8)
    Image.fromarray(image).save(tmp_path / "a.png")
    x = 0.5 * (image[..., ::-1] - np.array([10, 20, 30])).transpose(2, 0, 1)[None]
    x = reference.conv(x, *BLOBS["conv"], 2, 1).clip(0)
    x = reference.pool(np.concatenate([x, reference.lrn(x)], 1), 2, 2).reshape(1, -1)
    expected = np.exp(x @ BLOBS["fc"][0].T + BLOBS["fc"][1])
    for source in (files[1], tmp_path / "model"):
        classifier = jaxconv.load(source)
        assert_close(classifier.predict(tmp_path / "a.png"), expected / expected.sum())
    assert classifier.classes == ["ant", "bee", "cat"]
    conv, _, side, *_ = classifier.model.layers
    assert (conv.lr_mult, side.loss_weight) == ((0, 1), 0.3)
    assert "holds other files" in command("import", *files, "--out", tmp_path / "model", status=2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('type: "ReLU"', 'type: "PReLU" prelu_param {}', "relu has the unsupported type PReLU"),
        ('type: "ReLU"', 'type: "ReLU" relu_param { negative_slope: 0.1 }', "relu: negative_slope"),
        ("pad: 1", "dilation: 2", "conv: dilation"),
        ("kernel_size: 3", "kernel_h: 3 kernel_w: 1", "kernel_h and kernel_w differ"),
        ('type: "ReLU"', 'type: "Scale" scale_param { axis: 2 }', "relu: axis"),
        ('type: "ReLU"', 'type: "BatchNorm"', "no weights for relu"),
        ("loss_weight: 0.3", "loss_param { ignore_label: 1 }", "loss_param"),
        ("num_output: 4", "num_output: 5", "weights of conv have shape"),
        ('name: "fc"', 'name: "fc_new"', "no weights for fc_new"),
        ("mean_value: 10 mean_value: 20 mean_value: 30", 'mean_file: "gone"', "mean gone"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(files, old, new, message):
    files[0].write_text(NET.replace(old, new))
    with pytest.raises(UserError, match=message):
        caffe.load(*files)


@pytest.mark.parametrize("which", [0, 1])
def test_mutated_files_give_a_model_or_a_message(files, which):
    rng, clean, refused = np.random.default_rng(which), files[which].read_bytes(), 0
    pieces = [b"0", b"-1", b"4000000000", b"nan", b"}", b'"', b"\xff", b"\x08", b""]
    for _ in range(400):
        content, place = bytearray(clean), rng.integers(len(clean))
        content[place : place + rng.choice([1, 1, 1, 9, 10**6])] = pieces[rng.integers(len(pieces))]
        files[which].write_bytes(content)
        try:
            classifier = caffe.load(None if which else files[0], files[1])
        except UserError:
            refused += 1
            continue
        inputs = np.zeros((1, *classifier.preprocessing.input_shape), "f4")
        logits = jax.eval_shape(classifier.model.apply, classifier.variables, inputs)
        assert logits.shape == (1, len(classifier.classes))
    assert 100 < refused < 400


def test_solver_fills_only_what_the_user_left(files):
    path = files[0].with_name("solver.prototxt")
    path.write_text(
        'net: "models/net.prototxt" base_lr: 0.02 lr_policy: "multistep" stepvalue: 5 gamma: 0.5 '
        'max_iter: 9 iter_size: 2 clip_gradients: 1 weight_decay: 0.1 regularization_type: "L1"'
    )
    config = TrainConfig(gamma=0.1).with_defaults(**caffe.solver_settings(path))
    assert (config.lr, config.gamma, config.momentum, config.drop_at[0]) == (0.02, 0.1, 0, 5)
    assert (config.batch_size, config.clip, config.l1, config.weight_decay) == (8, 0.5, 0.1, 0)
    path.write_text('type: "AdaGrad"')
    with pytest.raises(UserError, match="type 'AdaGrad'"):
        caffe.solver_settings(path)


def test_lmdb_pairs_by_name_and_is_indexed_once(tmp_path, monkeypatch):
    for part in ("train", "test"):
        with (
            lmdb.open(str(tmp_path / f"mnist_{part}_lmdb")) as database,
            database.begin(write=True) as view,
        ):
            for label in range(2):
                datum = datum_class()(
                    channels=3, height=1, width=2, data=bytes(range(6)), label=label
                )
                view.put(b"%08d" % label, datum.SerializeToString())
    split = open_dataset(tmp_path).splits["test"]
    assert split.images.read(1, Hints()).pixels.tolist() == [[[4, 2, 0], [5, 3, 1]]]
    monkeypatch.setattr("jaxconv.data.sources.lmdb._index", pytest.fail)
    assert open_dataset(tmp_path).splits["train"].labels.tolist() == [0, 1]


@pytest.mark.parametrize("form", ["raw", "encoded"])
def test_databases_that_caffe_wrote(real_data, form):
    dataset = open_dataset(real_data / "caffe/tiny_lmdb" / form)
    split = dataset.splits["train"]
    assert [dataset.classes[label] for label in split.labels] == ["3", "0"]
    assert split.images.read(0, Hints()).pixels[2, 1].tolist() == [200, 1, 20]


@pytest.mark.parametrize(
    ("folder", "net", "right"),
    [("lenet_new", "lenet", 9914), ("lenet_v1", "lenet", 9910), ("lenet_v1", "lenet_test", 9910)],
)
def test_lenets_score_as_in_caffe(real_data, folder, net, right):
    folder = real_data / "caffe" / folder
    classifier = caffe.load(folder / f"{net}.prototxt", folder / "lenet_iter_10000.caffemodel")
    result = jaxconv.evaluate(classifier, real_data / "mnist")
    assert (result.ranks == 0).sum() == right


def test_mean_image(real_data, files):
    mean = real_data / "caffe/mean/imagenet_mean.binaryproto"
    preprocessing = caffe.load(*files, mean=mean).preprocessing
    assert preprocessing.canvas.size == (256, 256)
    assert preprocessing.mean == pytest.approx((103.882, 116.802, 123.702), abs=1e-3)


def test_six_steps_equal_caffes(real_data, tmp_path, on_cpu):
    folder = real_data / "caffe/mini_alexnet"
    before, after = (
        caffe.load(folder / "train.prototxt", folder / f"{name}.caffemodel")
        for name in ("init", "after_6_steps")
    )
    batch = np.load(folder / "batch.npz")
    images = batch["images"].transpose(0, 2, 3, 1)
    assert_close(before.model.apply(before.variables, images), batch["first_logits"], 1e-4)
    dataset = jaxconv.data.Dataset(
        "batch",
        tuple(before.classes),
        dict.fromkeys(
            ("train", "test"), jaxconv.data.Split(Arrays(images), batch["labels"].astype(int))
        ),
    )
    config = TrainConfig(
        solver=folder / "solver.prototxt", bands="blue,green,red", normalize="none", devices=2
    )
    trained = jaxconv.fit(before, dataset, config, tmp_path)
    np.testing.assert_allclose(
        [row["loss"] for row in read_metrics(tmp_path)], batch["losses"], 1e-3
    )
    changes = [jax.tree.map(np.subtract, x.variables, before.variables) for x in (trained, after)]
    assert_close(*changes, 1e-3)
