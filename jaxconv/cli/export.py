from pathlib import Path

import jaxconv
from jaxconv.errors import UserError
from jaxconv.files import local_path
from jaxconv.outputs import check_outside


def main(model: str, /, out: Path, overwrite: bool = False) -> None:
    """Write a model as ONNX, and check the file with onnxruntime.

    Args:
        model: A run, a model, or pretrained weights.
        out: The .onnx file.
        overwrite: Replace it even if it is not as export left it.

    Examples:
        jaxconv export runs/photos --out photos.onnx
    """
    from jaxconv.data.sources.folders import check_not_a_class
    from jaxconv.interop import onnx

    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UserError(f"--out {out}: give the name of an .onnx file")
    check_outside(out := local_path(out), filter(Path.is_file, [local_path(model)]))
    check_not_a_class(out, (classifier := jaxconv.load(model)).classes)
    difference = onnx.export(classifier, out, overwrite)
    print(f"Wrote {out}; onnxruntime agrees with jaxconv to {difference:.1e}")
