"""What a captured model reads or does past its arguments and the tracer is followed or refused."""

import collections
import contextlib
import copy
import functools
import gc
import importlib
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled
from tests.test_capture import Function, Stateful, captures
from tests.test_handed_out import WRITES, Shift, Slotted
from torch_glow._rehearsal import Draws

SCALE = 2.0
OPTIONS = types.SimpleNamespace(shift=1, steps=0)
TABLE = {"power": 2}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def read_globals(x):
    return (x * SCALE + OPTIONS.shift) ** TABLE["power"]


def test_globals_are_guarded(backend, monkeypatch):
    x = torch.rand(3)
    fast = torch_glow.lower(Function(read_globals), x, backend)
    for change in (
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: monkeypatch.setattr(OPTIONS, "shift", 4),
        lambda: monkeypatch.setitem(TABLE, "power", 3),
        lambda: monkeypatch.setattr(OPTIONS, "steps", 7),
        monkeypatch.undo,
    ):
        change()
        with compiled():
            assert_close([fast(x), fast(x)], [read_globals(x)] * 2)
    assert captures(fast) == 4


def test_closures_are_guarded(backend):
    layer, offset, factor, x = nn.Linear(64, 64), torch.zeros(64), 1, torch.rand(8, 64)
    model = Function(lambda x: sum(layer(x) * factor for _ in range(2)) + offset)
    fast = torch_glow.lower(model, x, backend)
    for step in range(4):
        factor += step == 1
        if step > 1:
            (layer.weight if step == 2 else offset).add_(0.5)
        with compiled():
            assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert captures(fast) == 2


READS = {
    "itself": lambda weight: lambda x: x @ weight,
    "data": lambda weight: lambda x: x @ weight.data,
    "view": lambda weight: lambda x: x @ weight.detach().t(),
    "branch": lambda weight: lambda x: x @ weight if weight.sum() < 3000 else -x,
}


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("read", READS)
def test_any_write_to_an_outside_tensor_shows(cpu_backend, read, write, needs_gradient):
    weight, x = torch.rand(64, 64, requires_grad=needs_gradient), torch.rand(8, 64)
    function = READS[read](weight)
    fast = torch_glow.lower(Function(function), x, cpu_backend)
    for _ in range(2):
        with compiled():
            assert_close([fast(x), fast(x)], [function(x)] * 2)
        WRITES[write](weight)


def test_an_outside_tensor_that_counts_no_writes(backend):
    with torch.inference_mode():
        offset, x = torch.zeros(3), torch.rand(3)
        fast = torch_glow.lower(Function(lambda x: x + offset), x, backend)
        offset.add_(1)
        with compiled():
            assert_close(fast(x), x + 1)


def test_a_sparse_tensor_must_be_the_models_own(backend):
    links, x = torch.rand(3, 3).to_sparse(), torch.rand(3, 3)
    with pytest.raises(RuntimeError, match="sparse tensor that is neither"):
        torch_glow.lower(Function(lambda x: links @ x), x, backend)
    model = Stateful(lambda self, x: (self.links @ x).relu())
    model.register_buffer("links", links)
    assert_close(torch_glow.lower(model, x, backend)(x), model(x))


@pytest.mark.parametrize(
    "make",
    [
        numpy.ones,
        lambda n: numpy.ones(2 * n)[::2],
        lambda n: collections.deque([1] * n),
        lambda n: bytearray([1] * n),
    ],
)
def test_the_elements_of_an_outside_array_are_guarded(backend, make):
    factors, x = make(2), torch.rand(3)
    fast = torch_glow.lower(Function(lambda x: x * float(factors[1])), x, backend)
    for factor in (1, 1, 3, 3):
        factors[1] = factor
        with compiled():
            assert_close(fast(x), x * factor)
    assert captures(fast) == 2


