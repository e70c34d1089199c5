"""Small models for the tests of quantization, and ways to judge what became of them."""

import re
from itertools import pairwise

import torch
from torch import nn

import torch_glow


def distance(actual, expected):
    assert actual.shape == expected.shape
    return float((actual - expected).detach().norm() / expected.detach().norm())


def integer_products(lowered, /, *inputs, activations="u8", **kwargs):
    """How many kernels multiply such activations by int8 weights.."""
    explanation = torch_glow.explain(lowered, *inputs, **kwargs)
    return len(re.findall(rf"\b{activations}\[[\d, ]*\] i8\[", "\n".join(explanation.kernels)))


def mlp(*widths):
    pairs = pairwise(widths or (16, 32, 8))
    return nn.Sequential(*[m for pair in pairs for m in (nn.Linear(*pair), nn.ReLU())][:-1]).eval()


def convolution(inputs, outputs):
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_(0, 0.1)
    norm.running_var.uniform_(0.2, 0.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), norm)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = convolution(16, 16), convolution(16, 16)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.second(self.relu(self.first(x)))
        y += x
        return self.relu(y)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.pool = convolution(3, 16), nn.MaxPool2d(3, 2, 1)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(16, 10)
        self.eval()

    def forward(self, x):
        return self.head(self.blocks(self.pool(torch.relu(self.stem(x)))).mean((2, 3)))


def tiny_gpt2():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=100,
        n_positions=16,
        n_embd=32,
        n_layer=1,
        n_head=2,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config).eval()
