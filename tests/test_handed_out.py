"""What is done to a lowered module's attributes and weights shows in its next call."""

import io
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled
from tests.test_capture import captures

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
WRITES = {
    "counted": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data.mul_(2),
    "numpy": lambda weight: weight.detach().numpy().__imul__(2),
    "rebound": lambda weight: setattr(weight, "data", weight * 2),
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32)
        self.act, self.layer, self.scale = nn.LeakyReLU(0.1), nn.Linear(16, 64), 1.0
        self.eval()

    def forward(self, x):
        return self.layer(self.act(self.norm(self.conv(x)))) * self.scale

    @torch.jit.export
    def set_scale(self, scale: float):
        self.scale = scale

    @torch.jit.export
    def double_weights(self):
        self.conv.weight.data.mul_(2)
        self.layer.weight.mul_(2)

    @torch.jit.export
    def get_weight(self):
        return self.conv.weight

    @torch.jit.export
    def get_scale(self):
        return self.scale


FORMS = {
    "module": lambda model, x: model,
    "script": lambda model, x: torch_glow.jit.script(model),
    "trace": torch_glow.jit.trace,
    "program": lambda model, x: torch.export.export(model, (x,)),
}


def lowered(form, backend):
    """The model, and its lowered copy after enough calls for a shortcut."""
    model, x = Net(), torch.rand(1, 32, 16, 16)
    fast = torch_glow.lower(FORMS[form](model, x), x, backend)
    check(fast, model, x)
    return model, fast, x


def check(fast, model, x):
    with compiled():
        assert_close([fast(x), fast(x)], [model(x)] * 2, **CLOSE)


HANDLES = {
    "submodule": lambda model: [model.conv.weight, model.layer.weight, model.norm.running_var],
    "parameters": lambda model: list(model.parameters()),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("handle", HANDLES)
@pytest.mark.parametrize("form", FORMS)
def test_any_write_to_a_weight_shows(cpu_backend, form, handle, write):
    model, fast, x = lowered(form, cpu_backend)
    weights = HANDLES[handle](model) + HANDLES[handle](fast)
    for _ in range(2):
        for weight in weights:
            WRITES[write](weight)
        with compiled():
            for result in fast(x), fast(x):
                expected = model(x)
                assert (result - expected).norm() < 1e-5 * expected.norm()
    assert form != "module" or write == "rebound" or captures(fast) == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_replaced_weight_shows_and_is_saved(backend, form):
    model, fast, x = lowered(form, backend)
    model.layer.weight = fast.layer.weight = nn.Parameter(torch.rand(64, 16), False)
    check(fast, model, x)
    model.layer.weight.data.neg_()
    check(fast, model, x)
    torch_glow.jit.save(fast, file := io.BytesIO())
    check(torch_glow.jit.load(io.BytesIO(file.getvalue())), model, x)


METHODS = {
    "attribute": lambda model: model.set_scale(model.get_scale() + 1),
    "writes": lambda model: model.double_weights(),
    "result": lambda model: model.get_weight().data.mul_(2),
}


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("form", ["module", "script"])
def test_what_a_method_does_shows(cpu_backend, form, name):
    model, fast, x = lowered(form, cpu_backend)
    for _ in range(2):
        METHODS[name](model), METHODS[name](fast)
        check(fast, model, x)


@pytest.mark.parametrize("form", ["module", "script"])
def test_a_method_that_only_reads_leaves_the_code_as_it_is(backend, form):
    model, fast, x = lowered(form, backend)
    assert fast.get_scale() == 1
    check(fast, model, x)
    assert fast._runner.exposure.revision() == (0, 0)


class Tuned(Net):
    def sensitivity(self, x):
        before = self(x)
        self.conv.weight.data.mul_(2)
        return self(x) - before

    def widen(self):
        self.layer.weight.data = self.layer.weight.repeat(2, 1)
        self.layer.bias.data = self.layer.bias.repeat(2)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def adopt(self, weight):
        self.conv.weight = weight


def step(model):
    optimizer = model.optimizer()
    yield
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = torch.full_like(weight, 0.01)
    optimizer.step()
    yield


def adopt(model):
    model.adopt(weight := nn.Parameter(torch.full((32, 32, 3, 3), 0.01), False))
    yield
    weight.data.mul_(2)
    yield


@pytest.mark.parametrize("steps", [step, adopt, lambda model: [model.widen()]])
def test_a_method_may_pass_weights_on_or_take_others(cpu_backend, steps):
    model, x = Tuned(), torch.rand(1, 32, 16, 16)
    fast = torch_glow.lower(model, x, cpu_backend)
    for _ in zip(steps(model), steps(fast), strict=True):
        check(fast, model, x)


def test_a_method_may_write_between_its_calls(cpu_backend):
    model, x = Tuned(), torch.rand(1, 32, 16, 16)
    fast = torch_glow.lower(model, x, cpu_backend)
    with compiled():
        assert_close(fast.sensitivity(x), model.sensitivity(x), **CLOSE)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.fill = 0, float("nan")
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.calls += 1
        return self.total.add_(x) * self.calls

    @torch.jit.export
    def reset(self):
        self.calls = 0
        self.total.zero_()


def test_a_scripts_own_state_is_no_change(backend):
    x, revisions = torch.ones(2), []
    fast = torch_glow.lower(torch_glow.jit.script(Counting()), x, backend)
    for _ in range(3):
        fast.reset()
        assert [fast(x)[0].item() for _ in range(3)] == [1, 4, 9]
        revisions.append(fast._runner.exposure.revision())
    assert revisions[1] == revisions[2]


def test_the_attributes_of_a_scripts_submodule(backend):
    model, x = nn.Sequential(Net()), torch.rand(1, 32, 16, 16)
    fast = torch_glow.lower(torch_glow.jit.script(model), x, backend)
    check(fast, model, x)
    model[0].scale = getattr(fast, "0").scale = 3.0
    check(fast, model, x)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.options, self.scale = nn.Linear(64, 64), types.SimpleNamespace(shift=0), 1
        self.table = torch.zeros(2).numpy()
        self.halve = lambda: setattr(self, "scale", self.scale / 2)

    def forward(self, x):
        return self.layer(x) * self.scale + self.options.shift + float(self.table[0])


CHANGES = {
    "attribute": lambda model: setattr(model, "scale", model.scale + 1),
    "option": lambda model: setattr(model.options, "shift", model.options.shift + 1),
    "layer": lambda model: setattr(model, "layer", nn.Tanh()),
    "array": lambda model: model.table.__iadd__(1),
    "closure": lambda model: model.halve(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_an_attribute_shows(backend, name):
    model, x = Shifted(), torch.rand(8, 64)
    fast = torch_glow.lower(model, x, backend)
    for _ in range(3):
        CHANGES[name](model), CHANGES[name](fast)
        check(fast, model, x)


def test_a_change_to_what_was_handed_out_earlier(backend):
    fast, x = torch_glow.lower(Shifted(), torch.rand(64), backend), torch.rand(64)
    options = fast.options
    before = [fast(x), fast(x)][1]
    assert captures(fast) == 1
    options.shift = 1
    with compiled():
        assert_close(fast(x), before + 1)


def test_a_scripted_modules_attribute_cannot_be_set():
    fast = torch_glow.lower(torch_glow.jit.script(nn.Linear(2, 2)), torch.rand(2), "Interpreter")
    with pytest.raises(AttributeError, match="`bias` is compiled into"):
        fast.bias = None
