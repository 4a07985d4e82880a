from pathlib import Path

import jaxconv
from jaxconv.errors import UserError


def main(model: str, /, out: Path) -> None:
    """Write a model as ONNX, and check the file with onnxruntime.

    Args:
        model: A run, a model, or pretrained weights.
        out: The .onnx file.
    """
    from jaxconv.interop import onnx

    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UserError(f"--out {out}: give the name of an .onnx file")
    classifier = jaxconv.load(model)
    out.parent.mkdir(parents=True, exist_ok=True)
    print(f"Wrote {out}; onnxruntime agrees with jaxconv to {onnx.export(classifier, out):.1e}")
