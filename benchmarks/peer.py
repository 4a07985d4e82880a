"""The PyTorch side: the same table of layers, in PyTorch's own modules. It imports no JAX."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Row = tuple[dict[str, Any], tuple[int, ...], list]
"""A layer as it is stored in model.json, its input shape, and the rows of any branches."""


class Network(nn.Module):
    """Gives the output, and the (weight, logits) of auxiliary classifiers."""

    def __init__(self, rows: list[Row]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(module for row in rows for module in _modules(*row))

    def forward(self, x: Any) -> tuple[Any, list]:
        sides = []
        for layer in self.layers:
            if not isinstance(layer, _Branches):
                x = layer(x)
            elif not layer.loss_weight:
                outputs = [branch(x)[0] for branch in layer.branches]
                x = sum(outputs[1:], outputs[0]) if layer.adds else torch.cat(outputs, 1)
            elif self.training:
                sides += [(layer.loss_weight, branch(x)[0]) for branch in layer.branches]
        return x, sides


class _Branches(nn.Module):
    def __init__(self, branches: list[list[Row]], loss_weight: float, adds: bool) -> None:
        super().__init__()
        self.branches = nn.ModuleList(map(Network, branches))
        self.loss_weight, self.adds = loss_weight, adds


class _OnPixels(nn.Module):
    """Runs a module that wants channels last. In that memory format, nothing is copied."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Any) -> Any:
        return self.inner(x.movedim(1, -1)).movedim(-1, 1)


class _Scale(nn.Module):
    def __init__(self, channels: int, start: float) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.full((channels, 1, 1), start))

    def forward(self, x: Any) -> Any:
        return x * self.gain


def _modules(layer: dict[str, Any], shape: tuple[int, ...], branches: list) -> list[nn.Module]:
    match layer:
        case {"type": "Conv", "features": out, "name": name} if ".mlp." in name:
            return [_OnPixels(nn.Linear(shape[2], out))]  # as timm and torchvision have ConvNeXt
        case {"type": "Conv", "features": out, "size": size, "stride": stride, "pad": pad}:
            # PyTorch cannot round a convolution's size up; this padding gives the same size.
            pad += -(-(-(shape[0] + 2 * pad - size) % stride) // 2) * layer["ceil"]
            return [nn.Conv2d(shape[2], out, size, stride, pad, 1, layer["groups"], layer["bias"])]
        case {"type": "Dense", "features": out}:
            return [nn.Flatten(), nn.Linear(torch.Size(shape).numel(), out)]
        case {"type": "MaxPool", "size": size, "stride": stride, "pad": pad, "ceil": ceil}:
            return [nn.MaxPool2d(size, stride, pad, ceil_mode=ceil)]
        case {"type": "AvgPool", "size": size, "stride": stride, "pad": pad, "ceil": ceil}:
            return [nn.AvgPool2d(size, stride, pad, ceil_mode=ceil)]
        case {"type": "AdaptivePool", "rows": rows, "columns": columns}:
            return [nn.AdaptiveAvgPool2d((rows, columns))]
        case {"type": "LRN", "size": size, "scale": scale, "beta": beta, "k": k}:
            # Over all channels: the same arithmetic, without the cost of splitting the towers.
            return [nn.LocalResponseNorm(size, scale * size, beta, k)]
        case {"type": "BatchNorm"}:
            return [nn.BatchNorm2d(shape[2])]
        case {"type": "LayerNorm", "epsilon": epsilon}:
            return [_OnPixels(nn.LayerNorm(shape[-1], epsilon))]
        case {"type": "Scale", "start": start}:
            return [_Scale(shape[2], start)]
        case {"type": "GELU"}:
            return [nn.GELU()]
        case {"type": "ReLU"}:
            return [nn.ReLU(inplace=True)]
        case {"type": "Dropout", "rate": rate}:
            return [nn.Dropout(rate)]
        case {"type": "Flatten"}:
            return [nn.Flatten()]
        case {"type": "Branches" | "Elementwise" as kind, "loss_weight": weight}:
            return [_Branches(branches, weight, adds=kind == "Elementwise")]
    raise NotImplementedError(layer["type"])


def setup(
    rows: list[Row],
    batch: int,
    train: bool,
    variant: str,
    repeats: int = 1,
    precision: str | None = None,
    wrap: Callable = lambda model: model,
) -> Callable[[], object]:
    """Each `variant` adds to the last: `eager`, `channels-last`, `compiled`, `cuda-graph`."""
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    torch.backends.cudnn.benchmark = True
    layout = torch.contiguous_format if variant == "eager" else torch.channels_last
    model = wrap(Network(rows).to(device, memory_format=layout).train(train))
    height, width, bands = rows[0][1]
    images = torch.randn(batch, bands, height, width, device=device).to(memory_format=layout)
    labels = torch.randint(10, (batch,), device=device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=5e-4, fused=True)
    bfloat16 = on_gpu and torch.cuda.get_device_capability()[0] >= 8
    bfloat16 = precision == "bfloat16" if precision else bfloat16

    def result() -> Any:
        # A CUDA graph cannot be captured with autocast's cache of weights.
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16, cache_enabled=False):
            logits, sides = model(images)
            if not train:
                return logits
            return sum(w * nn.functional.cross_entropy(x, labels) for w, x in [(1, logits), *sides])

    forward = torch.compile(result) if variant in ("compiled", "cuda-graph") else result

    def step() -> None:
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()

    once = step if train else torch.inference_mode()(forward)
    once = _captured(once) if variant == "cuda-graph" else once

    def call() -> None:
        for _ in range(repeats):
            once()
        if on_gpu:
            torch.cuda.synchronize()

    return call


def _captured(function: Callable[[], object]) -> Callable[[], object]:
    """The whole of `function` as one launch, after the warm-up on a side stream that it needs."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        function()
    return graph.replay  # type: ignore[no-any-return]
