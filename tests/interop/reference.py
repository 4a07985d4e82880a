"""A forward pass in float64 NumPy that shares no code with the library: Caffe's formulas, NCHW."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def conv(x, weight, bias, stride=1, pad=0):
    x = np.pad(x.astype(float), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = sliding_window_view(x, weight.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("nchwij,ocij->nohw", windows, weight, optimize=True) + bias[:, None, None]


def pool(x, size, stride, pad=0, reduce=np.max):
    count = int(np.ceil((x.shape[2] + 2 * pad - size) / stride)) + 1
    spans = [slice(max(i * stride - pad, 0), i * stride - pad + size) for i in range(count)]
    cells = [[reduce(x[:, :, rows, columns], axis=(2, 3)) for columns in spans] for rows in spans]
    return np.transpose(cells, (2, 3, 0, 1))


def lrn(x):
    sums = [(x[:, max(c - 2, 0) : c + 3] ** 2).sum(1) for c in range(x.shape[1])]
    return x / (1 + 1e-4 / 5 * np.stack(sums, 1)) ** 0.75


def relu_conv(params, name, x, stride=1, pad=0):
    weight = np.transpose(params[name]["kernel"], (3, 2, 0, 1))
    return conv(x, weight, np.asarray(params[name]["bias"]), stride, pad).clip(0)


def nin(params, x):
    stages = [
        ("conv1", "cccp1", "cccp2", 4, 0),
        ("conv2", "cccp3", "cccp4", 1, 2),
        ("conv3", "cccp5", "cccp6", 1, 1),
        ("conv4-1024", "cccp7-1024", "cccp8-1024", 1, 1),
    ]
    for first, second, third, stride, pad in stages:
        x = x if first == "conv1" else pool(x, 3, 2)
        x = relu_conv(
            params, third, relu_conv(params, second, relu_conv(params, first, x, stride, pad))
        )
    return x.mean((2, 3))


def googlenet(params, x):
    """The two auxiliary classifiers' logits, then the main one's."""

    def layer(name, x, stride=1, pad=0):
        return relu_conv(params, name, x, stride, pad)

    def dense(name, x):
        x = np.moveaxis(x, 1, -1).reshape(len(x), -1)
        return x @ np.asarray(params[name]["kernel"]) + np.asarray(params[name]["bias"])

    x = lrn(pool(layer("conv1/7x7_s2", x, 2, 3), 3, 2))
    x, logits = lrn(layer("conv2/3x3", layer("conv2/3x3_reduce", x), pad=1)), []
    for tag in ["3a", "3b", "4a", "4b", "4c", "4d", "4e", "5a", "5b"]:
        x, name = pool(x, 3, 2) if tag[1] == "a" else x, f"inception_{tag}/"
        branches = [
            layer(f"{name}{k}x{k}", layer(f"{name}{k}x{k}_reduce", x), pad=k // 2) for k in (3, 5)
        ]
        pooled = layer(name + "pool_proj", pool(x, 3, 1, 1))
        x = np.concatenate([layer(name + "1x1", x), *branches, pooled], 1)
        if side := {"4a": "loss1", "4d": "loss2"}.get(tag):
            hidden = dense(f"{side}/fc", layer(f"{side}/conv", pool(x, 5, 3, reduce=np.mean)))
            logits.append(dense(f"{side}/classifier", hidden.clip(0)))
    return [*logits, dense("loss3/classifier", x.mean((2, 3)))]
