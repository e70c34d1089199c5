"""Small models whose tensors grow along one axis. A size of 1,000 is a usual one."""

import torch
from torch import nn

from tools.stress.graphs import Function


def batch(size):
    layers = nn.Linear(512, 512), nn.GELU(), nn.LayerNorm(512)
    return nn.Sequential(*layers), (torch.randn(4 * size, 512),)


def weights(size):
    layers = nn.Linear(512, 8 * size), nn.ReLU(), nn.Linear(8 * size, 512)
    return nn.Sequential(*layers), (torch.randn(64, 512),)


def image(size):
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.MaxPool2d(2)
    return nn.Sequential(*layers), (torch.randn(1, 3, size // 2, 512),)


def keys(size):
    attend = Function(lambda q, k: nn.functional.scaled_dot_product_attention(q, k, k))
    return attend, (torch.randn(1, 8, 64, 64), torch.randn(1, 8, 4 * size, 64))


def steps(size):
    return nn.LSTM(128, 128), (torch.randn(size, 8, 128),)


def rows(size):
    normalize = Function(lambda x: (x.softmax(-1).cumsum(-1), x.t().std(0)))
    return normalize, (torch.randn(4, 500 * size),)


TENSORS = {make.__name__: make for make in (batch, weights, image, keys, steps, rows)}
