"""Whole models that PyTorch quantized, by each way in."""

import functools

import pytest
import torch
from codes import fused_whole
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized

import torch_glow
from observing import compiled, traced

WAYS = ["traced", "scripted", "frozen", "lowered", "lowered_script"]


def run_whole(way, model, *inputs):
    with torch_glow.settings(fusion=False):
        script = traced(model, *inputs) if way in ("traced", "frozen") else None
        script = torch_glow.jit.freeze(script) if way == "frozen" else script
        script = torch_glow.jit.script(model) if "script" in way else script
    if not way.startswith("lowered"):
        return fused_whole(script, *inputs)
    lowered = torch_glow.lower(model if script is None else script, inputs)
    explanation = torch_glow.explain(lowered, *inputs)
    assert (len(explanation.groups), explanation.leftovers) == (1, ())
    with compiled():
        return lowered(*inputs)


def expect_close(actual, expected, share):
    """A tie that goes the other way spreads through the later layers as quantization noise does."""
    assert (actual - expected).norm() <= share * (expected - expected.mean()).norm()


@functools.cache
def classifier(name, engine):
    models = pytest.importorskip("torchvision.models.quantization")
    model, images = getattr(models, name)(num_classes=64), torch.randn(8, 3, 64, 64)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    # Untrained statistics would let the activations die out.
    model.train()(images)
    model.eval().fuse_model(is_qat=False)
    # With weights of 7 bits, eager's sums do not saturate.
    weights = quantization.PerChannelMinMaxObserver.with_args(
        dtype=torch.qint8, qscheme=torch.per_channel_symmetric, quant_min=-64, quant_max=63
    )
    model.qconfig = quantization.QConfig(quantization.MinMaxObserver, weights)
    quantization.prepare(model, inplace=True)(images)
    assert torch.backends.quantized.engine == engine
    return quantization.convert(model, inplace=True), images[:1]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_large"])
def test_torchvision(name, way, cpu_backend):
    model, x = classifier(name, torch.backends.quantized.engine)
    expect_close(run_whole(way, model, x), model(x), 0.1)


def test_torchvision_on_each_engine(engine, cpu_backend):
    model, x = classifier("resnet18", engine)
    expect_close(run_whole("lowered", model, x), model(x), 0.1)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        config = transformers.BertConfig(
            vocab_size=100,
            hidden_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            intermediate_size=128,
        )
        self.bert = transformers.BertModel(config)

    def forward(self, tokens, mask):
        return self.bert(tokens, attention_mask=mask)[0]


@pytest.mark.parametrize("way", ["traced", "frozen", "lowered"])
@pytest.mark.usefixtures("int8_products")
def test_dynamically_quantized_bert(way, backend):
    model = quantization.quantize_dynamic(Encoder().eval(), {nn.Linear})
    inputs = torch.randint(100, [2, 12]), (torch.arange(12) < torch.tensor([[12], [7]])).long()
    expect_close(run_whole(way, model, *inputs), model(*inputs), 1e-3)


def test_a_scripted_modules_parameters_are_live(backend):
    model = nn.Sequential(
        quantized.Quantize(0.05, 100, torch.quint8),
        quantized.Hardswish(0.031, 20),
        quantized.DeQuantize(),
    )
    script, x = torch_glow.jit.script(model), torch.randn(300)
    for _ in range(3):
        assert torch.equal(fused_whole(script, x), model(x))
        model[0].scale.mul_(0.77)
        model[1].zero_point.add_(9)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 50))
        self.leaky, self.last = nn.LeakyReLU(), nn.LayerNorm(50)

    def forward(self, x):
        y = torch.relu(self.conv(x) + x)
        return self.last(self.head(torch.cat([self.norm(y), self.leaky(x) * y.sigmoid()], 1)))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.usefixtures("int8_products")
def test_a_model_from_fx_graph_mode(way, backend):
    fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
    x = torch.randn(2, 4, 8, 8)
    model = fx.prepare_fx(Mixed().eval(), quantization.get_default_qconfig_mapping(), (x,))
    model(x)
    model = fx.convert_fx(model).eval()
    expect_close(run_whole(way, model, x), model(x), 0.02)


def test_a_lowered_model_takes_and_gives_quantized_tensors(backend):
    def codes(scale):
        return torch.quantize_per_tensor(torch.randn(2, 3, 8, 8), scale, 60, torch.quint8)

    model = nn.Sequential(nn.MaxPool2d(2), nn.ReLU(), nn.Flatten())
    lowered = torch_glow.lower(model, codes(0.02), backend)
    with compiled():
        for x in (codes(0.02), codes(0.07)):
            assert torch.equal(lowered(x), model(x))
