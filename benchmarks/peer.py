"""The PyTorch side: the same table of layers, in PyTorch's own modules. It imports no JAX."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Row = tuple[dict[str, Any], tuple[int, ...]]
"""A layer as it is stored in model.json, and its input shape."""


def network(rows: list[Row]) -> nn.Sequential:
    return nn.Sequential(*(module for row in rows for module in _modules(*row)))


def _modules(layer: dict[str, Any], shape: tuple[int, ...]) -> list[nn.Module]:
    match layer:
        case {"type": "Conv", "features": out, "size": size, "stride": stride, "pad": pad}:
            # PyTorch cannot round a convolution's size up; this padding gives the same size.
            pad += -(-(-(shape[0] + 2 * pad - size) % stride) // 2) * layer["ceil"]
            return [nn.Conv2d(shape[2], out, size, stride, pad, groups=layer["groups"])]
        case {"type": "Dense", "features": out}:
            return [nn.Flatten(), nn.Linear(torch.Size(shape).numel(), out)]
        case {"type": "MaxPool", "size": size, "stride": stride, "pad": pad, "ceil": ceil}:
            return [nn.MaxPool2d(size, stride, pad, ceil_mode=ceil)]
        case {"type": "LRN", "size": size, "scale": scale, "beta": beta, "k": k}:
            # Over all channels: the same arithmetic, without the cost of splitting the towers.
            return [nn.LocalResponseNorm(size, scale * size, beta, k)]
        case {"type": "ReLU"}:
            return [nn.ReLU(inplace=True)]
        case {"type": "Dropout", "rate": rate}:
            return [nn.Dropout(rate)]
    raise NotImplementedError(layer["type"])


def setup(
    rows: list[Row], batch: int, train: bool, variant: str, wrap: Callable = lambda model: model
) -> Callable[[], object]:
    """`variant` is `eager`, `channels-last` or `compiled` (which is channels-last too)."""
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    torch.backends.cudnn.benchmark = True
    layout = torch.contiguous_format if variant == "eager" else torch.channels_last
    model = wrap(network(rows).to(device, memory_format=layout).train(train))
    height, width, bands = rows[0][1]
    images = torch.randn(batch, bands, height, width, device=device).to(memory_format=layout)
    labels = torch.randint(rows[-1][0]["features"], (batch,), device=device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9, weight_decay=5e-4, fused=True)
    forward = torch.compile(model) if variant == "compiled" else model
    bfloat16 = on_gpu and torch.cuda.get_device_capability()[0] >= 8

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            loss = nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    def infer() -> float:
        with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            return float(forward(images)[0, 0].item())

    return step if train else infer
