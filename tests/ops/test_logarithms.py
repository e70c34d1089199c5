"""Functions that the CPU backend spells out, or shields from arguments outside their domain."""

import math

import pytest
import torch

from torch_glow.testing import trace_vs_glow

EDGES = [0.0, -0.0, 1, 2, -1, -2, 8, 1e-45, -1e-45, 3e38, -3e38, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("function", [torch.log, torch.log2, torch.log10, torch.log1p])
def test_logarithms_inside_and_outside_their_domain(backend, function, dtype):
    x = torch.cat([torch.tensor(EDGES), torch.randn(100) * 3]).to(dtype)
    trace_vs_glow(lambda x: function(x), x, backend=backend, atol=1e-44, rtol=1e-6)


def test_lgamma_is_within_a_rounding(cpu_backend):
    near_roots = torch.tensor([[1.0], [2.0], [-2.4570247]]) + torch.linspace(-1e-5, 1e-5, 201)
    sizes = torch.logspace(-40, 38, 3001)
    x = torch.cat([torch.tensor(EDGES), near_roots.flatten(), sizes, -sizes, torch.randn(9000) * 5])
    actual = trace_vs_glow(lambda x: x.lgamma(), x, backend="CPU")
    expected = x.double().lgamma().float()
    torch.testing.assert_close(actual, expected, atol=1e-13, rtol=2**-23, equal_nan=True)
