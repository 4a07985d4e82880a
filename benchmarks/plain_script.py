"""What a user would write in PyTorch to train on a folder. It imports nothing of jaxconv."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from math import cos, pi
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

from benchmarks.peer import Network


def read(folder: Path, side: int) -> tuple[Any, Any]:
    """Every picture is decoded once and kept in memory, which is the fastest that it can be."""
    classes = sorted(x for x in folder.iterdir() if x.is_dir())
    files = [(path, label) for label, x in enumerate(classes) for path in sorted(x.iterdir())]

    def decode(path: Path) -> np.ndarray:
        picture = Image.open(path).convert("RGB")
        return np.asarray(ImageOps.fit(picture, (side, side), Image.Resampling.BILINEAR))

    with ThreadPoolExecutor() as threads:
        images = np.stack(list(threads.map(decode, (path for path, _ in files))))
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.tensor([y for _, y in files])


def train(data: str, rows: list, epochs: int, batch: int, lr: float, out: str) -> float:
    """Adam with a warm-up and a cosine, on mirrored images. Gives the last validation's top-1."""
    (x, y), (val_x, val_y) = (read(Path(data, split), rows[0][1][0]) for split in ("train", "val"))
    std, mean = torch.std_mean(x[:: -(-len(x) // 256)].float(), (0, 2, 3), keepdim=True)
    model = Network(rows).to(memory_format=torch.channels_last)
    *hidden, head = (x for x in model.modules() if isinstance(x, nn.Conv2d | nn.Linear))
    for layer in hidden:
        nn.init.kaiming_normal_(layer.weight)
    nn.init.normal_(head.weight, std=0.01)
    optimizer = torch.optim.Adam(model.parameters(), lr, weight_decay=1e-5, fused=True)
    steps = epochs * (len(x) // batch)
    rise = max(steps // 20, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / rise, 1) * (1 + cos(pi * step / steps)) / 2
    )
    for _ in range(epochs):
        model.train()
        for chosen in torch.randperm(len(x))[: len(x) // batch * batch].split(batch):
            images = (x[chosen] - mean) / std
            images = torch.where(torch.rand(batch, 1, 1, 1) < 0.5, images.flip(3), images)
            logits = model(images.contiguous(memory_format=torch.channels_last))[0]
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, y[chosen]).backward()
            optimizer.step()
            schedule.step()
        with torch.inference_mode():
            found = [model.eval()((part - mean) / std)[0].argmax(1) for part in val_x.split(batch)]
        torch.save(model.state_dict(), out)
    return float((torch.cat(found) == val_y).float().mean())


if __name__ == "__main__":
    print(train(**json.load(sys.stdin)))
