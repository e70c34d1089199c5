"""Large outputs, whose memory is kept between calls."""

import pickle
import resource

import pytest
import torch
from torch import nn

import torch_glow
from observing import compiled, run_python

COUNT = 10_000_000  # glibc gives back a block this large at once.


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
    # In a process of its own, whose heap holds nothing that other tests have freed.
    result = run_python("""
        import gc, torch, torch_glow
        from tools.bench.startup import resident_bytes

        def outputs_held():
            gc.collect()
            return (resident_bytes() - start) / x.nbytes

        # Just over half a huge page, just over one and a half, and many.
        for count, kept in (280_000, 50), (830_000, 50), (10_000_000, 5):
            x = torch.ones(count)
            relu = torch_glow.lower(torch.nn.ReLU(), x[:1])
            relu(x)
            gc.collect()
            start = resident_bytes() - x.nbytes
            outputs = [relu(x) for _ in range(kept)]
            assert outputs_held() < 1.1 * kept
            del outputs
        assert round(outputs_held()) == 1
        del relu
        assert round(outputs_held()) <= 0
    """)
    assert result.returncode == 0, result.stderr
