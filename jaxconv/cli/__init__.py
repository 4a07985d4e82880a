"""The commands, and what a command of your own can share with them."""

from jaxconv.cli.running import run_command
from jaxconv.cli.tables import print_table
from jaxconv.console import note
from jaxconv.errors import check_positive, flag, needs_extra
from jaxconv.files import local_path, replacing
from jaxconv.outputs import Outputs, write_csv
from jaxconv.resources import cores

__all__ = [
    "Outputs",
    "check_positive",
    "cores",
    "flag",
    "local_path",
    "needs_extra",
    "note",
    "print_table",
    "replacing",
    "run_command",
    "write_csv",
]
