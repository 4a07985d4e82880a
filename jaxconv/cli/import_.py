from pathlib import Path

from jaxconv.files import check_unused


def main(
    prototxt: Path,
    caffemodel: Path,
    /,
    out: Path,
    mean: str | None = None,
    labels: Path | None = None,
) -> None:
    """Turn a Caffe network and its weights into a model that predicts, fine-tunes and exports.

    Args:
        out: A new folder for the model.
        mean: A .binaryproto or .npy mean image, or numbers in BGR order: 104,117,123.
        labels: A text file with a class name on each line.
    """
    from jaxconv.interop import caffe

    check_unused(out)
    classifier = caffe.load(prototxt, caffemodel, mean, labels)
    classifier.save(out)
    print(f"Imported {', '.join(classifier.variables['params'])} into {out}")
