"""A solver.prototxt as ordinary training settings."""

from pathlib import Path
from typing import Any

from jaxconv.console import note
from jaxconv.errors import UserError
from jaxconv.files import local_path
from jaxconv.interop.caffe import inputs, messages
from jaxconv.interop.caffe.schema import Net, Solver

_SCHEDULES = {"fixed": "constant", "multistep": "step"} | {
    x: x for x in ("step", "inv", "poly", "exp")
}


def solver_settings(path: str | Path) -> dict[str, Any]:
    """Fields of `TrainConfig`. The batch size and mirroring come from the net that it names."""
    path = local_path(path)
    solver = messages.parse_text(path, Solver())
    kind = (
        ["SGD", "Nesterov", "other"][min(solver.solver_type, 2)]
        if solver.solver_type
        else solver.type
    )
    for field, value, supported in [
        ("type", kind, ("SGD", "Nesterov")),
        ("lr_policy", solver.lr_policy, tuple(_SCHEDULES)),
        ("regularization_type", solver.regularization_type, ("L1", "L2")),
    ]:
        if value not in supported:
            raise UserError(f"{path}: {field} {value!r} is not one of {', '.join(supported)}")
    needed = ["base_lr", "max_iter", "iter_size"] + ["stepsize"] * (solver.lr_policy == "step")
    if absent := [field for field in needed if not getattr(solver, field) > 0]:
        raise UserError(f"{path}: {absent[0]} must be given, and above 0")
    is_l1 = solver.regularization_type == "L1"
    settings = {
        "optimizer": kind.lower(),
        "steps": solver.max_iter,
        "lr": solver.base_lr,
        "momentum": solver.momentum,
        "weight_decay": solver.weight_decay * (not is_l1),
        "l1": solver.weight_decay * is_l1,
        "schedule": _SCHEDULES[solver.lr_policy],
        "gamma": solver.gamma,
        "power": solver.power,
        "drop_every": solver.stepsize or None,
        "drop_at": (*solver.stepvalue, solver.max_iter) if solver.lr_policy == "multistep" else (),
        "accumulate": solver.iter_size,
        "clip": max(solver.clip_gradients, 0) / solver.iter_size,  # Caffe clips the undivided sum
        "head_lr_mult": 1.0,
        "validate_every": solver.test_interval or None,
        "checkpoint_every": solver.snapshot or None,
    }
    name = solver.net or solver.train_net
    if not (name and (net_path := inputs.find_named(name, path))):
        note(f"{path}: its net was not found, so the batch size is not taken from it")
        return settings
    net = messages.parse_text(net_path, Net(), only_known=False)
    data = inputs.data_settings(net)
    declared = [
        shape.dim[0] for layer in net.layer for shape in layer.input_param.shape if shape.dim
    ]
    if batch := data.get("batch_size") or next(iter(declared), None):
        settings["batch_size"] = batch * solver.iter_size
    return settings | {"mirror": data.get("mirror", False), "shift": 0.0}
