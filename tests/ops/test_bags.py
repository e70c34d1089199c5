"""Bags of uneven sizes from a float table, which have a kernel of their own."""

import pytest
import torch
from torch import nn

from torch_glow.testing import trace_vs_glow


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 21, 300])
@pytest.mark.parametrize(("mode", "closed"), [("sum", False), ("mean", False), ("mean", True)])
def test_bags_with_an_empty_one(backend, dtype, width, mode, closed):
    bags = nn.EmbeddingBag(50, width, mode=mode, include_last_offset=closed, dtype=dtype)
    inputs = [torch.randint(50, (12,)), torch.tensor([0, 3, 3, 4, 9, 12])]
    if mode == "sum":
        inputs.append(torch.rand(12, dtype=dtype))
    trace_vs_glow(bags, *inputs, backend=backend)


def test_long_bags_of_one_size(backend):
    trace_vs_glow(nn.EmbeddingBag(50, 21), torch.randint(50, (3, 130)), backend=backend)


@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("even", [False, True])
def test_the_greatest_keeps_only_a_nan_that_comes_first(backend, padding, even):
    table = torch.tensor([[torch.nan, 1], [2, torch.nan], [3, -torch.inf]])
    bags = nn.EmbeddingBag.from_pretrained(table, mode="max", padding_idx=padding)
    places = torch.cartesian_prod(*[torch.arange(3)] * 3)
    inputs = [places] if even else [places.flatten(), torch.tensor([0, 2, 2, 9, 12, 17, 40, 81])]
    trace_vs_glow(bags, *inputs, backend=backend)


def test_fp16_conversion_rounds_the_table(backend):
    bags, places = nn.EmbeddingBag(50, 21, mode="sum"), torch.arange(5)
    result = trace_vs_glow(bags, places, places, backend=backend, fp16=True)
    assert torch.equal(result, bags.weight[:5].half().float())
