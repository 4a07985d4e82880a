"""TensorFlow Datasets by name or folder: finding one, and choosing its splits and features."""

import os
import re
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from jaxconv.console import note
from jaxconv.data.dataset import Dataset
from jaxconv.data.sources.naming import SPLIT_NAMES, split_named_in
from jaxconv.data.sources.tfds_records import read_split
from jaxconv.errors import UserError, first_line, reading
from jaxconv.files import local_path

_FEATURES = "image", "label"
_OPTIONS = (*_FEATURES, "bands")


def read_name(text: str) -> Dataset:
    """`NAME[/CONFIG][:VERSION][:CHOICE,...]`. It is prepared if it is not under TFDS_DATA_DIR.

    A prepared folder's path may stand for the name. A choice is a split or a slice, with or
    without `train=`, `val=` or `test=` before it; `image=FEATURE`; `label=FEATURE`; or
    `bands=first|last`.
    """
    name, version, choices = re.fullmatch(  # type: ignore[union-attr]
        r"(?s)([^:]*)(?::(\d+\.[\d*]+\.[\d*]+)(?=:|$))?:?(.*)", text
    ).groups()
    folder = local_path(name)
    if not _is_prepared(folder):
        if not re.fullmatch(r"\w+(/[\w.=-]+)?", name):
            raise UserError(f"tfds:{name} is neither a name nor a prepared version's folder")
        folder = _find(name, version)
    chosen = [*filter(None, choices.replace(" ", "").split(","))]
    return _read(folder, chosen, f"tfds:{text}")


def read_folder(folder: Path) -> Dataset | None:
    return _read(folder, [], f"tfds:{folder}") if _is_prepared(folder) else None


def _is_prepared(folder: Path) -> bool:
    return (folder / "dataset_info.json").is_file() and (folder / "features.json").is_file()


def _find(name: str, version: str | None) -> Path:
    root = local_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    found = [x.parent for x in (root / name).glob(f"**/{version or '[0-9]*'}/dataset_info.json")]
    found = [x for x in found if re.fullmatch(r"\d+\.\d+\.\d+", x.name)]  # not 1.0.0.incomplete
    if len(configs := sorted({str(x.parent.relative_to(root)) for x in found})) > 1:
        raise UserError(f"tfds:{name} has several configurations: choose from {', '.join(configs)}")
    if not found:
        return _prepare(f"{name}:{version}" if version else name, root)
    return max(found, key=lambda folder: [int(n) for n in folder.name.split(".")])


def _prepare(name: str, root: Path) -> Path:
    if not find_spec("tensorflow"):
        raise UserError(
            f"tfds:{name} is not in {root}. Point TFDS_DATA_DIR at a prepared copy, or install "
            "jaxconv's `tfds` extra, which has the TensorFlow that preparing needs"
        )
    root.mkdir(parents=True, exist_ok=True)
    note(f"Preparing tfds:{name} in {root}")
    # Of several processes one prepares it, and the others then find it.
    with FileLock(root / ".jaxconv.lock"), reading(f"tfds:{name}", "a TFDS data set"):
        import tensorflow_datasets as tfds

        with suppress(ImportError, RuntimeError):  # or it would take the GPUs' memory from JAX
            import_module("tensorflow").config.set_visible_devices([], "GPU")
        with redirect_stdout(sys.stderr):
            builder = tfds.builder(name, data_dir=root, file_format="array_record")
            builder.download_and_prepare()
    return Path(builder.data_dir)


def _read(folder: Path, choices: list[str], source: str) -> Dataset:
    import tensorflow_datasets as tfds

    features = dict(
        x.split("=", 1) for x in choices if x.partition("=")[0] in _OPTIONS and "=" in x
    )
    wanted = [x for x in choices if x.partition("=")[0] not in features]
    with reading(folder, "a prepared TFDS data set"):
        info = tfds.builder_from_directory(folder).info
        if (form := getattr(info.file_format, "value", "tfrecord")) not in (
            "tfrecord",
            "array_record",
        ):
            raise UserError(f"{source} is stored as {form}: prepare it as tfrecord or array_record")
        image, label = (_feature(info, role, features.get(role), source) for role in _FEATURES)
        bands_first, parts = (
            _has_bands_first(info.features[image], features.get("bands"), source),
            {},
        )
        for part, name in _splits(list(info.splits), wanted, source).items():
            images, labels = read_split(info, _slice(info, name, source), image, label, bands_first)
            if labels.min() >= 0:
                parts[part] = images, labels
            elif wanted:
                raise UserError(f"{source}: {name} has images without a label")
            else:
                note(f"Left out the split {name}: it has images without a label")
    dataset = Dataset.from_labels(folder, parts, info.features[label].names)
    return replace(dataset, inputs=(folder,))


