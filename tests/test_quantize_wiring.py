"""Models that are wired in ways that `quantize` must notice before it moves or folds anything."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch_glow
from tests.int8_models import convolution, distance, integer_products

quantize = partial(torch_glow.quantize, progress=False)
LOUD = torch.tensor([1.0] * 15 + [300]).view(16, 1, 1)


class Net(nn.Module):
    def __init__(self, wiring, **modules):
        super().__init__()
        self.conv, self.norm = convolution(16, 16)
        self.wiring, self.steps = wiring, [self.conv, self.norm]
        self.relu, self.pool = nn.ReLU(inplace=True), nn.MaxPool2d(2)
        for name, module in modules.items():
            setattr(self, name, module)
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.wiring(self, x)


def images():
    return torch.randn(8, 16, 8, 8)


def stashing(m, x):
    m.features = m.conv(x)
    return m.norm(m.features)


ESCAPES = {
    "in an object": (lambda m, x: SimpleNamespace(y=(y := m.conv(x)), z=m.norm(y)), "y"),
    "in an attribute": (stashing, "features"),
}


@pytest.mark.parametrize("name", ESCAPES)
def test_a_result_that_outlives_the_call_is_not_normalized(name):
    wiring, attribute = ESCAPES[name]
    model, x = Net(wiring), images()
    ours, exact = (
        getattr(m(x), attribute, vars(m).get(attribute)) for m in (quantize(model, [x]), model)
    )
    assert distance(ours, exact) < 0.03


def test_a_reader_in_torchscript_keeps_a_norm_from_folding():
    tanh = torch_glow.jit.script(nn.Tanh())
    model, x = Net(lambda m, x: m.norm(y := m.conv(x)) + m.tanh(y), tanh=tanh), images()
    assert distance(quantize(model, [x])(x), model(x)) < 0.03


def test_a_write_in_inference_mode_keeps_a_norm_from_folding():
    model, x = Net(torch.inference_mode()(lambda m, x: m.norm(m.conv(x).relu_()))), images()
    assert distance(quantize(model, [x])(x), model(x)) < 0.03


def test_a_folded_norm_is_gone_from_wherever_it_is_held_and_keeps_its_settings():
    model, x = Net(lambda m, x: m.steps[1](m.steps[0](x)) / m.norm.num_features), images()
    q = quantize(model, [x])
    assert type(q.norm) is nn.Identity and not q.norm.state_dict()
    assert distance(q(x), model(x)) < 0.03


HOOKS = {"pool": lambda m, args, y: y - 300, "conv": lambda m, args, y: y + args[0]}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_is_a_reader_of_its_own(name):
    model, x = Net(lambda m, x: m.conv(m.pool(x))), images() * LOUD
    model.conv.weight /= LOUD
    getattr(model, name).register_forward_hook(HOOKS[name])
    assert distance(quantize(model, [x])(x), model(x)) < 0.03


def test_smoothing_does_not_come_before_a_pool_over_channels():
    model = Net(lambda m, x: m.conv(m.pool(x)), pool=nn.MaxPool3d((2, 1, 1)))
    model.conv.weight /= LOUD
    x = (images() * LOUD).repeat_interleave(2, 1)
    assert distance(quantize(model, [x])(x), model(x)) < 0.03


def test_a_residual_connection_keeps_a_channel_that_the_layer_ignores():
    model, x = Net(lambda m, x: m.conv(y := m.relu(x * 1)) + y), images()
    model.conv.weight[:, 3] = 0
    x[:, 3] *= 5
    assert distance(quantize(model, [x])(x), model(x)) < 0.03


def dropping_the_result(m, x):
    y = x * 2
    m.relu(y)
    return m.conv(y) + y


def pooled(pool, conv):
    return Net(lambda m, x: m.conv(m.pool(x)), pool=pool, conv=conv)


def padded(mode):
    return pooled(nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, padding=(1, 2), padding_mode=mode))


IN_INTEGERS = {
    "an in-place result is dropped": lambda: Net(dropping_the_result),
    "a pool is called by keyword": lambda: Net(lambda m, x: m.conv(m.pool(input=x))),
    "a dilated pool": lambda: pooled(nn.MaxPool2d(3, 2, 1, 2), nn.Conv2d(16, 16, 1)),
    "a pool of one axis": lambda: nn.Sequential(
        nn.Flatten(2), nn.MaxPool1d(3, 2, 1), nn.Conv1d(16, 16, 3)
    ),
    **{mode: partial(padded, mode) for mode in ("reflect", "replicate", "circular")},
}


@pytest.mark.parametrize("name", IN_INTEGERS)
def test_a_layer_that_is_reported_as_int8_runs_in_integers(cpu_backend, name):
    model, x = IN_INTEGERS[name](), images()
    q = quantize(model, [x])
    assert [layer.precision for layer in q.quantization_report.layers] == ["int8"]
    fast = torch_glow.lower(q, x)
    assert distance(fast(x), model(x)) < 0.03 and integer_products(fast, x) == 1


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_layer_whose_weights_are_not_parameters_stays_in_float(name):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), images()
    model[0].register_buffer(name, model[0]._parameters.pop(name).detach())
    q = quantize(model, [x])
    assert q.quantization_report.layers[0].note == f"its {name} is not a parameter"
    assert distance(q(x), model(x)) < 0.03


def test_a_model_whose_train_returns_nothing():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)

    assert not quantize(Frozen(nn.Linear(8, 8)), [images()]).training


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, 1)

    def forward(self, x, y):
        return torch.relu(self.conv(x) + y)


class SkippingAJoin(nn.Module):
    def __init__(self):
        super().__init__()
        self.join, self.conv = Joining(), nn.Conv2d(16, 16, 1)

    def forward(self, x):
        x = self.join(x, x)
        return x + self.conv(x)


def test_a_block_with_two_arguments_can_still_be_scripted(cpu_backend):
    x = torch.randn(4, 16, 6, 6)
    q = quantize(SkippingAJoin().eval(), [x])
    torch.testing.assert_close(torch_glow.jit.script(q)(x), q(x))
    assert integer_products(torch_glow.lower(q, x), x) == 2
