from json import dumps
from pathlib import Path
from typing import Annotated

import tyro

import jaxconv
from jaxconv.cli.tables import print_table
from jaxconv.console import note
from jaxconv.errors import UserError
from jaxconv.files import local_path
from jaxconv.outputs import Outputs
from jaxconv.table_options import TableOptions


def main(
    runs: Annotated[list[str], tyro.conf.arg(metavar="RUN RUN...")],
    /,
    table: TableOptions,
    data: str | None = None,
    out: Path | None = None,
    json: bool = False,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Set runs against the first: their scores on the same images, and the settings that differ.

    Args:
        runs: Runs, or with --data any models.
        data: Score all on this, in place of their own final scores.
        out: An .html page to write, which has the curves too.
        json: Print JSON, with accuracies as fractions.
        overwrite: Replace the page even if it is not as compare left it.

    Examples:
        jaxconv compare runs/photos runs/lenet --out comparison.html
    """
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out}: give the name of an .html file")
    if not data and (skip_unreadable or any(table.table_options.values())):
        raise UserError("the flags for reading data need --data")
    dataset = jaxconv.data.open_dataset(data, **table.table_options) if data else None
    outputs = Outputs("compare", overwrite, dataset.inputs if dataset else ())
    if out:
        outputs.check(out := local_path(out))
    result = jaxconv.compare(runs, dataset, skip_unreadable=skip_unreadable)
    if out:
        with outputs.writing(out) as partial:
            partial.write_bytes(result.page())
        note(f"Wrote {out}")
    if json:
        print(dumps({"runs": result.rows(), "differences": result.differences()}))
        return
    for rows, left in zip(result.tables(), (2, len(runs) + 1), strict=False):
        print_table(rows[0], rows[1:], left)
    if any(row.get("paired") == 0 for row in result.rows()):
        note("To score all on the same images, give --data")
