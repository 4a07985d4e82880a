"""Opening a classifier, whatever kind of run, folder or file holds it."""

from pathlib import Path
from typing import Literal, get_args

import flax.linen as nn

from jaxconv import interop
from jaxconv.analysis import boosting
from jaxconv.classifier import Classifier
from jaxconv.errors import UserError
from jaxconv.files import local_path
from jaxconv.model_files import DESCRIPTION, TREES, WEIGHTS
from jaxconv.models import ConvNet

Source = str | Path | Classifier
Checkpoint = Literal["best", "latest"]


def load(
    source: Source, model: nn.Module | None = None, checkpoint: Checkpoint | None = None
) -> Classifier:
    """Open a run, a model folder, `hf:OWNER/NAME`, or a .safetensors, .pth or .caffemodel file.

    Args:
        model: only for a user's own module, and for a caffemodel that lacks its network.
        checkpoint: of a run, in place of its finished model. A run that is unfinished or still
            going opens at the best on validation, or at the latest if it has not validated.

    >>> jaxconv.load("runs/photos").classes
    ['cat', 'dog']
    """
    if checkpoint not in (None, *get_args(Checkpoint)):
        raise UserError(f"a checkpoint is best or latest, not {checkpoint!r}")
    is_local = not isinstance(source, Classifier) and not str(source).startswith("hf:")
    if is_local and ((run := local_path(str(source))) / "checkpoints").exists():
        is_unfinished = not (run / "summary.json").exists() and any(run.glob("checkpoints/[0-9]*"))
        if checkpoint or is_unfinished:
            from jaxconv.runs.opening import open_checkpoint

            return open_checkpoint(run, checkpoint or "best", model)
    elif checkpoint:
        raise UserError(f"{source} is not a run with checkpoints: leave out --checkpoint")
    if isinstance(source, Classifier):
        return source
    if not is_local:
        return interop.pytorch.load_from_hub(str(source).removeprefix("hf:"))
    path = local_path(source)
    for folder in (path.parent,) if path.name in (DESCRIPTION, WEIGHTS) else (path, path / "model"):
        if (folder / DESCRIPTION).exists():
            kind = boosting.BoostedClassifier if (folder / TREES).exists() else Classifier
            return kind.open(folder, model)
    if path.is_file() and path.name.lower().endswith(interop.pytorch.SUFFIXES):
        return interop.pytorch.load(path)
    if path.is_file() and path.suffix.lower() in (".caffemodel", ".h5", ""):
        return interop.caffe.load(
            None, path, fallback=model if isinstance(model, ConvNet) else None
        )
    if (path / "summary.json").exists() and (path / "config.json").exists():
        raise UserError(f"{path} has lost its model: its training command makes it again")
    if (path / "config.json").exists() and (path / "checkpoints").exists():
        raise UserError(f"{path} has no checkpoint yet: let its training command run on")
    if (path / "fold1").exists():
        raise UserError(f"{path} holds a model for each fold: give one, such as {path / 'fold1'}")
    problem = f"it holds no {DESCRIPTION}" if path.exists() else "no such file or folder"
    raise UserError(f"{path} is not a run or a model: {problem}")
