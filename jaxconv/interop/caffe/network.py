"""A Caffe graph of blobs as a table of layers."""

from dataclasses import replace
from itertools import takewhile
from math import isfinite
from typing import Any

from jaxconv.interop.caffe.messages import DATA_KINDS, kind_of, layers_in, layers_of
from jaxconv.models import layers as rows
from jaxconv.models import table
from jaxconv.models.initial import Init
from jaxconv.models.table import Branches, Elementwise, Table

LARGEST_WINDOW = 1024
_PLAIN = {"relu": rows.ReLU, "tanh": rows.Tanh, "sigmoid": rows.Sigmoid, "flatten": rows.Flatten}
_IDLE = *DATA_KINDS, "accuracy", "silence", "split"
_ONLY_DEFAULT = {
    "concat_param": ("axis", "concat_dim"),
    "convolution_param": ("axis",),
    "dropout_param": ("scale_train",),
    "flatten_param": ("axis", "end_axis"),
    "inner_product_param": ("axis",),
    "relu_param": ("negative_slope",),
    "scale_param": ("axis", "num_axes"),
    "softmax_param": ("axis",),
}


def table_of(net: Any, with_fillers: bool = False) -> tuple[Table, dict[str, str]]:
    """The table, and for each batch norm the Scale layer that it has taken in.

    It is the net that trains, unless that predicts otherwise than the one that is tested. A
    ValueError names what is unsupported. `with_fillers` is for a net that has no weights yet.
    """
    shared = [
        x.name for layer in layers_in(net, "TRAIN") for x in getattr(layer, "param", ()) if x.name
    ]
    if len(set(shared)) < len(shared):
        raise ValueError("weights shared through `param { name }` are not supported")
    trained, tested = (_Graph(net, phase, with_fillers) for phase in ("TRAIN", "TEST"))
    chosen = (
        trained if _for_prediction(trained.layers) == _for_prediction(tested.layers) else tested
    )
    names = [x.name for x in table.flatten(chosen.layers) if isinstance(x, rows.Trainable)]
    if not names or len(set(names)) < len(names):
        raise ValueError("it needs layers with weights, each with its own name and in one branch")
    return chosen.layers, chosen.scales


class _Graph:
    """Each blob stands for the table that computes it."""

    def __init__(self, net: Any, phase: str, with_fillers: bool) -> None:
        inputs = [x.top[0] for x in layers_of(net) if kind_of(x) in DATA_KINDS and x.top]
        self.blobs: dict[str, Table] = dict.fromkeys([*net.input[:1], *inputs], ())
        self.losses: list[tuple[float, Table]] = []
        self.scales: dict[str, str] = {}
        self.output: Table = ()
        self.with_fillers = with_fillers
        for layer in layers_in(net, phase):
            try:
                self._add(layer, kind_of(layer))
            except KeyError as error:
                raise ValueError(
                    f"layer {layer.name} reads {error}, no image or map of one"
                ) from None
            except (ValueError, IndexError) as error:
                raise ValueError(f"layer {layer.name}: {error}") from None
        self.layers = _with_auxiliaries(self.losses) if self.losses else self.output

    def _add(self, layer: Any, kind: str) -> None:
        _check_settings(layer, kind)
        blobs = self.blobs
        if kind == "split" and layer.bottom[0] in blobs:
            blobs |= dict.fromkeys(layer.top, blobs[layer.bottom[0]])
        elif kind in ("softmax", "softmaxloss"):
            self.output = blobs[layer.bottom[0]]
            if kind == "softmaxloss":
                self.losses.append(([*layer.loss_weight, 1.0][0], self.output))
            self.blobs = {name: blob for name, blob in blobs.items() if name not in layer.top}
        elif kind in ("concat", "eltwise"):
            self.output = blobs[layer.top[0]] = _joined(layer, [blobs[x] for x in layer.bottom])
        elif kind not in _IDLE:
            if len(layer.bottom) != 1 or len(layer.top) != 1:
                raise ValueError("it needs one bottom and one top")
            before, row = blobs[layer.bottom[0]], _row(layer, kind)
            if self.with_fillers and isinstance(row, rows.Linear):
                row = replace(row, init=_init(layer))
            norm = before[-1] if before else None
            if (
                isinstance(row, rows.Scale)
                and isinstance(norm, rows.BatchNorm)
                and norm.name not in self.scales
            ):
                self.scales[norm.name] = row.name
                rates = row.lr_mult[0], row.lr_mult[1] if row.bias else 0.0
                before, row = before[:-1], replace(norm, lr_mult=rates, decay_mult=row.decay_mult)
            self.output = blobs[layer.top[0]] = (*before, row)


