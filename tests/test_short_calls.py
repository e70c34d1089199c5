"""Calls that skip PyTorch's wrappers or our own Python must behave as the long way does."""

import collections
import contextlib
import dataclasses
import itertools
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_glow
from tests.observing import compiled, counting, falling_back
from tests.ways_in import WAYS, Function
from torch_glow._explain import observe

Pair = collections.namedtuple("Pair", ["first", "second"])
MODES = {"no_grad": torch.no_grad, "grad": torch.enable_grad, "inference": torch.inference_mode}


@contextlib.contextmanager
def never_entering(file):
    """Asserts that no Python code of that file runs."""
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        yield
    finally:
        sys.setprofile(None)
    assert __file__ in files
    assert not [name for name in files if name.endswith(file)]


def lowered(function, *args):
    return torch_glow.lower(Function(function), args, torch_glow.getGlowBackendName())


def glow(function, **options):
    return torch.compile(function, backend="glow", **options)


def views(x, y):
    return x[1], x.t()[1:], x.view(-1), x, (x + y)[2]


def views_of_a_written_input(x, y):
    x[1] = y
    return x[1], x[:, 1:], x


def whole_write(x, y):
    return (x.mul_(y),)


def write_between_groups(x, y):
    x[0] = y * 2
    x[2] = torch.special.i0e(x[0])
    return x[2], x.sum(0)


def description(tensor, inputs):
    """All that tells a view from a copy."""
    owner = [tensor.untyped_storage().data_ptr() == x.untyped_storage().data_ptr() for x in inputs]
    same = [tensor is x for x in inputs]
    made = tensor._is_view() and torch._C._autograd._get_creation_meta(tensor)
    layout = tensor.stride(), tensor.storage_offset()
    return owner, same, made, layout, tensor.requires_grad, tensor.is_inference()


@pytest.mark.parametrize(
    ("function", "way", "mode"),
    [
        *itertools.product([views, whole_write], ["pass", "compile"], MODES),
        *itertools.product([views_of_a_written_input, write_between_groups], ["compile"], MODES),
        *itertools.product([views_of_a_written_input], ["pass"], ["no_grad", "inference"]),
    ],
)
def test_views_and_versions_are_eagers(backend, fresh_dynamo, function, way, mode):
    fast = WAYS[way](Function(function), torch.randn(3, 4), torch.randn(4))
    for call, skipped in enumerate((0, 0, 8)):
        with MODES[mode]():
            whole, y = torch.randn(20), torch.randn(4)
            ours, theirs = ((whole.clone()[skipped:][:12].view(3, 4), y.clone()) for _ in range(2))
            wrappers = never_entering("runtime_wrappers.py") if call else contextlib.nullcontext()
            with compiled(), wrappers:
                actual = fast(*ours)
            expected = function(*theirs)
        assert_close((actual, ours), (expected, theirs))
        assert [description(x, ours) for x in actual] == [description(x, theirs) for x in expected]
        if mode != "inference":
            assert [x._version > 0 for x in ours] == [x._version > 0 for x in theirs]
            assert actual[0]._version == ours[0]._version


@pytest.mark.parametrize("way", ["pass", "compile"])
def test_a_view_takes_part_in_autograd_afterwards(backend, fresh_dynamo, way):
    x, weight = torch.zeros(3, 4), torch.ones(4, requires_grad=True)
    fast = WAYS[way](Function(lambda x: x.t()[:, 1]), x)
    with compiled():
        fast(x).add_(weight * 2)
    (x * torch.arange(3.0)[:, None]).sum().backward()
    assert_close(weight.grad, torch.full((4,), 2.0))


