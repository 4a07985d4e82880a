"""The manual's `sh` and `python` examples run, in order, in a folder that has `photos/`."""

import re
import shlex
from pathlib import Path

import pytest

from tests.helpers import blobs, write_folders

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
def test_examples_run(tmp_path, monkeypatch, command):
    monkeypatch.chdir(write_folders(tmp_path / "photos", *blobs(40, 16, 2), ("cat", "dog")).parent)
    pages = sorted(
        PAGES, key=lambda page: page.name != "data.md"
    )  # it trains the model for the rest
    blocks = [
        x
        for page in pages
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
