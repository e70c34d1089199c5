"""What a saved module writes is saved with it, and is each copy's own."""

import copy

import pytest
import torch
from torch import nn
from torch.export import export
from torch.testing import assert_close

from tests.observing import counting
from tests.reloading import REFUSAL, reloaded, saved
from tests.test_capture import Stateful
from tests.test_lower import X
from torch_glow import jit, lower

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


class Reinterpreting(nn.Module):
    def __init__(self, writes):
        super().__init__()
        self.writes, self.floats = writes, torch.randn(4)
        self.bits = self.floats.view(torch.int32)

    def forward(self, x):
        if self.writes:
            self.floats.add_(1)
        return x + self.floats, x + self.bits


def test_memory_under_two_dtypes():
    model = Reinterpreting(writes=False)
    assert_close(reloaded(lower(model, X, "Interpreter"))(X), model(X))
    with pytest.raises(RuntimeError, match=r"cannot be saved.*two dtypes"):
        saved(lower(Reinterpreting(writes=True), X, "Interpreter"))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("start", torch.zeros(2))

    def forward(self, x):
        self.total.add_(x)
        return self.total + self.start


class Assigning(Counter):
    def forward(self, x):
        self.total = self.total + x
        return self.total + self.start


class Viewing(Counter):
    def __init__(self):
        super().__init__()
        self.whole = torch.zeros(5)
        self.total = self.whole[1::2]

    def forward(self, x):
        self.whole.add_(x[0])
        return self.total + self.start


@pytest.mark.parametrize(
    "form", ["module", "scripted", "assigning", "viewing", "scripted viewing", "exported"]
)
def test_state_is_saved_and_is_each_copys_own(backend, form):
    x, model = torch.ones(2), jit.script(Assigning()) if form == "assigning" else Counter()
    model = Viewing() if "viewing" in form else model
    model = jit.script(model) if "scripted" in form else model
    fast = lower(export(model, (x,)) if form == "exported" else model, x, backend)
    assert fast(x).tolist() == [1, 1]
    with torch.inference_mode():
        loaded = reloaded(fast)
    assert [loaded(x)[0].item() for _ in range(2)] == [2, 3]
    frozen = reloaded(jit.freeze(copy.deepcopy(loaded).eval()))
    for twin in (
        reloaded(loaded),
        copy.deepcopy(loaded),
        lower(loaded, x, backend),
        frozen,
        loaded,
    ):
        with counting() as growth:
            assert [twin(x)[0].item() for _ in range(2)] == [4, 5]
        # PyTorch runs a group that writes to one of two overlapping inputs.
        assert growth["fallback_runs" if form == "viewing" else "compiled_runs"] >= 2
    assert fast(x).tolist() == [2, 2]


def test_a_scripted_part_keeps_its_views(backend):
    x, model = torch.ones(2), Viewing()
    fast = lower(nn.Sequential(jit.script(Viewing())), x, backend)
    twins = [reloaded(fast), fast]
    for _ in range(2):
        assert_close([twin(x) for twin in twins], [model(x)] * 2)


class Attributes(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole, self.listed, self.calls = torch.zeros(4), [torch.zeros(4)], 0
        self.part = self.whole[:2]

    def forward(self, x):
        self.calls += 1
        self.whole.add_(1)
        self.listed[0].add_(10)
        return x + self.part.sum() + self.listed[0] + self.calls


def test_a_scripts_plain_attributes_start_as_they_were(backend):
    model = Attributes()
    fast = lower(jit.script(Attributes()), X, backend)
    twins = [reloaded(fast), copy.deepcopy(fast), lower(reloaded(fast), X, backend), fast]
    for _ in range(2):
        assert_close([twin(X) for twin in twins], [model(X)] * len(twins))


def test_a_capture_that_fails_leaves_no_trace(backend):
    def step(self, x):
        self.total += torch.rand(2)
        x += 1
        return self.total * 1 if x.sum() > 0 else -self.total

    model = Stateful(step)
    fast = lower(model, torch.ones(2), backend)
    one_sided = reloaded(fast)
    fast(torch.full((2,), -5.0))
    fast.total.zero_()
    loaded = reloaded(fast)
    for seed, start in enumerate([1.0, -5.0, 1.0]):
        x, y = torch.full((2,), start), torch.full((2,), start)
        torch.manual_seed(seed)
        result = loaded(x)
        torch.manual_seed(seed)
        assert_close((result, x), (model(y), y))
    with pytest.raises(RuntimeError, match=REFUSAL):
        one_sided(x.fill_(-5))
    assert x.tolist() == [-5, -5] and not next(one_sided.buffers()).any()
