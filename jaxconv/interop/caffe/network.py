"""A Caffe graph of blobs as a table of layers."""

from itertools import takewhile
from math import isfinite
from typing import Any

from jaxconv.interop.caffe.messages import DATA_KINDS, kind_of, layers_of
from jaxconv.models import layers as rows
from jaxconv.models import table
from jaxconv.models.table import Branches, Table

LARGEST_WINDOW = 1024
_PLAIN = {"relu": rows.ReLU, "tanh": rows.Tanh, "sigmoid": rows.Sigmoid, "flatten": rows.Flatten}
_ONLY_DEFAULT = {
    "concat_param": ("axis", "concat_dim"),
    "convolution_param": ("axis",),
    "dropout_param": ("scale_train",),
    "flatten_param": ("axis", "end_axis"),
    "inner_product_param": ("axis",),
    "lrn_param": ("norm_region",),
    "relu_param": ("negative_slope",),
    "softmax_param": ("axis",),
}


def table_of(net: Any) -> Table:
    """Each blob stands for the table that computes it. A ValueError names what is unsupported."""
    blobs: dict[str, Table] = dict.fromkeys(net.input[:1], ())
    losses: list[tuple[float, Table]] = []
    output: Table = ()
    for layer in layers_of(net):
        kind = kind_of(layer)
        try:
            _check_settings(layer, kind)
            if kind in DATA_KINDS:
                blobs[layer.top[0]] = ()
            elif kind == "split":
                blobs |= {
                    top: blobs[layer.bottom[0]] for top in layer.top if layer.bottom[0] in blobs
                }
            elif kind in ("softmax", "softmaxloss"):
                output = blobs[layer.bottom[0]]
                losses += [([*layer.loss_weight, 1.0][0], output)] * (kind == "softmaxloss")
                blobs = {name: blob for name, blob in blobs.items() if name not in layer.top}
            elif kind == "concat":
                output = blobs[layer.top[0]] = _joined(layer.name, [blobs[x] for x in layer.bottom])
            elif kind not in ("accuracy", "silence"):
                if len(layer.bottom) != 1 or len(layer.top) != 1:
                    raise ValueError("it needs one bottom and one top")
                output = blobs[layer.top[0]] = (*blobs[layer.bottom[0]], _row(layer, kind))
        except KeyError as error:
            raise ValueError(f"layer {layer.name} reads {error}, no image or map of one") from None
        except (ValueError, IndexError) as error:
            raise ValueError(f"layer {layer.name}: {error}") from None
    layers = _with_auxiliaries(losses) if losses else output
    names = [x.name for x in table.flatten(layers) if isinstance(x, rows.Linear)]
    if not names or len(set(names)) < len(names):
        raise ValueError("it needs layers with weights, each with its own name and in one branch")
    shared = [x.name for layer in net.layer for x in layer.param if x.name]
    if len(set(shared)) < len(shared):
        raise ValueError("weights shared through `param { name }` are not supported")
    return layers


def _check_settings(layer: Any, kind: str) -> None:
    for group, names in _ONLY_DEFAULT.items():
        for field, value in getattr(layer, group).ListFields() if hasattr(layer, group) else ():
            if field.name in names and value != field.default_value:
                raise ValueError(f"{field.name} is supported only at its default")
    computes = kind not in (*DATA_KINDS, "accuracy", "silence", "softmax", "softmaxloss", "split")
    if computes and (layer.include or layer.exclude or any(layer.loss_weight)):
        raise ValueError("include, exclude and loss_weight are not supported on this type")


