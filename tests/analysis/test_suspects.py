import csv
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import jaxconv
from jaxconv.analysis import ridge
from jaxconv.data import Split, open_dataset
from jaxconv.models import ConvNet
from jaxconv.models.layers import AdaptivePool, Conv, Dense, ReLU
from tests.helpers import blobs, random_classifier, write_folders


def test_each_score_is_that_of_ridge_regression_on_the_other_folds(monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", [0.1])
    random, labels, folds = np.random.default_rng(0), np.arange(40) % 3, np.arange(40) % 4
    features = random.normal(size=(40, 6)) + labels[:, None]
    found = ridge.out_of_fold_scores(features, labels, 3, folds, folds != 0)
    x, rest = (features - features.mean(0)) / features.var(0).mean() ** 0.5, folds % 2 == 1
    expected = Ridge(4).fit(x[rest], np.eye(3)[labels[rest]]).predict(x[folds == 2])
    np.testing.assert_allclose(np.diff(found[folds == 2]), 10 * np.diff(expected), atol=1e-3)


def test_swapped_labels_come_first(tmp_path, command):
    images, labels = blobs(90)
    labels[[3, 41]] = labels[[41, 3]]
    photos = write_folders(tmp_path / "photos", images, labels, ("=ant", "<b>", "cat"))
    (photos / "cat/empty.png").touch()
    model = ConvNet((Conv("c", 32, 1), ReLU(), AdaptivePool(name="pool"), Dense("fc", 5)))
    random_classifier(model, 12).save(tmp_path / "model")
    arguments = "suspects", photos, "--out", tmp_path / "s.csv", "--model", tmp_path / "model"
    assert "empty.png" in command(*arguments, status=2)
    assert "2 of 90 labels" in command(
        *arguments, "--skip-unreadable", "--seed", 1, "--group-pattern", r"\d\d", "--overwrite"
    )
    with (tmp_path / "s.csv").open() as file:
        rows = [*csv.DictReader(file)]
    assert len(rows) == 90
    assert all(Path(row["file"]).is_file() for row in rows)
    found = {Path(row["file"]).name: (row["label"], row["suggested"]) for row in rows[:2]}
    assert found == {"003.png": ("cat", "'=ant"), "041.png": ("'=ant", "cat")}
    assert (tmp_path / "s.html").read_text().count("data:image/jpeg") == 2


@pytest.mark.slow
def test_swaps_among_food_photos_are_found(real_data):
    dataset, random = open_dataset(real_data / "food10"), np.random.default_rng(0)
    test = dataset.splits["test"]
    labels, swapped = test.labels.copy(), random.choice(250, 12, replace=False)
    labels[swapped] = (labels[swapped] + random.integers(1, 10, 12)) % 10
    noisy = type(dataset)("food", dataset.classes, {"train": Split(test.images, labels)})
    first = [row.file for row in jaxconv.suspects(noisy, image_size=128).rows[:20]]
    assert sum(any(x.endswith(test.images.name(i)) for x in first) for i in swapped) >= 10
