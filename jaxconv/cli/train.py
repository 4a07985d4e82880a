from pathlib import Path

import jaxconv
from jaxconv.cli.options import NetworkOptions
from jaxconv.console import note
from jaxconv.errors import UserError, flag
from jaxconv.planning.config import TrainConfig


def main(
    data: str,
    /,
    out: Path,
    training: TrainConfig,
    network: NetworkOptions,
    model: str | None = None,
    val: str | None = None,
) -> None:
    """Train a classifier. The same command resumes. --help-all lists every setting.

    Args:
        data: Class folders, a CSV, a Caffe list or LMDB, IDX, .npz, .mat or tfds:NAME.
        out: The folder for this run.
        model: To train from scratch. By default pretrained weights are fine-tuned.
            smallcnn, lenet, alexnet, caffenet, nin, googlenet, vgg11 to vgg19, resnet18, 34 or 50,
            convnext_tiny.
        val: Separate validation data.

    Examples:
        jaxconv train photos/ --out runs/photos --epochs 2
        jaxconv train photos/ --out runs/lenet --model lenet --steps 20 --mirror False
        jaxconv train photos/ --out runs/more --weights runs/photos --freeze 'st*' --epochs 2
    """
    if training.weights and not model and network.given():
        raise UserError(
            f"the weights bring their own network: leave out {flag(min(network.given()))}"
        )
    chosen = None
    if model or network.given():  # a flag for the shape of a network is smallcnn's by default
        chosen = jaxconv.models.by_name(model or "smallcnn", **network.given())
    cross_validates = training.folds and not training.fold
    if training.overwrite and not cross_validates:
        raise UserError(
            "a run is resumed and never overwritten: leave out --overwrite, or delete it"
        )
    if cross_validates:
        jaxconv.cross_validate(chosen, data, training, out, val=val)
    else:
        jaxconv.fit(chosen, data, training, out, val)
        note(f"Report: {out / 'report.html'}")
