"""A solver.prototxt as ordinary training settings."""

import glob
from itertools import product
from pathlib import Path
from typing import Any

from jaxconv.console import note
from jaxconv.errors import UserError, reading
from jaxconv.files import local_path
from jaxconv.interop.caffe import inputs, messages, network
from jaxconv.interop.caffe.schema import Net, Solver
from jaxconv.models import ConvNet, table
from jaxconv.models.layers import Dense, Flatten, Linear, Power, Trainable

_SCHEDULES = {"fixed": "constant", "multistep": "step"} | {
    x: x for x in ("step", "inv", "poly", "exp")
}


_TYPES = "SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"  # as `solver_type` counts


def solver_settings(path: str | Path, model: ConvNet | None = None) -> dict[str, Any]:
    """Fields of `TrainConfig`.

    The batch size, the crop and mirroring come from the net that it trains, and so do the
    multipliers of `model`'s layers.
    """
    path = local_path(path)
    solver = messages.parse_text(path, Solver())
    kind = _TYPES[solver.solver_type] if solver.solver_type else solver.type
    for field, value, supported in [
        ("type", kind, [x for x in _TYPES if x != "AdaGrad"]),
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
        "momentum2": solver.rms_decay if kind == "RMSProp" else solver.momentum2,
        "delta": solver.delta,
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
    if not (net := _net_of(solver, path)):
        note(f"{path}: its net was not found, so its batch size and multipliers are not used")
        return settings
    data = inputs.data_settings("TRAIN", net)
    declared = [
        shape.dim[0] for layer in net.layer for shape in layer.input_param.shape if shape.dim
    ]
    if batch := data.get("batch_size") or next(iter(declared), None):
        settings["batch_size"] = batch * solver.iter_size
    if side := data.get("crop_size"):
        settings["image_size"] = side
        if "new_height" in data:
            settings |= {"resize": (data["new_height"], data["new_width"]), "fit": "warp"}
        elif side not in inputs.IMAGENET_CROPS:
            settings["fit"] = "centre"
    settings |= _multipliers(net, model) if model else {}
    return settings | {"mirror": data.get("mirror", False), "shift": 0.0}


def solver_network(path: str | Path) -> tuple[ConvNet, str] | None:
    """The net that a solver trains, if it is found, and the `normalize` that its fillers suit."""
    path = local_path(path)
    if not (net := _net_of(messages.parse_text(path, Solver()), path, only_known=True)):
        return None
    with reading(path, "a solver whose net jaxconv supports"):
        layers, shape = network.table_of(net, with_fillers=True)[0], inputs.declared_shape(net)
    is_flat = isinstance([x for x in table.flatten(layers) if isinstance(x, Linear)][-1], Dense)
    layers = table.rewrite(layers, lambda x: None if isinstance(x, Flatten) else x)
    data = inputs.data_settings("TRAIN", net)
    scaling = (Power(scale=data["scale"]),) if "scale" in data else ()
    layers = *scaling, *layers, *(() if is_flat else (Flatten(),))
    normalize = "mean-image" if {"mean_file", "mean_value"} & set(data) else "none"
    return ConvNet(layers, image_size=shape[0] if shape else None), normalize


def _net_of(solver: Any, path: Path, only_known: bool = False) -> Any:
    """It is written into the solver, or named by it."""
    inline = [getattr(solver, x) for x in ("train_net_param", "net_param") if solver.HasField(x)]
    name = solver.train_net or solver.net
    if inline:
        net = inline[0]
    elif name and (found := inputs.find_named(name, path)):
        net = messages.parse_net(found) if only_known else messages.parse_text(found, Net(), False)
    else:
        return None
    net.state.MergeFrom(solver.train_state)
    return net


def _multipliers(net: Any, model: ConvNet) -> dict[str, tuple[str, ...]]:
    """As rules. Layers match by name, and the rest in order, since fine-tuning renames some."""
    try:
        theirs = _trainable(network.table_of(net)[0])
    except ValueError as error:
        note(f"The multipliers of the solver's net are not used: {error}")
        return {}
    ours = _trainable(model.layers)
    pairs = [(ours[name], theirs[name]) for name in ours if name in theirs]
    our_rest = [layer for name, layer in ours.items() if name not in theirs]
    their_rest = [layer for name, layer in theirs.items() if name not in ours]
    if [*map(type, our_rest)] == [*map(type, their_rest)]:
        pairs += zip(our_rest, their_rest, strict=True)
    else:
        note(f"The solver's net is not this model: {len(pairs)} of its {len(theirs)} layers match")
    rules: dict[str, tuple[str, ...]] = {"lr_mult": (), "decay_mult": ()}
    for (layer, source), kind in product(pairs, list(rules)):
        arrays = ["kernel" if isinstance(layer, Linear) else "scale"]
        arrays += ["bias"] if getattr(layer, "bias", True) else []
        for array, had, factor in zip(
            arrays, getattr(layer, kind), getattr(source, kind), strict=False
        ):
            if factor != had:
                rules[kind] += (f"{glob.escape(layer.name)}/{array}={factor}",)
    return rules


def _trainable(layers: table.Table) -> dict[str, Trainable]:
    return {x.name: x for x in table.flatten(layers) if isinstance(x, Trainable)}
