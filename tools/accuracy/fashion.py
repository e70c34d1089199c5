"""A small residual network, trained here on Fashion-MNIST."""

import gzip
import hashlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

from tools.accuracy.task import Task

CACHE = Path(__file__).resolve().parents[2] / "build" / "accuracy"
EPOCHS, BATCH, CALIBRATION_IMAGES = 2, 100, 500


def read_idx(folder: Path, name: str) -> Tensor:
    """A file of bytes in MNIST's format, compressed as it is published or not."""
    plain, packed = folder / name, folder / f"{name}.gz"
    data = plain.read_bytes() if plain.exists() else gzip.decompress(packed.read_bytes())
    if len(data) < 4 or data[:3] != b"\0\0\x08":
        raise ValueError(f"{plain} is not an IDX file of bytes")
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return torch.tensor(np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape))


def read_split(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    images = read_idx(folder, f"{split}-images-idx3-ubyte")[:, None] / 255
    return (images - 0.286) / 0.353, read_idx(folder, f"{split}-labels-idx1-ubyte").long()


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def network() -> nn.Module:
    stem = convolution(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)
    blocks = Block(16, 16, 1), Block(16, 48, 2), Block(48, 48, 1)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))


def train(images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(0)
    model = network().to(memory_format=torch.channels_last)
    steps = [part for _ in range(EPOCHS) for part in torch.randperm(len(images)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(steps))
    for chosen in tqdm(steps, "Training"):
        optimizer.zero_grad()
        F.cross_entropy(model(images[chosen]), labels[chosen]).backward()
        optimizer.step()
        schedule.step()
    return model


def load(folder: Path) -> Task:
    images, labels = read_split(folder, "train")
    test_images, test_labels = read_split(folder, "t10k")
    key = hashlib.sha256(Path(__file__).read_bytes() + labels.numpy().tobytes()).hexdigest()[:16]
    weights = CACHE / f"fashion-{key}.pt"
    if not weights.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(train(images, labels).state_dict(), weights)
    model = network().eval()
    model.load_state_dict(torch.load(weights))
    test = zip(test_images.split(BATCH), test_labels.split(BATCH), strict=True)
    calibration = [(part,) for part in images[:CALIBRATION_IMAGES].split(BATCH)]
    return Task(model, calibration, [((part,), answers) for part, answers in test])
