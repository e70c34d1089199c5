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


def test_lgamma_of_doubles(cpu_backend):
    steps = torch.linspace(-1, 1, 201, dtype=torch.float64)
    near_roots = torch.cat([root + steps * scale for root in (1, 2) for scale in (1e-12, 1e-4)])
    sizes = torch.logspace(-320, 308, 3001, dtype=torch.float64)
    x = torch.cat([torch.tensor(EDGES), near_roots, sizes, -sizes, torch.arange(-3000, 3000) / 200])
    actual = trace_vs_glow(lambda x: x.lgamma(), x, backend="CPU")
    # Only the roots of the negative side are not accurate in proportion.
    for side, atol in ((x > 0, 0), (~(x > 0), 4e-15)):
        expected = x[side].lgamma()
        torch.testing.assert_close(actual[side], expected, atol=atol, rtol=2e-15, equal_nan=True)


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 3e-45), (torch.float64, 1e-323)])
def test_results_that_underflow(cpu_backend, dtype, atol):
    x = torch.cat([torch.tensor(EDGES), torch.linspace(9, 28, 4001)]).to(dtype)
    trace_vs_glow(lambda x: (x.erfc(), (-x * x).exp()), x, backend="CPU", atol=atol, rtol=1e-6)


def test_exp_of_doubles(cpu_backend):
    x = torch.cat([torch.tensor(EDGES), torch.linspace(-1500, 720, 50_001, dtype=torch.float64)])
    trace_vs_glow(lambda x: x.exp(), x, backend="CPU", atol=5e-324, rtol=2**-51)
