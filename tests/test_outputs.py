"""Large outputs, whose memory is kept between calls."""

import gc
import pickle
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_glow
from observing import compiled

COUNT = 10_000_000  # glibc gives back a block this large at once.


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


class Doubling(nn.Module):
    def forward(self, x):
        return x * 2


@pytest.fixture
def double(cpu_backend):
    return torch_glow.lower(Doubling(), torch.ones(COUNT))


def test_their_pages_are_fetched_once(double):
    x = torch.ones(COUNT)
    double(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with compiled():
        for _ in range(20):
            double(x)
    # Even in huge pages, each call would take 19.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 19 * 10


def test_they_are_ordinary_tensors(double):
    first, second = double(torch.ones(COUNT)), double(torch.zeros(COUNT))
    assert first.eq(2).all()
    assert second.eq(0).all()
    assert first.untyped_storage().nbytes() == 4 * COUNT
    assert pickle.loads(pickle.dumps(first)).equal(first)
    assert torch._lazy_clone(first).add_(1).eq(3).all()
    assert second.share_memory_().eq(0).all()
    assert first.resize_(COUNT + 5)[:COUNT].eq(2).all()


def test_one_calls_worth_is_kept_and_goes_with_the_model(cpu_backend):
    def outputs_held():
        return round((resident_bytes() - start) / (4 * COUNT))

    x = torch.ones(COUNT)
    double = torch_glow.lower(Doubling(), x[:1])
    double(x)
    start = resident_bytes() - 4 * COUNT
    outputs = [double(x) for _ in range(5)]
    assert outputs_held() == 5
    del outputs
    assert outputs_held() == 1
    del double
    assert outputs_held() == 0
