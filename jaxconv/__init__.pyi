from . import analysis, cli, data, evaluation, interop, models, ops, training
from .api import boost, cross_validate, evaluate, fit
from .calibration import Calibration
from .classifier import Classifier
from .cli.process import tune_process
from .errors import UserError
from .inspecting import compare, explain, export, map_scene, suspects
from .loading import load
from .parallel.devices import default_precision, find_devices
from .parallel.layout import Layout, to_host
from .parallel.processes import join_processes
from .parallel.traffic import bytes_sent
from .planning.config import TrainConfig
from .runs.storage import restore_state, save_state
from .training import TrainState, init_state, make_eval_step, make_train_step

__all__ = [
    "Calibration",
    "Classifier",
    "Layout",
    "TrainConfig",
    "TrainState",
    "UserError",
    "analysis",
    "boost",
    "bytes_sent",
    "cli",
    "compare",
    "cross_validate",
    "data",
    "default_precision",
    "evaluate",
    "evaluation",
    "explain",
    "export",
    "find_devices",
    "fit",
    "init_state",
    "interop",
    "join_processes",
    "load",
    "make_eval_step",
    "make_train_step",
    "map_scene",
    "models",
    "ops",
    "restore_state",
    "save_state",
    "suspects",
    "to_host",
    "training",
    "tune_process",
]
