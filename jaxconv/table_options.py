"""How to read a table whose columns or images cannot be told by themselves."""

from dataclasses import dataclass, fields


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """For a CSV file that is ambiguous, or has groups."""

    file_column: str | None = None
    """The heading of the images' names."""
    label_column: str | None = None
    """The heading of the labels, or those of one-hot columns: cat,dog."""
    split_column: str | None = None
    """The heading of train, val and test; `none` to read no split."""
    group_column: str | None = None
    """The heading of groups, such as patients or videos, which no holdout or fold may divide."""
    image_folder: str | None = None
    """Where the paths of a table or list count from."""

    @property
    def table_options(self) -> dict[str, str | None]:
        """As keywords for `open_dataset`."""
        return {field.name: getattr(self, field.name) for field in fields(TableOptions)}
