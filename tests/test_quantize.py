"""What `quantize` takes, what it makes of each kind of layer, and its errors."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader, TensorDataset

import torch_glow
from tests.int8_models import Residual, distance, integer_products, mlp, tiny_gpt2

quantize = partial(torch_glow.quantize, progress=False)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def report_of(model):
    return {layer.name: layer for layer in model.quantization_report.layers}


def codes_of(layer):
    quantizer = layer.weight_quantizer
    shape = [-1] + [1] * (layer.weight.dim() - 1)
    return (quantizer(layer.weight) / quantizer.scale.view(shape)).round()


LAYERS = {
    "linear": (partial(nn.Linear, 40, 24), (64, 3, 40)),
    "no bias": (partial(nn.Linear, 40, 24, bias=False), (64, 40)),
    "conv1d": (partial(nn.Conv1d, 20, 24, 5, padding="same", dilation=2), (4, 20, 50)),
    "conv2d": (partial(nn.Conv2d, 3, 8, (3, 2), stride=2, padding=1), (4, 3, 17, 17)),
    "conv3d": (partial(nn.Conv3d, 4, 8, 3, padding=1), (2, 4, 6, 6, 6)),
    "groups": (partial(nn.Conv2d, 40, 8, 3, groups=2), (4, 40, 9, 9)),
    "unbatched": (partial(nn.Conv2d, 32, 32, 1), (32, 19, 19)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_stays_near_and_runs_in_integers(cpu_backend, name):
    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(shape)
    q = quantize(layer, [torch.randn(shape) for _ in range(4)])
    assert isinstance(q, type(layer))
    assert 1e-3 < distance(q(x), layer(x)) < 0.03
    fast = torch_glow.lower(q, x)
    assert distance(fast(x), q(x)) < 1e-5
    assert integer_products(fast, x) == 1


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_other_padding_than_zeros(cpu_backend, mode):
    layer, x = nn.Conv2d(8, 16, 3, padding=1, padding_mode=mode), torch.randn(9, 8, 5, 5) + 3
    fast = torch_glow.lower(quantize(layer, [x]), x)
    assert distance(fast(x), layer(x)) < 0.01
    assert integer_products(fast, x) == 1


def test_the_model_is_left_as_it_was():
    model = Residual().train()
    model.head.bias.requires_grad_(False)
    before, text, generator = copy.deepcopy(model.state_dict()), repr(model), torch.get_rng_state()
    q = quantize(model, [torch.ones(2, 3, 8, 8)])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert repr(model) == text and model.training and not any(m.training for m in q.modules())
    assert torch.equal(generator, torch.get_rng_state())
    assert q.head.weight.requires_grad and not q.head.bias.requires_grad


@pytest.mark.parametrize("shape", [(48, 1000, 1, 1), (48, 100, 3, 3), (48, 3, 7, 7)])
def test_no_sixteen_bit_sum_can_overflow(shape):
    conv = nn.Conv2d(shape[1], shape[0], shape[2])
    x = torch.randn(8, 1, 9, 9) + 0.3 * torch.randn(8, shape[1], 9, 9)
    codes = codes_of(quantize(conv, [x]))
    reach = 0
    for run in codes.split(16, 1):
        for first in (0, 2):
            chosen = run[:, [c for c in range(run.shape[1]) if c % 4 in (first, first + 1)]]
            reach = max(reach, chosen.clamp(min=0).sum(1).max(), -chosen.clamp(max=0).sum(1).min())
    assert 120 < reach <= 128


def test_rounding_errors_are_fed_back():
    layer, mix = nn.Linear(64, 32), torch.randn(8, 64)
    x = torch.randn(2000, 8) @ mix
    q = quantize(layer, [x[:1000]])
    scale = q.weight_quantizer.scale[:, None]
    assert not q.weight_quantizer.smooths
    nearest, exact = (layer.weight / scale).round() * scale, x[1000:] @ layer.weight.T
    assert distance(x[1000:] @ q.weight.T, exact) < distance(x[1000:] @ nearest.T, exact) / 2


def test_the_bias_makes_up_for_the_mean_error():
    layer, x = nn.Linear(64, 32), torch.randn(1000, 64) + 20
    q = quantize(layer, [x])
    error = (q(x) - layer(x)).mean(0)
    assert error.norm() < (error - (q.bias - layer.bias)).norm() / 20


def test_outlying_channels_are_smoothed():
    layer, gains = nn.Linear(64, 32), torch.ones(64)
    gains[[3, 40]] = 300
    layer.weight /= gains
    q, x = quantize(layer, [torch.randn(1000, 64) * gains]), torch.randn(100, 64) * gains
    assert report_of(q)["the model"].note == "smoothed"
    assert distance(q(x), layer(x)) < 0.03


def test_a_rare_value_in_a_channel_that_counts_for_nothing_does_not_set_the_range():
    layer, x = nn.Linear(16, 32), torch.randn(5000, 16)
    layer.weight[:, 0], x[0, 0] = 0, 100
    assert distance(quantize(layer, [x])(x), layer(x)) < 0.03


def test_constant_data_and_weights_of_zero_give_finite_results():
    model = mlp()
    model[0].weight[:5], model[2].weight[:] = 0, 0
    x = torch.zeros(1, 16)
    torch.testing.assert_close(quantize(model, [x])(x), model(x))


def test_a_skipped_tensor_from_a_folded_norm_is_rounded(cpu_backend):
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16)
            self.second = nn.Conv2d(16, 16, 1)

        def forward(self, x):
            x = self.norm(self.first(x))
            return x + self.second(x)

    x = torch.randn(4, 16, 6, 6)
    assert (
        integer_products(torch_glow.lower(torch_glow.quantize(Skipping().eval(), [x]), x), x) == 2
    )


def test_a_residual_network_keeps_its_tensors_in_bytes(cpu_backend):
    model, x = Residual(), torch.randn(16, 3, 16, 16)
    q = quantize(model, [x, torch.randn_like(x)])
    assert not any(isinstance(module, nn.BatchNorm2d) for module in q.modules())
    assert distance(q(x), model(x)) < 0.03
    assert q.pool.result_quantizer.rounds and q.blocks[0].result_quantizer.rounds
    fast = torch_glow.lower(q, x)
    assert distance(fast(x), q(x)) < 2e-3
    assert integer_products(fast, x) == 6
    assert not any("-> f32[16, 16, 16" in kernel for kernel in torch_glow.explain(fast, x).kernels)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.other = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)
        self.linear, self.norm, self.wiring = nn.Linear(4, 4), nn.BatchNorm1d(4), wiring
        self.pool = nn.MaxPool1d(1)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.2, 5)

    def forward(self, x):
        return self.wiring(self, x)


WIRINGS = {
    "the result is read twice": lambda m, x: m.norm(y := m.conv(x)) + y,
    "the result is changed first": lambda m, x: m.norm(m.conv(x).relu_()),
    "the norm has two inputs": lambda m, x: m.norm(m.conv(x)) + m.norm(m.other(x)),
    "the layer also runs alone": lambda m, x: m.norm(m.conv(x)) + m.conv(x.flip(0)),
    "the weight is read outside": lambda m, x: m.norm(m.conv(x)) + F.conv1d(x, m.conv.weight),
    "the norm is over another axis": lambda m, x: m.norm(m.linear(x)),
    "a later batch goes another way": lambda m, x: m.norm(m.conv(x)) if len(x) > 50 else m.conv(x),
}


@pytest.mark.parametrize("name", WIRINGS)
def test_a_norm_is_not_folded_when(name):
    model, x = Wired(WIRINGS[name]).eval(), torch.randn(200, 4, 4)
    q = quantize(model, [x, x[:50]])
    assert isinstance(q.norm, nn.BatchNorm1d)
    assert distance(q(x), model(x)) < 0.03


POOLINGS = {
    "the convolution alone": (lambda m, x: m.conv(m.pool(x)), True),
    "a linear layer too": (lambda m, x: m.conv(y := m.pool(x)) + m.linear(y), False),
    "the caller too": (lambda m, x: (m.conv(y := m.pool(x)), y)[1], False),
    "another path": (lambda m, x: m.conv(m.pool(x)) if len(x) > 50 else m.pool(x), False),
}


@pytest.mark.parametrize("name", POOLINGS)
def test_smoothing_comes_before_a_pool_only_if_all_its_readers_undo_it(name):
    wiring, is_moved = POOLINGS[name]
    model, gains = Wired(wiring).eval(), torch.tensor([[1], [1], [1], [300]])
    model.conv.weight /= gains
    x = torch.randn(200, 4, 4) * gains
    q = quantize(model, [x, x[:50]])
    assert (q.pool.result_quantizer if is_moved else q.conv.input_quantizer).smooths
    assert distance(q(x), model(x)) < 0.03 and distance(q(x[:9]), model(x[:9])) < 0.03


def test_readers_of_one_tensor_share_a_quantizer():
    model = Wired(lambda m, x: m.conv(x) * m.other(x) + m.linear(x)).eval()
    q = quantize(model, [torch.randn(9, 4, 4)])
    assert q.conv.input_quantizer is q.other.input_quantizer is not q.linear.input_quantizer


def test_layers_that_stay_in_float_say_why(capsys):
    class Doubled(nn.Conv1d):
        def forward(self, x):
            return super().forward(x) * 2

    odd = nn.Conv1d(4, 4, 3, groups=4), nn.ConvTranspose1d(4, 4, 3), Doubled(4, 4, 1)
    model = nn.Sequential(*odd, Wired(lambda m, x: m.conv(x))).eval()
    q = torch_glow.quantize(model, [torch.randn(9, 4, 8)])
    notes = {name: layer.note for name, layer in report_of(q).items() if layer.precision == "float"}
    assert notes == {
        "0": "narrow groups are faster in float",
        "1": "a transposed convolution",
        "2": "Doubled has code of its own",
        "3.other": "calibration never called it",
        "3.linear": "calibration never called it",
    }
    assert str(q.quantization_report).startswith("1 of 6 layers quantized")
    assert "Calibrating" in capsys.readouterr().err


def test_pruned_and_parametrized_weights():
    model, x = mlp(), torch.randn(500, 16)
    with torch.enable_grad():
        prune.l1_unstructured(model[0], "weight", 0.8)
    parametrizations.weight_norm(model[2])
    expected = model(x)
    q = quantize(model, [x])
    assert distance(q(x), expected) < 0.03 and torch.equal(model(x), expected)
    assert not codes_of(q[0])[model[0].weight_mask == 0].any()


def test_layers_that_share_a_weight():
    model, x = mlp(16, 16, 16), torch.randn(500, 16)
    model[2].weight = model[0].weight
    assert distance(quantize(model, [x])(x), model(x)) < 0.03


ATTENTION = {
    "masks": ({}, {"attn_mask": torch.ones(5, 7).triu(3).bool(), "average_attn_weights": False}),
    "padding": ({"batch_first": True}, {"key_padding_mask": torch.eye(6, 7).bool()}),
    "heads": ({"kdim": 8, "vdim": 8}, {"attn_mask": torch.randn(12, 5, 7), "need_weights": False}),
    "no bias": ({"bias": False}, {}),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_multihead_attention(name):
    options, arguments = ATTENTION[name]
    model = nn.MultiheadAttention(16, 2, **options).eval()
    query, key = torch.randn(5, 6, 16), torch.randn(7, 6, model.kdim)
    if model.batch_first:
        query, key = query.transpose(0, 1), key.transpose(0, 1)
    q = quantize(model, [(query, key, key)])
    assert [layer.precision for layer in report_of(q).values()] == ["int8"] * 4
    calls = [(query, key, key)] + [(query[:, 0], key[:, 0], key[:, 0])] * (not arguments)
    for call in calls:
        for ours, exact in zip(q(*call, **arguments), model(*call, **arguments), strict=True):
            assert ours is exact is None or distance(ours, exact) < 0.05


def test_a_transformer_encoder(cpu_backend):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(16, 9, 32)
    inputs = {"src": x, "src_key_padding_mask": (torch.arange(9) > 6).expand(16, 9)}
    fast = torch_glow.lower(quantize(model, [inputs]), inputs)
    assert distance(fast(**inputs)[:, :7], model(**inputs)[:, :7]) < 0.02
    assert integer_products(fast, **inputs) == 12


def test_a_hugging_face_decoder(cpu_backend):
    model, ids = tiny_gpt2(), torch.randint(100, (16, 12))
    q = quantize(model, [{"input_ids": ids, "labels": ids}])
    fast = torch_glow.lower(q, ids)
    assert distance(fast(ids).logits, model(ids).logits) < 0.05
    assert integer_products(fast, ids) == 5


@pytest.mark.parametrize("calibrated", [False, True])
def test_weights_only(cpu_backend, calibrated):
    model, ids = tiny_gpt2(), torch.randint(100, (16, 12))
    q = quantize(model, [ids] if calibrated else None, weights_only=True)
    assert [layer.precision for layer in report_of(q).values()] == ["int8 weights"] * 5
    assert q.lm_head.weight is q.transformer.wte.weight and q.lm_head.bias is None
    assert codes_of(q.lm_head).abs().max() == 127
    fast, token = torch_glow.lower(q, ids[:1, :1]), ids[1:2, :1]
    assert distance(q(ids).logits, model(ids).logits) < 0.02
    assert distance(fast(token).logits, q(token).logits) < 1e-5
    assert integer_products(fast, token, activations="f32") == 5


def test_weights_only_minds_the_huge_channels_before_the_output_projection():
    model, ids = tiny_gpt2(), torch.randint(100, (16, 12))
    model.transformer.ln_f.bias[3], model.lm_head.weight[:, 3] = 300, torch.randn(100) * 1e-4
    assert distance(quantize(model, weights_only=True)(ids).logits, model(ids).logits) < 0.03


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 4)

    def forward(self, x, mask=None):
        return self.linear(x if mask is None else x * mask)


X, Y = torch.randn(24, 16, generator=torch.Generator().manual_seed(1)), torch.arange(24)
BATCHES = {
    "one tensor": lambda: X,
    "generator": lambda: (x for x in [X]),
    "tuples": lambda: [(X / 2, torch.full((16,), 2))],
    "dicts": lambda: [{"x": X, "label": Y, "text": ["a"] * 24}],
    "other keys": lambda: [{"image": X, "label": Y}],
    "dicts with labels beside": lambda: [({"x": X}, Y)],
    "float64 arrays": lambda: [X.double().numpy()],
    "reversed arrays": lambda: [(np.ascontiguousarray(X.numpy()[::-1])[::-1], Y.numpy())],
    "a loader with labels": lambda: DataLoader(TensorDataset(X, Y), 24),
    "an empty batch": lambda: [X[:0], X],
    "gradients": lambda: [X.clone().requires_grad_()],
}


@pytest.mark.parametrize("name", BATCHES)
def test_forms_of_batches(name):
    model = Masked()
    expected = quantize(model, [X]).state_dict()
    torch.testing.assert_close(quantize(model, BATCHES[name]()).state_dict(), expected)


def test_inference_mode():
    model = mlp()
    with torch.inference_mode():
        q = quantize(model, [X + 0])
    assert torch.equal(q(X), quantize(model, [X])(X))


def spoilt(value):
    return X.index_fill(0, torch.tensor(3), value)


ERRORS = [
    (ValueError, "empty", lambda m: quantize(m, [])),
    (ValueError, "empty", lambda m: quantize(m, iter([X[:0]]))),
    (ValueError, "needs calibration", lambda m: quantize(m)),
    (ValueError, "batch 1 is not finite", lambda m: quantize(m, [X, spoilt(torch.nan)])),
    (ValueError, "batch 0 is not finite", lambda m: quantize(m, [spoilt(torch.inf)])),
    (ValueError, "input of 0 is not finite", lambda m: quantize(m, [spoilt(-torch.inf)])),
    (ValueError, "not float32", lambda m: quantize(m.half(), [X.half()])),
    (ValueError, "no layer", lambda m: quantize(m[1], [X])),
    (ValueError, "already", lambda m: quantize(quantize(m, [X]), [X])),
    (ValueError, "needs a metric", lambda m: quantize(m, [X], max_drop=1)),
    (ValueError, "cannot be met", lambda m: quantize(m, [X], lambda _: 1, -0.1)),
    (ValueError, "gives nan", lambda m: quantize(m, [X], lambda _: torch.nan, 1)),
    (ValueError, "cannot be met", lambda m: quantize(m, [X], lambda q: -distance(q(X), m(X)), 0)),
    (TypeError, "one number", lambda m: quantize(m, [X], lambda q: q(X), 1)),
    (TypeError, "no tensor", lambda m: quantize(m, ["some text"])),
    (TypeError, "iterable", lambda m: quantize(m, 3)),
    (TypeError, "scripted", lambda m: quantize(torch_glow.jit.script(m), [X])),
    (RuntimeError, "first calibration batch", lambda m: quantize(m, [X[:, :3]])),
]


@pytest.mark.parametrize(("kind", "message", "action"), ERRORS)
def test_errors(kind, message, action):
    with pytest.raises(kind, match=message):
        action(mlp())


def fragile():
    """Layer 2 takes small differences of large numbers."""
    model = mlp(16, 32, 32, 32, 8)
    model[1] = nn.Identity()
    model[0].weight[16:] = model[0].weight[:16] * 1.02
    model[0].bias[16:] = model[0].bias[:16]
    model[2].weight[:, 16:] = -model[2].weight[:, :16]
    model[2].weight *= 50
    return model


def test_the_layers_that_hurt_most_stay_in_float():
    model, x = fragile(), torch.randn(500, 16)

    def metric(candidate):
        return -distance(candidate(x), model(x))

    plain = quantize(model, [x], metric)
    assert plain.quantization_report.score == metric(plain) < -0.02
    q = quantize(model, [x], metric, 0.02)
    assert q.quantization_report.score == metric(q) >= -0.02
    precisions = [layer.precision for layer in report_of(q).values()]
    assert [precision == "float" for precision in precisions] == [False, True, False, False]
    assert torch.equal(q[2].weight, model[2].weight) and torch.equal(q[2].bias, model[2].bias)


def test_a_layer_gets_all_eight_bits_before_it_stays_in_float():
    layer, x = nn.Linear(256, 64), torch.rand(2000, 256) - 0.5
    q = quantize(layer, [x], lambda q: -distance(q(x), layer(x)), 0.008)
    assert report_of(q)["the model"].precision == "int8, fine"


def test_a_metric_that_minds_only_the_layer_that_hurts_least():
    model, x = fragile(), torch.randn(500, 16)
    hidden = torch.randn(9, 32)
    q = quantize(model, [x], lambda q: -distance(q[6](hidden), model[6](hidden)), 0)
    assert [name for name, layer in report_of(q).items() if layer.precision == "float"] == ["6"]
