from json import dumps

from jaxconv.cli.tables import print_table
from jaxconv.console import printable
from jaxconv.errors import first_few
from jaxconv.table_options import TableOptions


def main(data: str, /, table: TableOptions, json: bool = False, bands: str | None = None) -> None:
    """Read every image of a data set, and say what it holds and what is wrong with it.

    Args:
        data: Anything that `jaxconv train` takes.
        bands: As for `jaxconv train`.

    Examples:
        jaxconv check photos/
    """
    from jaxconv.data import open_dataset
    from jaxconv.data.inventory import inventory

    found = inventory(open_dataset(data, **table.table_options), bands)
    if json:
        print(dumps(found))
        return
    by_class = zip(found["classes"], *found["class_counts"].values(), strict=True)
    print_table(["class", *found["counts"]], [*by_class, ("(all)", *found["counts"].values())])
    for kind in ("sizes", "bands", "depths"):
        print(
            f"{kind}: {first_few([f'{value} ({count:,})' for value, count in found[kind].items()])}"
        )
    print(f"NaN or nodata values: {found['missing_values']:,}")
    listings = {
        "unreadable or unusable": found["unreadable"],
        "blank": found["blank"],
        "one picture under several labels": [" = ".join(names) for names in found["conflicts"]],
        "duplicates across splits": [" = ".join(names) for names in found["duplicates"]],
    }
    for title, lines in listings.items():
        print(printable("\n  ".join([f"{title}: {len(lines):,}", *lines])))
