"""Saving a model that has lowered modules inside it."""

import pickle

import pytest
import torch
from torch import nn
from torch.export import export
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, counting, traced
from tests.reloading import REFUSAL, reloaded
from tests.test_capture import Function
from tests.test_lower import X
from tests.test_to_glow import Model, spec_for
from torch_glow import jit, lower

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


@pytest.mark.parametrize("inplace", [False, True])
def test_a_script_with_lowered_parts(backend, inplace):
    model = Model()
    specs = dict.fromkeys(["first", "rest.1"], spec_for(backend))
    fast = torch_glow.to_glow_selective(jit.script(model), specs, inplace)
    for twin in [reloaded(fast)] + ([] if inplace else [pickle.loads(pickle.dumps(fast))]):
        with compiled() as growth:
            assert_close(twin(X), model(X))
        assert growth["compiled_runs"] == 2


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale: float = 1.0):
        self.calls.add_(1)
        return self.layer(x) * scale, [x + self.calls]


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.head = inner, nn.Linear(4, 2)

    def forward(self, x):
        y, _ = self.inner(x.sin(), 2.0)
        z, rest = self.inner(y, 2.0)
        return self.head(z + rest[0])


@pytest.mark.parametrize("way", ["trace", "script", "function", "lowered_script"])
@pytest.mark.parametrize("form", ["module", "scripted", "exported", "loaded"])
@torch.no_grad()
def test_a_model_around_a_lowered_module(way, form):
    model = Inner()
    source = jit.script(model) if form == "scripted" else model
    source = export(model, (X, 2.0)) if form == "exported" else source
    inner = lower(source, (X, 2.0), "Interpreter")
    outer = Outer(reloaded(inner) if form == "loaded" else inner).requires_grad_(False)
    if way == "function" and form == "loaded":
        outer.inner = lower(outer.inner, (X, 2.0), "Interpreter")
    if "script" in way:
        whole = jit.script(outer)
    else:
        whole = traced(outer if way == "trace" else lambda x: outer(x), X)
    whole = lower(whole, X, "Interpreter") if way == "lowered_script" else whole
    loaded = reloaded(reloaded(whole))
    for x in (-X, X * 2):
        with counting() as growth:
            result = loaded(x)
        assert growth["compiled_runs"] >= 2
        assert_close(result, whole(x))


def test_guards_survive_inside_other_models():
    def signed(x):
        return x + 1 if x.size(0) > 2 else x - 1

    inner = lower(Function(signed), X, "Interpreter")
    outer = nn.Sequential(nn.Tanh(), inner, inner)
    wholes = [traced(outer, X), jit.script(outer), lower(outer, X, "Interpreter")]
    for whole, loaded in zip(wholes, list(map(reloaded, wholes)), strict=True):
        assert_close(loaded(-X), (-X).tanh() + 2)
        with pytest.raises(RuntimeError, match=REFUSAL):
            loaded(X[:1])
        assert_close(whole(X[:1]), X[:1].tanh() - 2)
        assert_close(reloaded(whole)(X[:1]), X[:1].tanh() - 2)