@pytest.mark.parametrize("way", ["lower", "compile"])
def test_a_write_spoils_what_autograd_saved(backend, fresh_dynamo, way):
    x, y, weight = torch.ones(3, 4), torch.ones(4), torch.ones(4, requires_grad=True)
    fast = WAYS[way](Function(views_of_a_written_input), x, y)
    fast(x, y)
    loss = (x * weight).sum()
    with compiled():
        fast(x, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", ["no_grad", "grad"])
def test_compile_with_an_input_that_needs_a_gradient(backend, fresh_dynamo, mode):
    def function(weight, x):
        with torch.no_grad():
            weight[0] = x[0] * 2
        return weight.detach()[1], x[1], x + weight.detach()

    ours, theirs = ((nn.Parameter(torch.ones(3, 4)), torch.ones(3, 4)) for _ in range(2))
    with MODES[mode]():
        with compiled():
            actual = glow(function)(*ours)
        expected = function(*theirs)
    assert_close((actual, ours), (expected, theirs))
    assert not any(x.requires_grad for x in actual) and ours[0].grad_fn is None


@torch.no_grad()
def test_a_graph_with_nothing_to_fuse_runs_as_it_came(backend, fresh_dynamo):
    def function(x):
        return torch.fft.rfft(x).abs()

    fast, x = glow(function), torch.randn(8)
    fast(x)
    with counting() as growth, never_entering("runtime_wrappers.py"):
        assert_close(fast(x), function(x))
    assert growth["compiled_runs"] == 0
    assert "aten::fft_rfft" in {node.kind for node in observe(lambda: fast(x))[1].leftovers}


@torch.no_grad()
def test_a_graph_that_was_all_blocklisted_is_fused_later(backend, fresh_dynamo):
    fast, x = glow(lambda x: x.exp()), torch.randn(8)
    with torch_glow.settings(blocklist=["aten::exp"]), counting() as growth:
        fast(x)
    assert growth["compiled_runs"] == 0
    with compiled():
        assert_close(fast(x), x.exp())


@torch.no_grad()
def test_a_dynamic_size_stays_dynamic_after_a_graph_break(backend, fresh_dynamo):
    def function(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y + 1

    fast, x = glow(function), torch.randn(5)
    torch._dynamo.mark_dynamic(x, 0)
    fast(x)
    with compiled(), torch.compiler.set_stance("fail_on_recompile"):
        assert_close(fast(torch.ones(7)), torch.full((7,), 3.0))


@torch.no_grad()
def test_a_changing_float_in_a_partial_write_needs_no_more_traces(backend, fresh_dynamo):
    def function(x, rate):
        x[1].mul_(rate)

    fast, x = glow(function), torch.ones(3, 4)
    fast(x, 2.0), fast(x, 3.0)
    with compiled(), torch.compiler.set_stance("fail_on_recompile"):
        fast(x, 0.5)
    assert x[:, 0].tolist() == [1, 3, 1]


def test_a_graph_with_a_partial_write_keeps_its_other_effects(backend, fresh_dynamo):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)
            self.register_buffer("log", torch.zeros(5, 4))

        def forward(self, x, count):
            y = nn.functional.dropout(self.norm(x), 0.5)
            z = torch.tensor([1.0, 2, 3, 4]).add_(y[0]).unsqueeze_(0)
            self.log[2:3] = z
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.log,)) * count.item()

    ours, theirs, x = Model(), Model(), torch.randn(6, 4)
    fast = glow(ours, fullgraph=True)
    for seed in range(3):
        with torch.no_grad(), torch._dynamo.config.patch(capture_scalar_outputs=True):
            torch.manual_seed(seed)
            with compiled():
                actual = fast(x, torch.tensor(seed))
            torch.manual_seed(seed)
            expected = theirs(x, torch.tensor(seed))
        assert_close((actual, ours.state_dict()), (expected, theirs.state_dict()))


@torch.no_grad()
def test_a_custom_operator_writes_to_the_input_itself(backend, fresh_dynamo):
    seen = []

    @torch.library.custom_op("short_calls::store", mutates_args=["cache"])
    def store(cache: torch.Tensor, row: torch.Tensor) -> None:
        seen.append(cache.data_ptr())
        cache[1] = row

    def function(cache, row):
        store(cache, row * 2)
        return cache[:2].sum(0)

    cache = torch.zeros(3, 4)
    with compiled():
        assert_close(glow(function)(cache, torch.ones(4)), torch.full((4,), 2.0))
    assert seen == [cache.data_ptr()]


def nested(pair, options, *, scale=1, mask=None):
    total = (pair[0] - pair[1] * options["rest"][0]) * scale
    return {"total": total, "parts": [Pair(pair[0] + 1, None), (total, "text", 2)]}


def test_keywords_and_containers_need_no_python(backend):
    def call(function, a, b, c, **keywords):
        return function((a, b), {"rest": [c]}, **{"scale": 2, "mask": None} | keywords)

    fast = lowered(nested, (torch.ones(3), torch.ones(3)), {"rest": [torch.ones(3)]})
    earlier = call(fast, *torch.randn(3, 3))
    a, b, c = torch.randn(3, 5)
    with compiled(), never_entering("_runners.py"):
        actual = call(fast, a, b, c)
    expected = call(nested, a, b, c)
    assert str(actual) == str(expected) and actual["total"] is actual["parts"][1][0]
    assert actual["parts"] is not earlier["parts"]
    others = [((a, b, c), {"scale": value}) for value in (3, 2.0, True, 2)]
    others += [(tensors, {}) for tensors in ((a, a, c), (a, c, c), (a, b, c.double()), (c, b, a))]
    for tensors, keywords in others * 2:
        for _ in range(2):
            actual, expected = (call(f, *tensors, **keywords)["total"] for f in (fast, nested))
            assert_close(actual, expected)


