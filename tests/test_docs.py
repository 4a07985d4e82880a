"""The examples of the manual, of `--help` and of docstrings run, in a folder with `photos/`."""

import doctest
import inspect
import re
import shlex
from contextlib import chdir
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxconv
from jaxconv.cli import train
from jaxconv.cli.flags import examples_of
from jaxconv.cli.main import COMMANDS, main
from jaxconv.models import LeNet
from tests.helpers import blobs, write_folders, write_geotiff, write_tiles

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def project(tmp_path_factory, small_default_weights):
    root = tmp_path_factory.mktemp("project")
    write_folders(root / "photos", *blobs(40, 16, 2), ("cat", "dog"))
    write_geotiff(root / "scene.tif", blobs(1, 64)[0][0, :48])
    write_geotiff(root / "sentinel.tif", np.vstack(write_tiles(root / "tiles", 24, 16)))
    with chdir(root):
        for example in examples_of(train.main)[:2]:
            main(shlex.split(example)[1:])
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "import"])
def test_examples_of_help_run(project, command, name):
    """That of `import` needs Caffe's files, and runs with their tests."""
    examples = command(name, "--help").partition("Examples:")[2].strip().splitlines()
    assert examples
    for line in examples:
        command(*shlex.split(line)[1:])


@pytest.mark.slow
def test_public_functions_have_an_example_that_runs(project):
    public = {getattr(x, name) for x in (jaxconv, jaxconv.training) for name in x.__all__}
    functions = {x for x in public if inspect.isfunction(x)} - {jaxconv.tune_process}
    functions |= {jaxconv.data.batches, jaxconv.data.open_dataset, jaxconv.TrainConfig}
    functions |= {jaxconv.Layout.create, jaxconv.Classifier.from_state, jaxconv.Classifier.save}
    functions |= {jaxconv.Classifier.predict, jaxconv.models.by_name, jaxconv.interop.onnx.export}
    functions |= {jaxconv.analysis.Attacker, jaxconv.Classifier.classify}
    names = {"jax": jax, "jnp": jax.numpy, "optax": optax, "jaxconv": jaxconv, "LeNet": LeNet}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for function in sorted(functions, key=lambda x: x.__name__):
        scope = vars(inspect.getmodule(function)) | names
        test = doctest.DocTestParser().get_doctest(
            function.__doc__, scope, function.__name__, "", 0
        )
        assert test.examples, function
        assert not runner.run(test).failed


@pytest.mark.slow
def test_examples_of_the_manual_run(project, command):
    blocks = [
        x
        for page in PAGES
        for x in re.findall(r"(?s)```(sh|python)\n(.*?)```", page.read_text("utf-8"))
    ]
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            program, *args = shlex.split(line, comments=True)
            assert program == "jaxconv"
            command(*args)
    made = [
        "predictions.csv",
        "model.onnx",
        "features.npz",
        "noise/1-noise.png",
        "runs/api/report.html",
    ]
    assert all(Path(name).exists() for name in made)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"]\(([^)#:]+)[)#]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
