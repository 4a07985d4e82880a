import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from jaxconv.models import ConvNet
from jaxconv.models.layers import LRN, BatchNorm, Conv, Dense, Dropout, MaxPool, ReLU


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


def write_folders(root, images, labels, names=("ant", "bee", "cat"), suffix=".png"):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(root / names[label] / f"{number:03}{suffix}")
    return root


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


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def python(*args, **options):
    """A fresh interpreter that imports this checkout."""
    environment = (
        os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])} | options.pop("env", {})
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, args)], env=environment, **pipes | options)


def run_python(*args, **options):
    process = python(*args, **options)
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out
