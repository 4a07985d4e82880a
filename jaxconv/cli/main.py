"""The `jaxconv` command. A subcommand's module loads only when it is run, so help is instant."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from jaxconv.cli.running import run_command

COMMANDS = {
    "train": "train a classifier, or resume a run",
    "evaluate": "score a model, or several as an ensemble",
    "predict": "classify image files and folders",
    "map": "turn a georeferenced scene into a map of classes",
    "explain": "show where in each picture a model found its answer",
    "suspects": "find the labels that are likely to be wrong",
    "compare": "set runs side by side",
    "check": "list a data set's classes, sizes, faults and duplicates",
    "summary": "print a network's layers, parameters and FLOPs",
    "import": "turn a Caffe network and its weights into a model",
    "export": "write a model as ONNX",
    "boost": "grow XGBoost trees on a network's features",
    "attack": "make adversarial and fooling images",
}


def main(args: Sequence[str] | None = None) -> None:
    name, *_ = (sys.argv[1:] if args is None else args) or ["--help"]
    if name in COMMANDS:
        module = import_module("jaxconv.cli.import_" if name == "import" else f"jaxconv.cli.{name}")
        run_command(module.main, args, f"jaxconv {name}", skip=1)
    elif name == "--version":
        print(version("jaxconv"))
    elif name in ("-h", "--help"):
        print("usage: jaxconv COMMAND [--help]\n\nThe classic convolutional networks, in JAX.\n")
        print("\n".join(f"  {command:10}{purpose}" for command, purpose in COMMANDS.items()))
    else:
        print(f"error: no command {name!r}: choose from {', '.join(COMMANDS)}", file=sys.stderr)
        sys.exit(2)