def test_class_attributes_are_guarded(backend):
    class Options:
        shift, power, unread = 0, 1, 0

    class Base(nn.Module):
        scale = 1

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.options, self.kind = Options(), Options

        def forward(self, x):
            return (x * self.scale + self.options.shift) ** getattr(self.kind, "power", 1)

    model, x = Model(), torch.rand(3)
    fast = torch_glow.lower(model, x, backend)
    changes = [(Base, "scale"), (Model, "scale"), *((Options, n) for n in vars(Options))]
    for value, (kind, name) in enumerate([c for c in changes if c[1][0] != "_"], 2):
        setattr(kind, name, value)
        with compiled():
            assert_close([fast(x), fast(x)], [model(x)] * 2)
    assert captures(fast) == 5


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Imports source text as a package's."""

    def imported(name, text):
        (folder := tmp_path / "site-packages").mkdir()
        (folder / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.delitem(sys.modules, name, raising=False)
        return importlib.import_module(name)

    return imported


def test_the_globals_of_an_installed_package_are_guarded(backend, install):
    scaling = install("scaling", "A = B = 1\nC = {0: 1}\ndef scale(x): return x * A - C[0]\n")
    x = torch.rand(3)
    model = Function(lambda x: scaling.scale(x) + scaling.B)
    fast = torch_glow.lower(model, x, backend)
    for table, key in (vars(scaling), "A"), (vars(scaling), "B"), (scaling.C, 0), (scaling.C, 1):
        table[key] = 3
        with compiled():
            assert_close([fast(x), fast(x)], [model(x)] * 2)
    assert captures(fast) == 4


def test_an_installed_package_may_test_a_count_of_its_own(backend, install):
    ticking = install("ticking", "N = 0\ndef tick():\n global N\n N += 1\n return N % 100\n")
    x = torch.rand(3)
    fast = torch_glow.lower(Function(lambda x: (ticking.tick(), x + 1)[1]), x, backend)
    ticking.tick()
    with compiled():
        assert_close(fast(x), x + 1)
    assert captures(fast) == 1


@pytest.mark.parametrize("kind", [Shift, Slotted])
def test_an_outside_object_of_any_kind_is_guarded(backend, kind):
    options, x = kind(), torch.rand(3)
    fast = torch_glow.lower(Function(lambda x: x + [options][0].shift), x, backend)
    options.shift = 1
    with compiled():
        assert_close(fast(x), x + 1)


@pytest.mark.parametrize("way", ["module", "method", "tensor"])
def test_outside_weights_that_need_gradients_serve_all_sizes(backend, way):
    layer = nn.Linear(4, 4)
    weight, method = layer.weight, layer.forward
    functions = {"module": lambda x: layer(x), "method": lambda x: method(x)}
    model = Function(functions.get(way, lambda x: x @ weight))
    model = nn.Sequential(model, Function(lambda x: x.view(x.size(0), -1)))
    fast, x = torch_glow.lower(model, torch.rand(3, 4), backend), torch.rand(5, 4)
    with compiled():
        assert_close(fast(x), model(x))
    assert captures(fast) == 1 and weight.requires_grad


def test_a_list_that_a_hook_fills_is_no_guard(backend):
    model, seen, x = nn.Tanh(), [], torch.rand(3)
    model.register_forward_hook(lambda module, args, y: seen.append(y))
    fast = torch_glow.lower(model, x, backend)
    seen.clear()
    with compiled():
        assert_close(fast(x), x.tanh())
    assert captures(fast) == 1


CLOSURES = {
    "lambda": lambda model: lambda x: model.layer(x),
    "default": lambda model: lambda x, layer=model.layer: layer(x),
    "list": lambda model: (lambda layers: lambda x: layers[0](x))([model.layer]),
    "decorated": lambda model: torch.no_grad()(torch.no_grad()(model.layer.forward)),
    "partial": lambda model: functools.partial(lambda x, n: model.layer(x), n=1),
}


@pytest.mark.parametrize("name", CLOSURES)
def test_a_function_that_closes_over_the_model_is_copied_with_it(backend, name):
    model, x = Function(None), torch.rand(3, 4)
    model.layer = nn.Linear(4, 4)
    model.function = CLOSURES[name](model)
    fast, expected = torch_glow.lower(model, x, backend), model(x)
    model.layer.weight.add_(1)
    with compiled():
        assert_close([fast(x), fast(x[None])[0]], [expected] * 2)
    layer = weakref.ref(model.layer)
    del model
    gc.collect()
    assert layer() is None


def test_the_attributes_of_an_argument_are_guarded(backend):
    layer, x = nn.LeakyReLU(0.1), -torch.rand(3)
    fast = torch_glow.lower(Function(lambda x, f: f(x)), (x, layer), backend)
    layer.negative_slope = 0.5
    with compiled():
        assert_close(fast(x, layer), layer(x))


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("first", [Marked, torch.Tensor])
def test_a_tensors_class_is_guarded_and_kept(backend, first):
    model, x = Function(lambda x: x * 2 if isinstance(x, Marked) else x * 3), torch.rand(3)
    fast = torch_glow.lower(model, x.as_subclass(first), backend)
    for kind in (Marked, torch.Tensor) * 2:
        with compiled():
            result = fast(x.as_subclass(kind))
        assert type(result) is kind
        assert_close(result, model(x.as_subclass(kind)))


def test_whether_an_input_is_a_parameter_is_guarded(backend):
    model, x = Function(lambda x: x * 2 if isinstance(x, nn.Parameter) else x * 3), torch.rand(3)
    fast = torch_glow.lower(model, nn.Parameter(x), backend)
    for given in (nn.Parameter(x), x, x, nn.Parameter(x)) * 2:
        with compiled():
            assert_close(fast(given), model(given))


@pytest.mark.parametrize("unread", [lambda x: torch.rand(5) + 1, nn.functional.dropout])
def test_a_draw_that_nobody_reads_still_moves_the_generator(backend, unread):
    model, x = Function(lambda x: (unread(x), x + torch.rand(3))[1]), torch.ones(3)
    results = []
    for each in torch_glow.lower(model, x, backend), model:
        torch.manual_seed(1)
        results.append([each(x), each(x)])
    assert_close(*results)


WRITES_INSIDE = {
    "whole": lambda x: x.add_(1),
    "row": lambda x: x[1].mul_(2),
    "copy": lambda x: x[0].copy_(x[0] + 1),
    "out": lambda x: torch.add(x, 1, out=x),
    "own": lambda x: x.clone().add_(1),
    "nested": lambda x: in_function(lambda y: y.add_(1))(x),
    "foreach": lambda x: torch._foreach_add_([x], 1)[0],
    "other_strides": lambda x: x.t().contiguous().add_(1),
    "other_shapes": lambda x: x.add_(1) if len(x) > 2 else x,
    "other_data": lambda x: x.add_(1) if x.sum() > 10 else x,
    "statistics": lambda x: nn.functional.batch_norm(torch.eye(3), x[0], x[1], training=True),
    "draw": lambda x: x + torch.rand_like(x),
    "unchanged": lambda x: nn.functional.dropout(x.contiguous().float(), training=False).add_(1),
}


def in_function(body):
    class Inside(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *arguments):
            return body(*arguments).sum()

    return Inside.apply


@pytest.mark.parametrize("name", WRITES_INSIDE)
@pytest.mark.parametrize("branches", [False, True])
def test_an_autograd_function_writes_once(backend, name, branches):
    write = in_function(WRITES_INSIDE[name])
    model = Function(lambda x: write(x) + (x.cos() if branches and len(x) > 2 else x.sin()))
    fast = torch_glow.lower(model, torch.ones(2, 3), backend)
    for x in torch.ones(2, 3), torch.ones(3, 2).t(), torch.ones(4, 3):
        results = []
        for each in fast, model:
            torch.manual_seed(1)
            own = x.clone()
            results.append([each(own), each(own), own, torch.rand(1)])
        assert_close(*results)


class Leaving(nn.Module):
    """Its autograd.Function leaves a number for `forward` to find."""

    class Leave(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, leave):
            leave(x.clone().mul_(2).sum().item())
            return x + 1

    def __init__(self, way):
        super().__init__()
        self.way, self.number = way, 0.0

    def take(self, number):
        self.number = number

    def forward(self, x):
        found, number = [], 0.0

        def assign(value):
            nonlocal number
            number = value

        ways = {"attribute": self.take, "list": found.append, "variable": assign}
        return self.Leave.apply(x, ways[self.way]) * (self.number + sum(found) + number)


@pytest.mark.parametrize("way", ["attribute", "list", "variable"])
def test_a_number_that_an_autograd_function_leaves_is_guarded(backend, way):
    model = Leaving(way)
    fast = torch_glow.lower(model, torch.ones(3), backend)
    for x in torch.ones(3), torch.rand(3), torch.ones(3):
        with compiled():
            assert_close(fast(x), model(x))


def tagging(ctx, x):
    result = x + 1
    result.number = x.sum().item()
    return result


def noting(ctx, x):
    NOTES[:] = [x.sum().item()]
    return x + 1


NOTES = []
LEAVING = {
    "tag": tagging,
    "global": noting,
    "no_grad": torch.no_grad()(noting),
    "autocast": torch.amp.custom_fwd(noting, device_type="cpu"),
}


@pytest.mark.parametrize("way", LEAVING)
def test_a_tag_or_a_global_that_an_autograd_function_leaves_is_guarded(backend, way):
    leave = type("Leave", (torch.autograd.Function,), {"forward": staticmethod(LEAVING[way])})
    model = Function(lambda x: (y := leave.apply(x)) * (y.number if way == "tag" else NOTES.pop()))
    fast = torch_glow.lower(model, torch.ones(3), backend)
    for x in torch.ones(3), torch.rand(3), torch.ones(3):
        with compiled():
            assert_close(fast(x), model(x))


PURE = in_function(torch.sin)
LATE_READS = {
    "write": lambda x: x.add_(1) * int(x.size(0)),
    "draw": lambda x: (y := torch.rand_like(x)) * len(y),
    "call": lambda x: x * PURE(x).item(),
}


@pytest.mark.parametrize("name", LATE_READS)
def test_what_an_autograd_function_reads_late_is_guarded(backend, name):
    def model(x):
        sizes = []

        def body(y):
            result = LATE_READS[name](y)
            sizes.append(len(result))
            return result

        return in_function(body)(x) * sizes[0]

    fast = torch_glow.lower(Function(model), torch.ones(3), backend)
    for x in torch.ones(3), torch.rand(4), torch.rand(3):
        results = []
        for each in fast, model:
            torch.manual_seed(1)
            with compiled() if each is fast else contextlib.nullcontext():
                results.append([each(own := x.clone()), own, torch.rand(1)])
        assert_close(*results)


class CountingNegatives(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        count = in_function(lambda y, total: total.add_(1) * y if y.sum() < 0 else y)
        return count(x, self.count) + self.count + (x.cos() if x[0] > 0 else x.sin())


def test_an_autograd_function_writes_a_buffer_once_for_other_data(backend):
    model = CountingNegatives()
    fast = torch_glow.lower(model, torch.ones(3), backend)
    for x in [1.0, 1, 1], [-1.0, -1, -1], [1.0, -3, -1], [1.0, 1, 1], [-1.0, 3, 1]:
        assert_close(fast(torch.tensor(x)), model(torch.tensor(x)))


def test_an_autograd_function_that_reaches_no_state_reads_any_elements(backend):
    class InNumPy(torch.autograd.Function):
        SHIFT = 1

        @staticmethod
        @torch.no_grad()
        def forward(ctx, x):
            ctx.first = x[0].item()
            return torch.from_numpy(numpy.sin(x.numpy() + InNumPy.SHIFT)) * PURE(x)

    model = Function(lambda x: InNumPy.apply(x) * x)
    fast = torch_glow.lower(model, torch.ones(3), backend)
    for x in torch.rand(3), torch.rand(4):
        with compiled():
            assert_close(fast(x), model(x))
    assert captures(fast) == 1


def handing_on(x, change):
    kept = []
    return in_function(lambda y: kept.append(y * 2) or change(y))(x) + kept[0]


def test_an_autograd_function_may_hand_on_a_tensor(backend):
    model = Function(lambda x: handing_on(x, torch.sin))
    fast, x = torch_glow.lower(model, torch.ones(3), backend), torch.rand(3)
    with compiled():
        assert_close(fast(x), model(x))


class GivingNumber(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1, 0.5


UNFOLLOWED_FUNCTIONS = {
    "other than tensors": lambda x: GivingNumber.apply(x)[0],
    "does not return": lambda x: handing_on(x, torch.sin_),
    "after it has written": lambda x: in_function(lambda y, _: y * y.add_(1)[0].item())(x, TABLE),
    "in a list": lambda x: in_function(lambda items, y: items[0] * y)([x], x),
    "not among its arguments": lambda x: in_function(lambda y: x * y)(x + 1),
}


@pytest.mark.parametrize("reason", UNFOLLOWED_FUNCTIONS)
def test_tensors_that_pass_by_an_autograd_function_are_refused(reason):
    with pytest.raises(RuntimeError, match=reason):
        torch_glow.lower(Function(UNFOLLOWED_FUNCTIONS[reason]), torch.ones(3), "Interpreter")


def scale_if_number(x):
    rows = x.size(0)
    return x * 2 if isinstance(rows, int) and rows > 3 else x


GUARDED = {
    "isinstance": scale_if_number,
    "isinstance_of_a_call": lambda x: x * 2 if isinstance(x.size(0), int) and len(x) > 3 else x,
    "storage": lambda x: x * x.untyped_storage().size(),
    "deepcopy": lambda x: copy.deepcopy(x) + 1,
    "map": lambda x: x * next(map(torch.Tensor.tolist, x))[0],
}


@pytest.mark.parametrize("name", GUARDED)
def test_reads_that_give_no_sign_are_guarded(name):
    function = GUARDED[name]
    fast = torch_glow.lower(Function(function), torch.rand(3, 4), "Interpreter")
    for x in (torch.rand(3, 4), torch.rand(5, 4)):
        assert_close(fast(x), function(x))


def seed(x):
    torch.manual_seed(0)
    return x + torch.rand(2)


def write_through_numpy(x):
    y = x.clone()
    y.numpy()[0] = 0
    return y


def assign_data(x):
    y = x.clone()
    y.data = y.data.clamp(max=5)
    return y


def use_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.mul, x, 2).result() + x


TOTAL = torch.zeros(2)
REFUSED = {
    "seed": (seed, "seeds a random generator"),
    "own_generator": (
        lambda x: x + torch.rand(2, generator=torch.Generator().manual_seed(0)),
        "seeds a random generator",
    ),
    "numpy": (write_through_numpy, "through NumPy"),
    "data": (assign_data, "gives a tensor other memory"),
    "thread": (use_a_thread, "tracer cannot follow"),
    "dlpack": (
        lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x + 1)) + x,
        "tracer cannot follow",
    ),
    "outside_write": (lambda x: (TOTAL.add_(1), x + 1)[1], "neither its own nor an argument"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_tracer_would_miss_is_refused(name):
    function, cause = REFUSED[name]
    with pytest.raises(RuntimeError, match=cause):
        torch_glow.lower(Function(function), torch.ones(2), "Interpreter")


def test_a_count_of_calls_may_be_kept_but_not_tested(backend):
    def count(self, x):
        self.calls += 1
        return x + 1

    def warm_up(self, x):
        self.calls += 1
        return x + 1 if self.calls < 10 else x

    x = torch.ones(2)
    fast = torch_glow.lower(Stateful(count), x, backend)
    with compiled():
        assert_close(fast(x), x + 1)
    assert type(fast.calls) is int
    with pytest.raises(RuntimeError, match="counts its calls"):
        torch_glow.lower(Stateful(warm_up), x, backend)


def test_draws_are_undone_on_every_device(monkeypatch):
    stand_in = torch.Generator()
    monkeypatch.setattr(torch.cuda, "default_generators", (stand_in,))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    draws, first = Draws(), torch.rand(3, generator=stand_in)
    assert draws.used() == [stand_in]
    draws.undo()
    assert torch.equal(torch.rand(3, generator=stand_in), first)


class Packed(torch.Tensor):
    """A weight with one operator, as quantization libraries make them."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Packed(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        if function is torch.ops.aten.mm.default:
            return args[0] @ args[1].inner
        if function.overloadpacket in (torch.ops.aten.clone, torch.ops.aten.detach):
            return Packed(function(args[0].inner))
        raise NotImplementedError(function)


def test_a_weight_may_be_of_a_class_that_cannot_be_compared(backend):
    model, x = Stateful(lambda self, x: x.mm(self.weight).relu()), torch.rand(3, 4)
    model.weight = Packed(torch.rand(4, 4))
    assert_close(torch_glow.lower(model, x, backend)(x), model(x))
