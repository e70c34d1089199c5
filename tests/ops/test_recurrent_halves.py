"""Recurrent layers in bfloat16, whose weights a backend may keep narrow."""

import pytest
import torch
from torch import nn

from torch_glow.testing import trace_vs_glow


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(("batch", "units"), [(1, 7), (13, 46)])
def test_layers_of_odd_and_even_widths(backend, kind, batch, units):
    model = kind(5, units, num_layers=2, bidirectional=True).bfloat16().eval()
    trace_vs_glow(model, torch.randn(6, batch, 5).bfloat16(), backend=backend, atol=2e-2, rtol=2e-2)


def test_widened_weights_leave_a_float32_state_exact(backend):
    def step(x, h, w, u):
        return torch.rnn_tanh_cell(x, h, w.float(), u.float())

    weights = torch.randn(2, 18, 18).bfloat16()
    trace_vs_glow(step, *torch.randn(2, 9, 18), *weights, backend=backend)
