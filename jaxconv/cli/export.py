from pathlib import Path
from typing import Literal

import jaxconv
from jaxconv.errors import UserError
from jaxconv.files import local_path
from jaxconv.outputs import check_outside
from jaxconv.table_options import TableOptions


def main(
    model: str,
    /,
    out: Path,
    table: TableOptions,
    resize: bool = False,
    nodata: float | None = None,
    precision: Literal["float32", "float16", "int8"] = "float32",
    data: str | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Write a model as ONNX, and check the file with onnxruntime.

    Args:
        model: A run, a model, or pretrained weights.
        out: The .onnx file.
        resize: The file takes whole pictures of any size, and resizes and crops them itself.
        nodata: It fills this value, and NaN, with the band's training mean. For NaN alone give nan.
        precision: float16 halves the file, and int8, which needs --data, quarters it.
        data: Measure on this what accuracy the file loses.
        skip_unreadable: Leave out its files that cannot be read.
        overwrite: Replace it even if it is not as export left it.

    Examples:
        jaxconv export runs/photos --out photos.onnx
        jaxconv export runs/photos --out small.onnx --resize --precision int8 --data photos/
    """
    from jaxconv.evaluation.metrics import in_points, paired_difference

    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UserError(f"--out {out}: give the name of an .onnx file")
    if not data and (skip_unreadable or any(table.table_options.values())):
        raise UserError("the flags for reading data need --data")
    check_outside(out := local_path(out), filter(Path.is_file, [local_path(model)]))
    dataset = jaxconv.data.open_dataset(data, **table.table_options) if data else None
    classifier = jaxconv.load(model)
    if dataset and skip_unreadable:
        dataset = jaxconv.data.without_unreadable(dataset, classifier.preprocessing.canvas)
    result = jaxconv.export(
        classifier,
        out,
        dataset,
        resize=resize,
        nodata=nodata,
        precision=precision,
        overwrite=overwrite,
    )
    print(f"Wrote {out} ({out.stat().st_size / 1e3:,.0f} kB)")
    if precision != "int8":  # whose ranges are not for noise
        print(f"On noise, onnxruntime agrees with jaxconv to {result.difference:.1e}")
    if result.original and result.exported:
        same = (result.original.predicted == result.exported.predicted).mean()
        change = in_points(*paired_difference(result.exported, result.original))
        print(f"The model: {result.original}\nThe file: {result.exported}")
        print(f"Top-1 changes by {change}, and {same:.1%} of the answers are the same")
    elif precision != "float32":
        print("To measure what accuracy it loses, give --data")
