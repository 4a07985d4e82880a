from pathlib import Path
from typing import Literal

from jaxconv.files import check_unused, local_path


def main(
    prototxt: Path,
    caffemodel: Path,
    /,
    out: Path,
    mean: str | None = None,
    labels: Path | None = None,
    order: Literal["bgr", "rgb"] | None = None,
) -> None:
    """Turn a Caffe network and its weights into a model that predicts, fine-tunes and exports.

    Args:
        out: A new folder for the model.
        mean: A .binaryproto or .npy mean image, or numbers in the net's order: 104,117,123.
        labels: A text file with a class name on each line.
        order: Of the colours that the net reads. BGR, unless its mean or data say otherwise.

    Examples:
        jaxconv import net.prototxt net.caffemodel --labels labels.txt --out model
    """
    from jaxconv.data.sources.folders import check_not_a_class
    from jaxconv.interop import caffe

    check_unused(out := local_path(out))
    classifier = caffe.load(prototxt, caffemodel, mean, labels, order=order)
    check_not_a_class(out, classifier.classes)
    classifier.write(out)
    print(f"Imported {', '.join(classifier.variables['params'])} into {out}")