@dataclasses.dataclass
class Batch:
    pair: Pair
    dtype: torch.dtype
    rows: int = 0


@dataclasses.dataclass
class Swapped:
    first: torch.Tensor
    second: torch.Tensor

    def __getstate__(self):
        return {"second": self.second, "first": self.first}


def test_dataclasses_and_named_tuples_need_no_pickling(backend):
    def convert(batch):
        first, second = (x.to(batch.dtype) for x in batch.pair)
        return Batch(Pair(first - second, first * batch.rows), batch.dtype.is_signed, first.size(0))

    fast = lowered(convert, Batch(Pair(*torch.ones(2, 3)), torch.float64))
    for dtype, rows in itertools.product((torch.float64, torch.int32), (0, 2)):
        batch = Batch(Pair(*torch.randn(2, 3) * 5), dtype, rows)
        fast(batch)
        with compiled(), never_entering("_structure.py"):
            actual = fast(batch)
        assert repr(actual) == repr(convert(batch))


def test_a_dataclass_that_pickles_in_its_own_order_keeps_its_tensors(backend):
    both = Swapped(*torch.randn(2, 3))
    fast = lowered(lambda both: both.first - both.second, both)
    assert_close([fast(both), fast(both)], [both.first - both.second] * 2)


def test_keywords_in_another_order_keep_their_tensors(backend):
    a, b = torch.randn(2, 3)
    fast = lowered(lambda x, y: x - y, a, b)
    for _ in range(2):
        assert_close([fast(x=a, y=b), fast(x=a, y=b), fast(y=b, x=a)], [a - b] * 3)


def test_a_container_that_is_edited_or_returned_is_the_callers(backend):
    def append(items):
        items.append(items[0] * 2)

    appending, returning = lowered(append, [torch.ones(2)]), lowered(lambda xs: xs, [torch.ones(2)])
    for _ in range(3):
        items = [torch.ones(2)]
        assert returning(items) is items
        appending(items)
        assert_close(items[1], torch.full((2,), 2.0))


def test_a_part_that_a_result_has_twice_is_one_object(backend):
    fast = lowered(lambda x: ([x + 1],) * 2, torch.ones(2))
    first, second = fast(torch.ones(2))
    assert first is second


def only_write(x, y):
    x[1] += y


@pytest.mark.parametrize("function", [only_write, whole_write, views_of_a_written_input])
def test_a_lowered_write_needs_no_python(backend, function):
    ours = torch.randn(3, 4), torch.randn(4)
    theirs, fast = [x.clone() for x in ours], lowered(function, *ours)
    for _ in range(2):
        version = ours[0]._version
        with compiled(), never_entering("_capture.py"):
            actual = tree_leaves(fast(*ours))
        expected = tree_leaves(function(*theirs))
        assert_close((actual, ours), (expected, theirs))
        assert [x is ours[0] for x in actual] == [x is theirs[0] for x in expected]
        assert ours[0]._version > version


def test_a_lowered_write_to_overlapping_inputs_is_left_to_pytorch(backend):
    x = torch.ones(3, 4)
    fast = lowered(only_write, x, torch.ones(4))
    with falling_back():
        fast(x, x[0])
    assert x[:, 0].tolist() == [1, 2, 1]


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(2)


@pytest.mark.parametrize("make", [inference_tensor, lambda: torch.zeros(1).expand(2)])
def test_a_write_that_eager_refuses_repeats_no_other(backend, make):
    def function(refused, x):
        x.add_(1)
        refused.add_(1)

    fast, x = lowered(function, *torch.zeros(2, 2).unbind()), torch.zeros(2)
    with compiled():
        fast(torch.zeros(2), x)
    with pytest.raises(RuntimeError, match=r"InferenceMode|single memory location"):
        fast(make(), x)
    assert x.tolist() == [1, 1]


def test_a_lowered_model_may_write_to_an_expanded_input(backend):
    x = torch.zeros(2).expand(3, 2)
    fast = lowered(only_write, x, torch.ones(2))
    fast(x, torch.ones(2))
    assert x.tolist() == [[1, 1]] * 3


def test_a_lowered_buffer_is_written_once_a_call(backend):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x) * (2 if x[0] > 0 else 3)

    model, up = Counter(), torch.ones(2)
    fast = torch_glow.lower(model, up, backend)
    with compiled(), never_entering("_capture.py"):
        assert_close(fast(up), model(up))
    for x in (up, -up, -up, up):
        assert_close(fast(x), model(x))


def test_an_input_that_the_model_reshapes_is_known_by_its_old_rank(backend):
    def function(x):
        return x.unsqueeze_(0) * x.dim()

    fast = lowered(function, torch.ones(2))
    for shape in ((2,), (2,), (1, 2)):
        assert_close(fast(torch.ones(shape)), function(torch.ones(shape)))
