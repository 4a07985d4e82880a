import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from jaxconv import Classifier, TrainConfig
from jaxconv.data import open_dataset
from jaxconv.data.bands import Bands
from jaxconv.data.canvas import Canvas
from jaxconv.data.examples import read_examples
from jaxconv.data.preprocessing import Preprocessing
from jaxconv.models import ConvNet
from jaxconv.models.calling import abstract_variables
from jaxconv.models.layers import LRN, BatchNorm, Conv, Dense, Dropout, MaxPool, ReLU
from jaxconv.planning.facts import Facts
from jaxconv.planning.network import Start
from jaxconv.planning.plan import make_plan

ROOT = Path(__file__).parents[1]


def assert_close(actual, expected, tolerance=1e-5):
    """Each array is within `tolerance` of the expected one, relative to its largest value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), want in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert got.shape == want.shape, path
        assert np.abs(got - want).max() <= tolerance * np.abs(want).max(), path


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(actual), jax.device_get(expected))


def blobs(count=48, side=12, classes=3, bands=3, seed=0):
    """Noisy images whose brightness gives their class."""
    labels = np.arange(count) % classes
    noise = np.random.default_rng(seed).integers(0, 90, (count, side, side, bands))
    return (noise + labels[:, None, None, None] * 160 // classes).astype(np.uint8), labels


def scenes(count, size=(96, 128), seed=0):
    """Smooth pictures that all look different."""
    colours = np.random.default_rng(seed).integers(0, 256, (count, 9, 12, 3), np.uint8)
    return np.stack([Image.fromarray(x).resize(size[::-1]) for x in colours])


def resaved(pixels, scale, quality):
    image = Image.fromarray(pixels)
    image = image.resize([round(scale * side) for side in image.size])
    image.save(content := io.BytesIO(), "jpeg" if quality else "png", quality=quality)
    return np.asarray(Image.open(content))


def write_folders(root, images, labels, names=("ant", "bee", "cat"), suffix=".png"):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(root / names[label] / f"{number:03}{suffix}")
    return root


def write_geotiff(path, pixels, west=500_000, north=5_000_000, resolution=10, **profile):
    """By GDAL, in UTM unless `crs` says otherwise."""
    import rasterio

    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    transform = rasterio.Affine(resolution, 0, west, 0, -resolution, north)
    profile = {"crs": "EPSG:32632", "transform": transform, "dtype": pixels.dtype} | profile
    with rasterio.open(path, "w", "GTiff", width, height, count, **profile) as file:
        file.write(np.moveaxis(pixels, 2, 0))
    return path


def write_tiles(root, count=48, side=12, bands=13):
    """Tiles of reflectance in class folders, a kilometre apart."""
    images, labels = blobs(count, side, bands=bands)
    images = 200 + 12 * images.astype(np.uint16)
    for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        name = ("field", "forest", "<i>&town")[label]
        write_geotiff(root / name / f"{number}.tif", pixels, west=1000 * number)
    return images


def tiny_net(classes=3):
    """Every kind of crossing that AlexNet has, in a net that compiles in a moment."""
    return ConvNet(
        (
            *(Conv("conv1", 4, size=3, stride=2), ReLU(), LRN(scale=0.1, groups=2)),
            *(Conv("conv2", 4, size=3, pad=1, groups=2), BatchNorm("bn2"), ReLU(), MaxPool(2, 2)),
            *(Dense("fc3", 16), ReLU(), Dropout(0.3)),
            Dense("fc4", classes),
        )
    )


def drafted(data, start=None, config=None, **settings):
    """The plan before the scan, and the facts of the sample. `start` is a model or a classifier."""
    start = start or tiny_net()
    start = Start(start.model, start) if isinstance(start, Classifier) else Start(start)
    config = config or TrainConfig(**settings)
    facts = Facts.from_sample(open_dataset(data), config.bands)

    def plan_for(facts):
        return make_plan(config, start, facts, config.precision or "float32", None, None)

    return plan_for(facts), facts, plan_for, start


def planned(data, start=None, config=None, **settings):
    """The plan after the scan, and the examples."""
    draft, facts, plan_for, start = drafted(data, start, config, **settings)
    read = {name: facts.dataset.splits[name] for name in draft.splits.read}
    examples = read_examples(
        replace(facts.dataset, splits=read),
        draft.preprocessing.canvas,
        draft.splits.holdout,
        start.trained_on,
        skip_unreadable=draft.skip_unreadable,
        any_scale=draft.any_scale,
        grouping=draft.grouping,
    )
    return plan_for(replace(facts, examples=examples)), examples


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def python(*args, **options):
    """A fresh interpreter that imports this checkout, and leaves any GPU to the tests' own."""
    settings = {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    environment = os.environ | settings | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, args)], env=environment, **pipes | options)


def run_python(*args, **options):
    process = python(*args, **options)
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out


def random_classifier(model, side, bands=3, classes=None, canvas=None):
    """With every variable random, biases and statistics included, and no compilation."""
    rng = np.random.default_rng(0)

    def draw(path, x):
        if path[-1].key == "kernel":
            return rng.normal(0, (2 * x.shape[-1] / x.size) ** 0.5, x.shape).astype("f4")
        return rng.uniform(
            *(0.5, 1.5) if path[-1].key in ("var", "scale") else (0, 0.2), x.shape
        ).astype("f4")

    variables = jax.tree.map_with_path(draw, abstract_variables(model, (side, side, bands)))
    canvas = canvas or Canvas(Bands.all(bands), (side, side))
    mean = tuple(100.0 + band for band in range(bands))
    preprocessing = Preprocessing(canvas, (side, side), mean, (50.0,) * bands)
    classes = classes or [f"class{i}" for i in range(model.num_classes)]
    return Classifier(model, variables, preprocessing, classes)
