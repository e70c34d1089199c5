"""What tracing and scripting leave in a graph beside the operators that users write."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_glow


def test_traced_size_arithmetic(like_eager):
    def function(x):
        half = x.shape[1] // 2
        side = (x.size(1) - 9) % 5
        pieces = x[:, :half].reshape(x.size(0) * half) / x.numel(), x[:, : side % 3]
        return (
            *pieces,
            torch.arange(half - 1) * torch._shape_as_tensor(x)[0],
            x.new_zeros(half + 1, 2),
        )

    like_eager(function, torch.randn(3, 7))


def test_scripted_questions_about_a_tensor(like_eager):
    def function(x):
        y = torch.full(x.shape, len(x) + x.dim() + x.numel(), dtype=x.dtype, device=x.device)
        return y + x.size(-1) * torch.tensor(0.5) if x.is_floating_point() else x.data

    like_eager(function, torch.randn(3, 7), scripted=True)


def test_scripted_interpolation(like_eager):
    def function(x):
        return (
            F.interpolate(x, scale_factor=2.0),
            F.interpolate(x, scale_factor=1.7, mode="bilinear"),
            F.interpolate(x, scale_factor=1.7, mode="bilinear", recompute_scale_factor=False),
            F.interpolate(x, size=[4, 9], mode="bicubic", align_corners=True),
        )

    like_eager(function, torch.randn(2, 3, 5, 6), scripted=True)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_one_size(like_eager, mode):
    def function(indices, table):
        return F.embedding_bag(indices, table, mode=mode, padding_idx=2)

    like_eager(function, torch.randint(5, (6, 3)), torch.randn(5, 7))


@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_layer_with_a_row_that_sees_no_key(like_eager, norm_first):
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, norm_first=norm_first)
    layer.eval().requires_grad_(False)
    hidden = torch.tensor([[0, 0, 1], [1, 1, 1]]).bool()
    like_eager(lambda x, m: layer(x, src_key_padding_mask=m), torch.randn(2, 3, 16), hidden)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0] + 1, "depends on a mask's data"),
        (lambda x: F.dropout(x, 0.5, True) + 1, "random"),
    ],
)
def test_what_stays_with_pytorch_has_a_reason(backend, function, reason):
    x = torch.randn(5)
    assert reason in str(
        torch_glow.explain(torch_glow.jit.trace(function, x, check_trace=False), x)
    )
