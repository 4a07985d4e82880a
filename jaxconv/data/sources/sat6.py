"""DeepSat's SAT-6, as its authors' MATLAB file and as Kaggle's CSV files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from jaxconv.data.dataset import Dataset
from jaxconv.data.sources.arrays import from_memory
from jaxconv.data.sources.text import read_rows
from jaxconv.errors import UserError, reading

_PARTS = ("train", "test")


def read_mat(path: Path) -> Dataset | None:
    path = next(path.glob("sat-?-full.mat"), path)
    if path.suffix.lower() != ".mat":
        return None
    from scipy.io import loadmat

    with reading(path, "SAT-6's train_x, train_y, test_x, test_y and annotations"):
        arrays = loadmat(path, squeeze_me=True)
        pairs = {p: (np.moveaxis(arrays[f"{p}_x"], 3, 0), arrays[f"{p}_y"].T) for p in _PARTS}
        classes = _classes((str(name), str(code)) for code, name in arrays["annotations"])
    return from_memory(pairs, path, classes)


def read_csv(path: Path) -> Dataset | None:
    folder = path.parent if path.name == "X_train_sat6.csv" else path
    if not (folder / "X_train_sat6.csv").exists():
        return None
    pairs = {
        part: (
            _numbers(folder / f"X_{part}_sat6.csv", 28 * 28 * 4).reshape(-1, 28, 28, 4),
            _numbers(folder / f"y_{part}_sat6.csv", 6),
        )
        for part in _PARTS
    }
    annotations = folder / "sat6annotations.csv"
    with reading(annotations, "rows of a class name and its one-hot code"):
        classes = _classes((row[0], row[1:]) for _, row in read_rows(annotations))
    return from_memory(pairs, folder, classes)


def _numbers(path: Path, columns: int) -> np.ndarray:
    with reading(path, "comma-separated numbers from 0 to 255"):
        numbers = np.loadtxt(path, np.uint8, delimiter=",", ndmin=2, encoding="utf-8-sig")
    if numbers.shape[1] != columns:
        raise UserError(f"{path}, line 1: {numbers.shape[1]} values where SAT-6 has {columns}")
    return numbers


def _classes(annotations: Iterable[tuple[str, Sequence[str]]]) -> list[str]:
    return [name for name, _ in sorted(annotations, key=lambda pair: pair[1].index("1"))]
