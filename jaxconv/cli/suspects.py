from dataclasses import fields
from pathlib import Path

import jaxconv
from jaxconv.cli.tables import print_table
from jaxconv.errors import UserError
from jaxconv.files import local_path
from jaxconv.outputs import Outputs, write_csv
from jaxconv.table_options import TableOptions


def main(
    data: str,
    /,
    out: Path,
    table: TableOptions,
    model: str | None = None,
    image_size: int | None = None,
    group_pattern: str | None = None,
    group_blocks: float | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Rank all images by how much out-of-fold predictions doubt their labels.

    Args:
        data: Anything that `jaxconv train` takes.
        out: The .csv file. A page with the most suspect pictures (.html) goes beside it.
        model: Whose features to use, in place of ConvNeXt's. Best one of other labels.
        image_size: By default twice the images' own, from 64 to 224. Half is four times as fast.
        group_pattern: As for `jaxconv train`: a wrong label on a whole video is then found too.
        group_blocks: Likewise, in metres.
        skip_unreadable: Leave out files that cannot be read.
        overwrite: Replace the two files even if they are not as suspects left them.

    Examples:
        jaxconv suspects photos/ --out suspects.csv
    """
    if out.suffix.lower() != ".csv":
        raise UserError(f"--out {out}: give the name of a .csv file")
    dataset, out = jaxconv.data.open_dataset(data, **table.table_options), local_path(out)
    outputs, page = Outputs("suspects", overwrite, dataset.inputs), out.with_suffix(".html")
    outputs.check(out, page)
    found = jaxconv.suspects(
        dataset,
        model,
        image_size=image_size,
        group_pattern=group_pattern,
        group_blocks=group_blocks,
        seed=seed,
        skip_unreadable=skip_unreadable,
    )
    header, doubted = [field.name for field in fields(found.rows[0])], found.doubted
    with outputs.writing(out) as partial:
        write_csv(partial, [header, *([getattr(row, x) for x in header] for row in found.rows)])
    with outputs.writing(page) as partial:
        partial.write_bytes(found.page())
    if first := [
        (x.file, x.label, x.suggested, f"{x.suggested_probability:.0%}") for x in doubted[:10]
    ]:
        print_table(["file", "label", "looks like", "probability"], first, left=3)
    print(f"{len(doubted):,} of {len(found.rows):,} labels are doubted: see {page} and {out}")