def _has_bands_first(feature: Any, chosen: str | None, source: str) -> bool:
    """A tensor's axes have no names, but two equal sides, or two that vary, are the image's."""
    import tensorflow_datasets as tfds

    if chosen not in (None, "first", "last"):
        raise UserError(f"{source}: bands is first or last, not {chosen!r}")
    if isinstance(feature, tfds.features.Image) or len(feature.shape) == 2:
        return False
    first, middle, last = feature.shape
    if chosen or (first == middle) != (middle == last):
        return chosen == "first" if chosen else middle == last
    if (first in range(5)) != (last in range(5)):
        return first in range(5)
    raise UserError(
        f"{source}: where are the bands in its shape {tuple(feature.shape)}? Add the choice "
        "bands=first or bands=last"
    )


def _slice(info: Any, name: str, source: str) -> Any:
    try:
        split = info.splits[name]
    except Exception as error:  # it raises assertions too
        raise UserError(
            f"{source}: {name!r} is none of its splits ({', '.join(info.splits)}), nor a slice "
            f"such as train[:10%] ({first_line(error)})"
        ) from error
    if not split.num_examples:
        raise UserError(f"{source}: {name} holds no examples")
    return split


def _splits(known: list[str], wanted: list[str], source: str) -> dict[str, str]:
    """What TFDS calls each of train, val and test."""
    found: dict[str, str] = {}
    for choice in wanted:
        role, _, name = choice.rpartition("=")
        part = SPLIT_NAMES.get(role) if role else split_named_in(name.partition("[")[0])
        part = part or ("train" if not role and len(wanted) == 1 else None)
        if not part or part in found:
            raise UserError(
                f"{source}: which split is {name}? Say it for each: train=..., val=..., test=..."
            )
        found[part] = name
    if wanted:
        return found
    found = {SPLIT_NAMES[name]: name for name in known if name in SPLIT_NAMES}
    if "train" not in found:  # such as `train_small` beside `test_small`, or only `all`
        roles = {name: split_named_in(name) for name in known}
        named = {x: name for name, x in roles.items() if x and [*roles.values()].count(x) == 1}
        found = named | found or ({"train": known[0]} if len(known) == 1 else {})
    if others := [name for name in known if name not in found.values()]:
        cure = f"tfds:NAME:train={found.get('train', others[0])},val={others[-1]}"
        if not found:
            raise UserError(f"{source} has the splits {', '.join(known)}: choose as in {cure}")
        note(f"Left out the splits {', '.join(others)}. To use one, choose as in {cure}")
    return found


def _feature(info: Any, role: str, chosen: str | None, source: str) -> str:
    import tensorflow_datasets as tfds

    def suits(feature: Any) -> bool:
        if role == "label":
            return isinstance(feature, tfds.features.ClassLabel)
        is_array = isinstance(feature, tfds.features.Image | tfds.features.Tensor)
        return (
            is_array and len(feature.shape) in (2, 3) and np.dtype(feature.np_dtype).kind in "uif"
        )

    names = [str(name) for name, feature in info.features.items() if suits(feature)]
    if chosen in names:
        return str(chosen)
    encoded = [name for name in names if isinstance(info.features[name], tfds.features.Image)]
    likely = [name for name in names if name in (info.supervised_keys or ())] or encoded or names
    kinds = "ClassLabel" if role == "label" else "Image or Tensor"
    if not names:
        raise UserError(f"{source} has no feature of the kind {kinds}")
    if chosen or len(likely) > 1:
        raise UserError(
            f"{source}: choose its {role} from the {kinds} features, {', '.join(names)}, "
            f"as in tfds:NAME:{role}={names[0]}"
        )
    return likely[0]