def _for_prediction(layers: Table) -> Table:
    main = tuple(layer for layer in layers if not getattr(layer, "loss_weight", 0))
    return table.rewrite(main, lambda x: None if isinstance(x, rows.Dropout) else x)


def _check_settings(layer: Any, kind: str) -> None:
    for group, names in _ONLY_DEFAULT.items():
        for field, value in getattr(layer, group).ListFields() if hasattr(layer, group) else ():
            if field.name in names and value != field.default_value:
                raise ValueError(f"{field.name} is supported only at its default")
    if kind not in (*_IDLE, "softmax", "softmaxloss") and any(layer.loss_weight):
        raise ValueError("loss_weight is not supported on this type")


def _row(layer: Any, kind: str) -> rows.Layer:
    if kind in _PLAIN:
        return _PLAIN[kind]()
    if kind == "dropout" and 0 <= (rate := _decimal(layer.dropout_param.dropout_ratio)) < 1:
        return rows.Dropout(rate)
    if kind == "lrn" and (lrn := layer.lrn_param).local_size in range(1, LARGEST_WINDOW, 2):
        alpha, beta, k = map(_decimal, (lrn.alpha, lrn.beta, lrn.k))
        if lrn.norm_region:  # within a channel, where Caffe has 1 in the place of k
            return rows.SpatialLRN(lrn.local_size, alpha, beta, layer.name)
        return rows.LRN(lrn.local_size, alpha / lrn.local_size, beta, k, name=layer.name)
    if kind == "batchnorm":  # its `param` entries are for the statistics
        return rows.BatchNorm(layer.name, epsilon=_decimal(layer.batch_norm_param.eps))
    if kind == "scale":
        return rows.Scale(layer.name, bias=layer.scale_param.bias_term, **_multipliers(layer))
    if kind == "power":
        power = layer.power_param
        return rows.Power(*map(_decimal, (power.power, power.scale, power.shift)))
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


def _init(layer: Any) -> Init:
    """He's for any other filler. Caffe's default, all zeros, could not learn."""
    settings = (
        layer.convolution_param if kind_of(layer) == "convolution" else layer.inner_product_param
    )
    filler, bias = settings.weight_filler, _decimal(settings.bias_filler.value)
    if filler.type == "gaussian":
        return Init("normal", _decimal(filler.std) or 1.0, bias)
    return Init("xavier" if filler.type == "xavier" else "he", bias=bias)


def _decimal(value: float) -> float:
    """What the file said, before it was rounded to float32."""
    if not isfinite(value):
        raise ValueError(f"a setting is {value}")
    return float(f"{value:.7g}")


def _shared_length(tables: list[Table]) -> int:
    same = takewhile(lambda group: all(x is group[0] for x in group), zip(*tables, strict=False))
    return len(list(same))


def _joined(layer: Any, tables: list[Table]) -> Table:
    shared = _shared_length(tables)
    if any(isinstance(layer, rows.Flatten) for branch in tables for layer in branch):
        raise ValueError("joining flattened maps is not supported")
    branches, settings = tuple(branch[shared:] for branch in tables), layer.eltwise_param
    if kind_of(layer) == "concat":
        return *tables[0][:shared], Branches(layer.name, branches)
    operation: Any = ("multiply", "add", "maximum")[settings.operation]
    if settings.coeff and (len(settings.coeff) != len(tables) or operation != "add"):
        raise ValueError("coeff needs a SUM, and one value for each bottom")
    coefficients = tuple(map(_decimal, settings.coeff))
    return *tables[0][:shared], Elementwise(layer.name, branches, 0.0, operation, coefficients)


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
