"""The fake-quantize operators give eager's very bits."""

import pytest
import torch

import torch_glow
from tests.observing import compiled, falling_back, traced

T = torch.tensor
RANGES = [(0, 255), (0, 127), (-128, 127), (-8, 7), (0, 65535)]


def awkward(scale):
    """Ties and their neighbours, random numbers, and all that has to be clamped."""
    ties = (torch.arange(-300, 300) + 0.5) * scale
    near = [ties.nextafter(T(side)) for side in (-torch.inf, torch.inf)]
    return torch.cat([ties, *near, torch.randn(333) * 50 * scale, T([0.0, -0.0, 1e9, -1e9])])


def assert_same_bits(function, *inputs):
    theirs = [x.clone() for x in inputs]
    expected = function(*theirs)
    torch_glow.enableFusionPass()
    fused = traced(function, *(x.clone() for x in inputs))
    with compiled():
        actual = fused(*inputs)
    for ours, eager in zip((actual, *inputs), (expected, *theirs), strict=True):
        assert torch.equal(ours.view(-1).view(torch.uint8), eager.view(-1).view(torch.uint8))


@pytest.mark.parametrize(("least", "most"), RANGES)
def test_per_tensor(backend, least, most):
    x = torch.cat([awkward(0.3), T([torch.nan, torch.inf, -torch.inf])])
    assert_same_bits(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.3, 3, least, most), x)
    assert_same_bits(
        lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, s, z, least, most),
        x,
        T([0.3]),
        T([5], dtype=torch.int32),
    )


@pytest.mark.parametrize(("least", "most"), RANGES)
def test_per_channel(backend, least, most):
    scales = T([0.5, 0.013, 7.0])
    assert_same_bits(
        lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s, z, 1, least, most),
        torch.stack([awkward(scale) for scale in scales], 1),
        scales,
        T([0, 3, 7], dtype=torch.int32),
    )


def test_infinities_take_each_channels_last_codes(backend):
    torch_glow.enableFusionPass()
    inputs = T([[-torch.inf, torch.inf, 1e30]]), T([0.5]), T([3], dtype=torch.int32)
    fused = traced(
        lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s, z, 0, 0, 255), *inputs
    )
    with compiled():
        assert fused(*inputs).tolist() == [[-1.5, 126, 126]]


def test_ties_are_rounded_before_the_zero_point_is_added(backend):
    torch_glow.enableFusionPass()
    x = T([0.25, 0.75, 1.25, 1e3, -1e3])
    fused = traced(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.5, 3, 0, 255), x)
    with compiled():
        assert (fused(x) / 0.5 + 3).tolist() == [3, 5, 5, 255, 0]


def test_a_zero_point_that_is_no_code_raises(backend):
    torch_glow.enableFusionPass()
    x, scale, zero_point = torch.randn(2, 3), T([0.1, 0.2]), T([0, 1], dtype=torch.int32)
    fused = traced(
        lambda *args: torch.fake_quantize_per_channel_affine(*args, 0, 0, 255), x, scale, zero_point
    )
    with compiled():
        fused(x, scale, zero_point)
    with pytest.raises(RuntimeError, match="zero_point"):
        fused(x, scale, zero_point - 1)


def observed(least, most, symmetric):
    def function(x, observes, quantizes, low, high, scale, zero_point):
        return torch.fused_moving_avg_obs_fake_quant(
            *(x, observes, quantizes, low, high, scale, zero_point),
            *(0.01, least, most, 0, True, symmetric),
        )

    return function


def observer_inputs(observes=0, quantizes=1):
    sizes = 10 ** torch.linspace(-6, 2, 400)
    low, high = (torch.randn(2, 400) * sizes).sort(0).values
    low = torch.cat([low, -sizes, T([0.0, 0.0, -1e-4])])
    high = torch.cat([high, sizes, T([0.0, 1e-4, 0.0])])
    x = torch.randn(len(low), 9) * (high - low)[:, None]
    parameters = torch.ones_like(low), torch.zeros_like(low, dtype=torch.int32)
    return x, T([observes]), T([quantizes]), low, high, *parameters


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("least", "most"), RANGES[:3])
def test_the_fused_operator_derives_its_parameters(backend, least, most, symmetric):
    assert_same_bits(observed(least, most, symmetric), *observer_inputs())


@pytest.mark.parametrize("switches", [(1, 1), (1, 0), (0, 0)])
def test_the_fused_operator_with_other_switches_is_left_to_pytorch(backend, switches):
    function, ours = observed(0, 255, False), observer_inputs(*switches)
    theirs = [x.clone() for x in ours]
    torch_glow.enableFusionPass()
    fused = traced(function, *observer_inputs())
    with falling_back():
        actual = fused(*ours)
    torch.testing.assert_close([actual, *ours], [function(*theirs), *theirs], rtol=0, atol=0)