def _row(layer: Any, kind: str) -> rows.Layer:
    if kind in _PLAIN:
        return _PLAIN[kind]()
    if kind == "dropout" and 0 <= (rate := _decimal(layer.dropout_param.dropout_ratio)) < 1:
        return rows.Dropout(rate)
    if kind == "lrn" and (lrn := layer.lrn_param).local_size in range(1, LARGEST_WINDOW, 2):
        alpha, beta, k = map(_decimal, (lrn.alpha, lrn.beta, lrn.k))
        return rows.LRN(lrn.local_size, alpha / lrn.local_size, beta, k, name=layer.name)
    if kind == "pooling":
        return _pool(layer.name, layer.pooling_param)
    if kind == "innerproduct" and (dense := layer.inner_product_param).num_output:
        return rows.Dense(layer.name, dense.num_output, bias=dense.bias_term, **_multipliers(layer))
    if kind == "convolution" and (conv := layer.convolution_param).num_output and conv.group:
        if set(conv.dilation) - {1}:
            raise ValueError("dilation is not supported")
        sizes = conv.num_output, *_window(conv), conv.group
        return rows.Conv(layer.name, *sizes, bias=conv.bias_term, **_multipliers(layer))
    raise ValueError("its type or a size is missing, or a setting is out of range")


def _pool(name: str, settings: Any) -> rows.Layer:
    if settings.pool > 1:
        raise ValueError("pool: STOCHASTIC is not supported")
    if settings.global_pooling:
        if not settings.pool:
            raise ValueError("global_pooling is supported for AVE only")
        return rows.AdaptivePool(name=name)
    size, stride, pad = _window(settings)
    if pad >= size or stride > size:  # Caffe's last window could then miss the map
        raise ValueError("pad must be below kernel_size, and stride no larger than it")
    kind = rows.AvgPool if settings.pool else rows.MaxPool
    return kind(size, stride, pad, ceil=not settings.round_mode, name=name)


def _window(settings: Any) -> tuple[int, int, int]:
    def square(field: str, short: str, default: int, least: int) -> int:
        value = getattr(settings, field)
        values = {value} if isinstance(value, int) else {*value} or {default}
        if settings.HasField(f"{short}_h") or settings.HasField(f"{short}_w"):
            values = {getattr(settings, f"{short}_h"), getattr(settings, f"{short}_w")}
        if len(values) > 1:
            raise ValueError(f"{short}_h and {short}_w differ, and only squares are supported")
        if not least <= (side := values.pop()) <= LARGEST_WINDOW:
            raise ValueError(f"{field} must be from {least} to {LARGEST_WINDOW}")
        return int(side)

    return (
        square("kernel_size", "kernel", 0, 1),
        square("stride", "stride", 1, 1),
        square("pad", "pad", 0, 0),
    )


def _multipliers(layer: Any) -> dict[str, Any]:
    if hasattr(layer, "param"):
        rates, decays = [x.lr_mult for x in layer.param], [x.decay_mult for x in layer.param]
    else:
        rates, decays = layer.blobs_lr, layer.weight_decay
    given = {"lr_mult": rates, "decay_mult": decays}
    return {name: tuple(map(_decimal, [*values, 1, 1][:2])) for name, values in given.items()}


def _decimal(value: float) -> float:
    """What the file said, before it was rounded to float32."""
    if not isfinite(value):
        raise ValueError(f"a setting is {value}")
    return float(f"{value:.7g}")


def _shared_length(tables: list[Table]) -> int:
    same = takewhile(lambda group: all(x is group[0] for x in group), zip(*tables, strict=False))
    return len(list(same))


def _joined(name: str, tables: list[Table]) -> Table:
    shared = _shared_length(tables)
    if any(isinstance(layer, rows.Flatten) for branch in tables for layer in branch):
        raise ValueError("joining flattened maps is not supported")
    return *tables[0][:shared], Branches(name, tuple(branch[shared:] for branch in tables))


def _with_auxiliaries(losses: list[tuple[float, Table]]) -> Table:
    *sides, (weight, main) = losses
    if weight != 1:
        raise ValueError("the loss_weight of the last loss must be 1")
    layers = list(main)
    forks = [(_shared_length([main, side]), _decimal(w), side) for w, side in sides if w]
    for fork, weight, side in sorted(forks, key=lambda x: -x[0]):
        if side[fork:]:
            layers.insert(fork, Branches(f"{table.name_of(side[-1])}/loss", (side[fork:],), weight))
    return tuple(layers)
