"""What is done to a lowered module's attributes and weights shows in its next call."""

import copy
import dataclasses
import io
import pickle
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled
from tests.test_capture import captures
from tests.test_to_glow import spec_for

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


@pytest.mark.parametrize("form", FORMS)
def test_the_state_dict_is_the_copys(cpu_backend, form):
    _, fast, x = lowered(form, cpu_backend)
    fast.load_state_dict((other := Net()).state_dict())
    with compiled():
        assert_close(fast(x), other(x), **CLOSE)
    assert_close(dict(fast.state_dict()), dict(other.state_dict()))
    for each in fast, other:
        each.state_dict()["layer.weight"].data.mul_(2)
    with compiled():
        assert_close(fast(x), other(x), **CLOSE)
    assert not nn.Sequential(fast).state_dict()


class Returning(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.eval()

    def forward(self, x):
        results = [self.second(self.first(x))]
        if x.size(0) > 1:
            results.append(self.first.weight.t()[1:])
        return results


class Unpacking(Returning):
    def forward(self, x):
        weight = self.first.weight if x.size(0) > 1 else None
        assert weight is not None
        pairs = [(x, x)]
        pairs.append((self.second(self.first(x)), weight))
        result, returned = pairs[x.dim() - 1]
        return [result, returned]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", [Returning, Unpacking])
@pytest.mark.parametrize("form", FORMS)
def test_a_write_to_a_returned_weight_shows(cpu_backend, form, kind):
    model, x = kind(), torch.rand(30, 64)
    fast = torch_glow.lower(FORMS[form](model, x), x, cpu_backend)
    for _ in range(3):
        with compiled():
            ours = fast(x)
        assert_close(ours, eager := model(x), **CLOSE)
        for results in ours, eager:
            results[1].data.mul_(2)


def test_a_returned_weight_is_live_in_other_captures(cpu_backend):
    model, one, many = Returning(), torch.rand(1, 64), torch.rand(30, 64)
    fast = torch_glow.lower(model, one, cpu_backend)
    for each in fast, model:
        each(one)
        each(many)[1].data.mul_(2)
    with compiled():
        assert_close(fast(one), model(one), **CLOSE)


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


@dataclasses.dataclass(slots=True)
class Slotted:
    shift: int = 0


class Shift:
    def __init__(self):
        self.shift = 0

    def __call__(self, x):
        return x + self.shift


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.options, self.scale = nn.Linear(64, 64), types.SimpleNamespace(shift=0), 1
        self.table = torch.zeros(2).numpy()
        self.slotted, self.shift, self.act = Slotted(), Shift(), nn.LeakyReLU(0.1)
        self.halve = lambda: setattr(self, "scale", self.scale / 2)

    def forward(self, x):
        x = self.act(self.layer(self.shift(x + self.slotted.shift)))
        return x * self.scale + self.options.shift + float(self.table[0])

    @property
    def activations(self):
        return [self.act]

    def as_array(self):
        return self.layer.weight.numpy()[1:]

    def negate_as_array(self):
        self.layer.weight.detach().numpy()[...] *= -1

    def in_a_box(self):
        return types.SimpleNamespace(weight=self.layer.weight)

    def encode(self, x):
        return self.layer(x)


def add_one(owner, name):
    setattr(owner, name, getattr(owner, name) + 1)


CHANGES = {
    "attribute": lambda model: add_one(model, "scale"),
    "option": lambda model: add_one(model.options, "shift"),
    "layer": lambda model: setattr(model, "layer", nn.Tanh()),
    "array": lambda model: model.table.__iadd__(1),
    "closure": lambda model: model.halve(),
    "weight_in_numpy": lambda model: model.negate_as_array(),
    "slots": lambda model: add_one(model.slotted, "shift"),
    "callable": lambda model: add_one(model.shift, "shift"),
    "listed": lambda model: add_one(model.activations[0], "negative_slope"),
    "array_result": lambda model: model.as_array().__imul__(-1),
    "boxed_result": lambda model: model.in_a_box().weight.data.neg_(),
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


def test_reading_what_is_computed_compiles_nothing(backend):
    model, x = parametrizations.weight_norm(nn.Linear(64, 64)), torch.rand(8, 64)
    fast = torch_glow.lower(model, x, backend)
    fast.zero_grad()
    for _ in range(2):
        assert_close(fast.weight, model.weight)
        check(fast, model, x)
    assert fast._runner.exposure.revision() == (0, 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_method_may_assign_what_every_call_assigns(backend, mode):
    model, x = Shifted(), torch.rand(8, 64)
    prune.l1_unstructured(model.layer, "weight", 0.5)
    fast = torch_glow.lower(model, x, backend)
    with mode():
        for _ in range(2):
            fast.encode(x)
            check(fast, model, x)
        assert captures(fast) == 1
        check(fast, model, x[None])


def test_a_layer_that_is_handed_out_may_be_pruned(backend):
    model, x = Shifted(), torch.rand(8, 64)
    fast = torch_glow.lower(model, x, backend)
    for step in lambda *named: prune.l1_unstructured(*named, 0.5), prune.remove:
        step(model.layer, "weight"), step(fast.layer, "weight")
        check(fast, model, x)


def test_a_capture_is_no_change_to_another_thread(backend):
    class Pausing(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Tanh()
            self.inner.is_busy = False

        def forward(self, x):
            self.inner.is_busy = True
            while others:
                (other := others.pop()).start()
                other.join(0.2)
            self.inner.is_busy = False
            return self.inner(x)

    others, x = [], torch.rand(3)
    fast = torch_glow.lower(Pausing(), x, backend)
    assert not fast.inner.is_busy
    others.append(thread := threading.Thread(target=fast._runner.exposure.revision))
    fast(x[None])
    thread.join()
    assert fast._runner.exposure.revision() == (0, 0)


def test_a_method_may_make_state_in_inference_mode(backend):
    class Summing(Counting):
        def forward(self, x):
            return self.total.add_(x) * 1

        def reset(self):
            self.total = torch.zeros(2)

    x, totals = torch.ones(2), []
    fast = torch_glow.lower(Summing(), x, backend)
    with torch.inference_mode():
        for _ in range(3):
            fast.reset()
            assert [fast(x)[0].item() for _ in range(2)] == [1, 2]
            totals.append(weakref.ref(fast._runner.source.total))
    assert totals[0]() is None


def test_a_method_may_rebind_a_live_weight(cpu_backend):
    class Rebinding(Shifted):
        def forward(self, x):
            return x @ self.layer.weight.data

        def step(self, x):
            self.layer.weight.data = self.layer.weight * 2
            return self(x)

    model, x = Rebinding(), torch.rand(8, 64)
    fast = torch_glow.lower(model, x, cpu_backend)
    for _ in range(3):
        assert_close(fast.step(x), model.step(x), **CLOSE)
        check(fast, model, x)


def test_what_was_handed_out_is_converted_with_the_rest(cpu_backend):
    model, fast, x = lowered("module", cpu_backend)
    layer = fast.layer
    check(fast.double(), model.double(), x.double())
    layer.weight.data.neg_(), model.layer.weight.neg_()
    check(fast, model, x.double())
    assert len(fast._runner.exposure.live()) == 2


@pytest.mark.filterwarnings("ignore:.*quantiz.*deprecated")
@pytest.mark.parametrize("form", ["module", "script"])
def test_the_bias_of_a_quantized_layer(cpu_backend, form):
    x = torch.rand(8, 64)
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 64)))
    fast = torch_glow.lower(FORMS[form](model, x), x, cpu_backend)
    before = fast(x)
    getattr(fast, "0")._packed_params._packed_params.bias().data.add_(1)
    assert_close(fast(x), before + 1)


class Options:
    def __init__(self):
        self.scale, self.weight = 1.0, torch.ones(64, 64)


class Nesting(nn.Module):
    def __init__(self):
        super().__init__()
        self.options, self.table = Options(), ({"scales": [1.0]}, 0)

    def forward(self, x):
        return x @ self.options.weight * self.options.scale * self.table[0]["scales"][0]

    @torch.jit.export
    def change(self, what: int):
        if what == 0:
            self.options.scale += 1
        elif what == 1:
            self.options.weight.mul_(2)
        else:
            self.table[0]["scales"][0] += 1


def test_a_scripts_objects_and_nested_containers(backend):
    model, x = Nesting(), torch.rand(8, 64)
    fast = torch_glow.lower(torch_glow.jit.script(copy.deepcopy(model)), x, backend)
    for what in range(3):
        check(fast, model, x)
        model.change(what), fast.change(what)
    check(fast, model, x)


class Streaming(Counting):
    def __init__(self):
        super().__init__()
        self.last, self.rounds = torch.zeros(2), 0

    def forward(self, x):
        self.calls += 1
        if self.calls % 2 == 0:
            self.rounds += 1
        self.last = self.last + x
        return self.last * self.rounds


def test_a_scripts_state_may_be_read_and_may_change_seldom(backend):
    model, x = Streaming(), torch.ones(2)
    fast = torch_glow.lower(torch_glow.jit.script(Streaming()), x, backend)
    fast.reset()
    fast(x), model(x)
    revision = fast._runner.exposure.revision()
    for _ in range(5):
        assert_close([fast.last, fast(x)], [model.last, model(x)])
    assert fast._runner.exposure.revision() == revision


@pytest.mark.parametrize("form", ["module", "script"])
def test_a_write_reaches_every_group_of_settings(cpu_backend, form):
    model, x = Net(), torch.rand(1, 32, 16, 16)
    spec = spec_for("CPU", x)
    spec.get_compilation_groups()[0].get_settings().set_num_devices_to_use(2)
    fast = torch_glow.to_glow(FORMS[form](model, x), spec)
    for write in torch.Tensor.neg_, torch.Tensor.abs_:
        write(model.layer.weight), write(fast.layer.weight.data)
        check(pickle.loads(pickle.dumps(fast)), model, x)
        check(fast, model, x)
