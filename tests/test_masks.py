"""Dropout masks that torch_glow draws from PyTorch's generator."""

import pytest
import torch

from torch_glow import _native


@pytest.mark.parametrize("share", [0.0, 1e-3, 0.5, 0.9, 1.0])
@pytest.mark.parametrize("skipped", [0, 1, 623, 624])
def test_masks_and_later_numbers_are_eagers(share, skipped):
    def draws(draw):
        torch.manual_seed(skipped)
        numbers = [torch.rand(skipped)]
        for count in (1, 311, 312, 2048, 2049, 50_001):
            numbers += [torch.empty(count, 3, dtype=torch.bool).t(), torch.randn(3)]
            draw(numbers[-2], share)
        return [*numbers, torch.get_rng_state()]

    ours, theirs = draws(_native.draw_mask), draws(torch.Tensor.bernoulli_)
    assert all(map(torch.equal, ours, theirs))
