"""Graphs that the CPU backend runs as a single kernel."""

import pytest
import torch
from torch import nn

import torch_glow
from tools.bench.workloads import WORKLOADS

pytestmark = pytest.mark.usefixtures("cpu_backend")


@torch.no_grad()
def assert_one_kernel(module, inputs):
    report = torch_glow.explain(module, *inputs)
    assert report.fused_fraction == 1, str(report)
    assert [len(group.kernels) for group in report.groups] == [1], str(report)
    actual = torch_glow.lower(module, [x.roll(1) for x in inputs], backend="CPU")(*inputs)
    torch.testing.assert_close(actual, module(*inputs))


@pytest.mark.parametrize("shape", [(3, 133), (2, 64, 768)])
@pytest.mark.parametrize(
    "make", [lambda width: nn.Softmax(-1), nn.LayerNorm], ids=["softmax", "layer_norm"]
)
def test_row_operator(make, shape):
    assert_one_kernel(make(shape[-1]).eval(), (torch.randn(shape),))


@pytest.mark.parametrize("name", [w.name for w in WORKLOADS.values() if w.suite == "graphs"])
def test_graphs_workload(name):
    assert_one_kernel(*WORKLOADS[name].build())
