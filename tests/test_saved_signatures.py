"""The methods, arguments and results of a saved module."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn
from torch.export import export
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, traced
from tests.reloading import reloaded, saved
from tests.test_capture import Function
from tests.test_lower import X, mlp
from tests.test_to_glow import Block, spec_for
from torch_glow import jit, lower

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


def test_a_function_keeps_its_defaults_and_its_python_numbers(backend):
    def scaled(x, scale: float = 2.0, names: list[str] | None = None):
        return {"y": x * scale}

    loaded = reloaded(lower(jit.script(scaled), X, backend))
    with compiled():
        assert_close((loaded(X), loaded(scale=3, x=X)), (scaled(X), scaled(X, 3)))

    def promoting(x):
        return (
            x * 0.5,
            x.sum() + 1,
            x.sum().half() * -0.0,
            x * torch.tensor(0.5, dtype=torch.double),
        )

    x = torch.arange(4, dtype=torch.int32)
    module = nn.Sequential(Function(promoting))
    for model in (traced(promoting, x), traced(module, x), module, export(module, (x,))):
        fast = lower(model, x, backend)
        for twin in (reloaded(fast), copy.deepcopy(copy.deepcopy(fast))):
            assert_close(twin(x), promoting(x))


def test_text_with_accents():
    class Labels(nn.Module):
        def __init__(self):
            super().__init__()
            self.labels = ["café", "thé"]

        def forward(self, x, fallback: str = "?"):
            return x + 1, self.labels[x.dim() - 1], fallback

    for model in (Labels(), jit.script(Labels())):
        assert reloaded(lower(model, (X, "é"), "Interpreter"))(X, "é")[1:] == ("thé", "é")


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    rest: tuple


class Flexible(nn.Module):
    def forward(self, x, unused=None, mask=None, scale=1.0, *, extras=()):
        y = x * scale if mask is None else x.masked_fill(mask, scale)
        for extra in extras:
            y = y + extra["shift"]
        return Result(y, (y, None, x.size(0), {"same": x is mask}))


def test_it_has_the_models_signature_and_flat_results(backend):
    model, mask, extras = Flexible(), X > 0, [{"shift": X + 1}, {"shift": X * 2}]
    calls = [((X,), {}), ((X, None, mask), {}), ((), {"scale": 3.0, "x": X, "extras": extras})]
    fast = lower(model, X, backend)
    for args, kwargs in calls:
        fast(*args, **kwargs)
    loaded = reloaded(fast)
    for args, kwargs in [*calls, ((X[:2],), {"mask": mask[:2], "scale": 1.0})]:
        y = model(*args, **kwargs).scores
        with compiled():
            assert_close(loaded(*args, **kwargs), (y, y, None, len(y), False))
    for args, kwargs, cause in [
        ((X, mask), {}, "`unused` was None"),
        ((X,), {"scale": 2.0}, "`scale` was 1.*now is 2"),
        ((X,), {"scale": 3.0, "extras": extras[:1]}, "`extras` was"),
        ((X,), {"scale": 3.0, "extras": [{"shift": X}, extras[1]]}, "now are the same one"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            loaded(*args, **kwargs)


class Defaults(nn.Module):
    def forward(self, x, act=torch.relu, scale=2**70, *rest, shift, **options):
        return (act(x) if act else x) * (len(rest) + len(options) + 1) + shift


def test_none_is_not_taken_for_an_omitted_argument():
    model = Defaults()
    calls = [((X,), {}), ((X, None), {}), ((X, None, 1), {}), ((X, None, 1, None), {})]
    fast = lower(model, {"x": X, "shift": 1}, "Interpreter")
    first = reloaded(fast)
    for args, kwargs in [*calls, ((X,), {"option": None})]:
        expected = fast(*args, **kwargs, shift=1)
        assert_close(expected, model(*args, **kwargs, shift=1))
    loaded = reloaded(fast)
    for args, kwargs in [*calls, ((X,), {"option": None})]:
        assert_close(loaded(*args, **kwargs, shift=1), model(*args, **kwargs, shift=1))
    with pytest.raises(RuntimeError, match=r"`act` was .*omitted.* now is None"):
        first(X, None, shift=1)
    with pytest.raises(RuntimeError, match=r"`rest1` was .*omitted"):
        loaded(X, None, 1, None, 1)


@pytest.mark.parametrize(
    ("captured", "other"),
    [(True, 3), (False, None), (2.0, 2), (2, torch.tensor(2.5)), ([0, 1], (0, 1)), ([True], [3])],
)
def test_an_argument_is_not_converted_into_the_captured_one(captured, other):
    def function(x, value):
        return x + len(repr(value))

    loaded = reloaded(lower(Function(function), (X, captured), "Interpreter"))
    assert_close(loaded(X, captured), function(X, captured))
    with pytest.raises(RuntimeError, match="`args1` was"):
        loaded(X, other)


@pytest.mark.parametrize("value", [[], [1, "a"], ([], X + 1)])
def test_lists_that_have_no_type(value):
    fast = lower(Function(lambda x, items: x + len(items)), (X, value), "Interpreter")
    assert_close(reloaded(fast)(X, value), X + len(value))


def test_what_torchscript_cannot_express_is_refused():
    for function, argument, cause in [
        (lambda x: x.scores + 1, Result(X, ()), "no type for this Result"),
        (lambda x: x.append(x[0] + 1), [X], "changes a list"),
        (torch.relu, X.to_sparse(), "sparse"),
    ]:
        with pytest.raises(RuntimeError, match=f"cannot be saved.*{cause}"):
            saved(lower(Function(function), (argument,), "Interpreter"))
    fast = lower(mlp(), X, "Interpreter")
    with fast.register_forward_hook(print), pytest.raises(RuntimeError, match="it has hooks"):
        saved(fast)
    with pytest.raises(TypeError, match="Lower, trace or script this Sequential"):
        saved(mlp())


@pytest.mark.parametrize("names", [("forward", "doubled"), ("doubled",)])
def test_other_methods(backend, names):
    block = Block()
    fast = torch_glow.to_glow(jit.script(block), dict.fromkeys(names, spec_for(backend, X)))
    for twin in (reloaded(fast), pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        with compiled() as growth:
            assert_close((twin(X), twin.doubled(X)), (block(X), block.doubled(X)))
        assert growth["compiled_runs"] == len(names)


class Keywords(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, **named):
        return self.function(list(named.values()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_model_that_depends_on_the_order_of_keywords_is_refused(dtype, cpu_backend):
    named = dict(zip("abc", torch.arange(48).to(dtype).view(3, 16), strict=True))
    for function in torch.cat, lambda values: values[1] * 2:
        with pytest.raises(RuntimeError, match="order of its keywords"):
            saved(lower(Keywords(function), named))
    loaded = reloaded(lower(Keywords(sum), named))
    with compiled():
        assert_close(loaded(**dict(reversed(named.items()))), sum(named.values()))
