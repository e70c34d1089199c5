import collections
import concurrent.futures
import copy
import dataclasses
import gc
import inspect
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, counting, traced

X = torch.linspace(-2, 2, 12).reshape(3, 4)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4)).eval()


FORMS = {
    "module": lambda model: model,
    "traced": lambda model: traced(model, X),
    "scripted": torch_glow.jit.script,
    "frozen": lambda model: torch_glow.jit.freeze(traced(model, X)),
    "partly_scripted": lambda model: nn.Sequential(torch_glow.jit.script(model)),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_is_a_compiled_snapshot_for_any_shape(backend, form):
    model, state = mlp(), torch_glow.get_settings()
    reference = copy.deepcopy(model)
    fast = torch_glow.lower(FORMS[form](model), X, backend)
    assert torch_glow.get_settings() == state
    assert_close(model.state_dict(), reference.state_dict())
    for weight in model.parameters():
        assert weight.requires_grad
        weight.data.mul_(2)
    for rows in (3, 1, 133):
        x = torch.randn(rows, 4)
        with compiled() as growth:
            result = fast(x)
        assert_close(result, reference(x))
        assert not result.requires_grad and growth["compiled_runs"] == 1


def test_it_pins_its_settings(backend):
    model = mlp()
    fast = torch_glow.lower(model, [X], torch_glow.Backend(backend), None, 2, 2)
    half = torch_glow.lower(model, (X,), backend, convert_to_fp16=True)
    split = torch_glow.lower(model, (X,), backend, blocklist=["aten::relu"])
    expected = fast(X)
    with torch_glow.settings(fp16=True, blocklist=["aten::linear"]), compiled():
        assert torch.equal(fast(X), expected)
    assert not torch.equal(half(X), expected)
    assert_close(half(X), expected, atol=1e-2, rtol=1e-2)
    assert [node.kind for node in torch_glow.explain(split, X).leftovers] == ["aten::relu"]


Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Summary:
    pair: Pair
    extras: dict


class Structured(nn.Module):
    config = "kept"

    def forward(self, x, *, shifts, scale=1.0):
        y = (x + shifts["first"][0]) * scale
        extras = {"same": [y, y], "rows": x.size(0) + 1, "none": None, "name": "y"}
        return Summary(Pair(y.amin(), y.amax()), extras)


def test_keywords_structures_and_attributes(backend):
    model = Structured()
    fast = torch_glow.lower(model, {"x": X, "shifts": {"first": [X[0]]}}, backend)
    for scale in (1.0, 2.0):
        arguments = {"x": X[:2], "shifts": {"first": [X[1]]}, "scale": scale}
        with compiled():
            result = fast(**arguments)
        assert_close(result.pair, model(**arguments).pair)
        assert (
            isinstance(result.pair, Pair) and result.extras["same"][0] is result.extras["same"][1]
        )
        assert [result.extras[key] for key in ("rows", "none", "name")] == [3, None, "y"]
        assert isinstance(result.extras["rows"], int)
    assert fast.config == "kept" and not hasattr(fast, "absent")


def test_a_scripted_module_takes_its_schemas_arguments(backend):
    class Scaled(nn.Module):
        def forward(self, x, scale: float = 2.0, bias: torch.Tensor | None = None):
            y = x * scale
            return {"y": y if bias is None else y + bias}

    fast = torch_glow.lower(torch_glow.jit.script(Scaled()), X, backend)
    with compiled():
        assert_close(fast(X), {"y": X * 2})
        assert_close(fast(X, bias=X, scale=3.0), {"y": X * 4})


def test_it_runs_compiled_in_every_gradient_mode(backend):
    model = mlp()
    with torch.inference_mode():
        fast = torch_glow.lower(model, X.clone(), backend)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode(), compiled():
            result = fast(X + 0)
        assert_close(result, model(X))


@pytest.mark.parametrize("form", ["module", "scripted"])
def test_an_input_that_needs_a_gradient_is_refused(form):
    fast, x = torch_glow.lower(FORMS[form](mlp()), X, "Interpreter"), X.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="no_grad"):
        fast(x)
    with torch.no_grad(), compiled():
        fast(x)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((mlp().train(), X), ValueError, r"1 \(BatchNorm1d\) is in training mode"),
        ((nn.Dropout(), X), ValueError, "eval"),
        ((torch.sin, X), TypeError, "nn.Module"),
        ((mlp(), 3), TypeError, "example_inputs"),
        ((mlp(), X, "TPU"), ValueError, "Interpreter"),
        ((mlp(), X, "Auto", None, None, 0), ValueError, "replication_count"),
        ((mlp(), X, "Auto", None, None, None, {"turbo": "1"}), ValueError, "turbo"),
        ((mlp(), X.t()), RuntimeError, "cannot be multiplied"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        torch_glow.lower(*arguments)


def test_bad_input_raises_what_eager_raises(backend):
    model = nn.Embedding(5, 2)
    fast = torch_glow.lower(model, torch.tensor([0, 1]), backend)
    with pytest.raises(IndexError):
        fast(torch.tensor([0, 5]))
    with pytest.raises(TypeError, match="positional"):
        fast()
    with compiled() as growth:
        assert_close(fast(torch.tensor([4, 0])), model.weight[[4, 0]])
    assert growth["plans_compiled"] == 0


def test_it_looks_like_the_model(backend):
    model = mlp()
    fast = torch_glow.lower(model, X, backend)
    assert list(inspect.signature(fast.forward).parameters) == ["input"]
    with compiled() as growth:
        assert_close(fast.to("cpu", torch.float32).eval()(X), model(X))
    assert growth["plans_compiled"] == 0
    assert_close(dict(fast.named_parameters()), dict(model.named_parameters()))
    with compiled():
        assert_close(fast.double()(X.double()), model.double()(X.double()))
    with pytest.raises(RuntimeError, match="same dtype"):
        fast(X)
    with pytest.raises(RuntimeError, match="lower it again"):
        torch_glow.lower(torch_glow.jit.script(mlp()), X, backend).double()


def test_hooks_run():
    fast = torch_glow.lower(nn.Tanh(), X, "Interpreter")
    with fast.register_forward_hook(lambda module, args, result: result + 1):
        assert_close(fast(X), X.tanh() + 1)
    assert_close(fast(X), X.tanh())


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.sin()) + 1


@pytest.mark.parametrize("form", ["module", "scripted"])
@pytest.mark.parametrize("way", ["trace", "script", "lower"])
def test_as_a_submodule(backend, form, way):
    model = mlp()
    outer = Outer(torch_glow.lower(FORMS[form](model), X, backend))
    if way == "script":
        whole = torch_glow.jit.script(outer)
    else:
        whole = (
            torch_glow.jit.trace(outer, X)
            if way == "trace"
            else torch_glow.lower(outer, X, backend)
        )
    for runnable in (whole, outer):
        x = torch.randn(5, 4)
        with counting() as growth:
            assert_close(runnable(x), model(x.sin()) + 1)
        assert growth["compiled_runs"] > 0


@pytest.mark.parametrize("form", ["module", "scripted"])
def test_copies_stay_lowered(backend, form):
    fast = torch_glow.lower(FORMS[form](mlp()), X, backend, convert_to_fp16=True)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        with compiled():
            assert torch.equal(twin(X), fast(X))


def test_weights_may_move_to_shared_memory(backend):
    model, x = nn.LayerNorm(100_003), torch.randn(100_003)
    fast = torch_glow.lower(model, x, backend)
    fast.weight.share_memory_()
    reused = [torch.zeros(100_003) for _ in range(4)]
    with compiled():
        assert_close(fast(x), model(x) + sum(reused))


def test_models_that_cannot_be_deep_copied(backend):
    model = mlp()
    prune.l1_unstructured(model[0], "weight", 0.5)
    model.unregistered = [nn.Parameter(torch.ones(4))]
    model.register_forward_hook(lambda module, args, y: y + module.unregistered[0])
    model.lock = threading.Lock()
    with compiled():
        assert_close(torch_glow.lower(model, X, backend)(X), model(X))


def assert_threads_agree(fast, model, threads, calls):
    def work(rows):
        x = torch.randn(rows, 4)
        expected = model(x)
        return all(torch.allclose(fast(x), expected, atol=1e-5) for _ in range(calls))

    with compiled(), concurrent.futures.ThreadPoolExecutor(threads) as pool:
        assert all(pool.map(work, range(1, threads + 1)))


def test_threads_with_their_own_shapes(backend):
    model = mlp()
    fast = torch_glow.lower(model, X, backend)

    assert_threads_agree(fast, model, threads=8, calls=200)


@pytest.mark.parametrize("form", ["module", "scripted"])
def test_dropping_it_frees_the_snapshot(backend, form):
    fast = torch_glow.lower(FORMS[form](mlp()), X, backend)
    weight = weakref.ref(next(fast._runner.source.parameters()).untyped_storage())
    assert weight() is not None
    del fast
    gc.collect()
    assert weight() is None


def test_a_hook_that_holds_it_does_not_keep_it_alive():
    fast = torch_glow.lower(mlp(), X, "Interpreter")
    fast.register_forward_hook(lambda module, args, result, held=fast: None)
    dropped = weakref.ref(fast)
    del fast
    gc.collect()
    assert dropped() is None


def wide():
    """Its weights are large enough to be copied in bulk, and two layers share one."""
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256), nn.Linear(256, 200)).eval()
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(torch.randn(256, 200).t() / 16)
    return model


@pytest.mark.parametrize("form", ["module", "scripted"])
def test_large_weights_are_copied_once_as_they_lie(backend, form):
    model, x = wide(), torch.randn(3, 256)
    expected = model(x).detach()
    with torch.profiler.profile(record_shapes=True) as profile:
        fast = torch_glow.lower(FORMS[form](model), x, backend)
    cloned = [event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"]
    assert [3, 256] in cloned and [256, 256] not in cloned and [200, 256] not in cloned
    first, second, third = (layer.weight for layer in fast._runner.source.children())
    assert first.data_ptr() == second.data_ptr() != model[0].weight.data_ptr()
    assert third.stride() == (1, 200) and not third.requires_grad
    for weight in model.parameters():
        weight.data.zero_()
    with compiled():
        assert_close(fast(x), expected)
        assert_close(pickle.loads(pickle.dumps(fast))(x), expected)


def test_lowering_a_script_packs_its_weights_without_running_it(cpu_backend):
    model, x = wide(), torch.randn(3, 256)
    with counting() as growth:
        fast = torch_glow.lower(torch_glow.jit.script(model), x)
    assert (growth["plans_compiled"], growth["weights_prepared"], growth["compiled_runs"]) == (
        1,
        2,
        0,
    )
    with compiled() as growth:
        assert_close(fast(x), model(x))
    assert growth["plans_compiled"] == growth["weights_prepared"] == 0


def test_explain():
    def holes(x):
        return x.sin().nonzero().neg() + torch.rand(2)

    torch_glow.setGlowBackend("Interpreter")
    report = torch_glow.explain(holes, X)
    assert len(report.groups) == 2 and report.kernels and report.fused_fraction == 3 / 5
    line = f"{__file__}:{holes.__code__.co_firstlineno + 1}"
    assert report.leftovers == (
        ("aten::nonzero", "its result's shape depends on data", line),
        ("aten::rand", "it draws random numbers", line),
    )
    assert "3 of 5" in str(report) and f"random numbers ({line})" in str(report)
    for form in FORMS.values():
        assert torch_glow.explain(form(mlp()), X).fused_fraction == 1
    declined = torch_glow.explain(nn.Tanh(), X * 1j)
    assert declined.fused_fraction == 0 and "complex" in declined.leftovers[0].reason


def doubled(module, args, kwargs, result):
    return 2 * result


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_lowered_modules_own_hooks(duplicate, cpu_backend):
    x = torch.randn(4)
    fast = torch_glow.lower(nn.ReLU(), x)
    fast.register_forward_hook(doubled, with_kwargs=True)
    twin = duplicate(fast)
    for _ in range(3):
        with compiled():
            torch.testing.assert_close(twin(x), 2 * x.relu())


def test_a_view_as_another_dtype_is_refused_with_a_way_out(cpu_backend):
    class Bits(nn.Module):
        def forward(self, x):
            return x.view(torch.int32) + 1

    x = torch.randn(4)
    with pytest.raises(RuntimeError, match="cannot trace this form of aten::view"):
        torch_glow.lower(Bits(), x)
    with compiled():
        assert torch.equal(torch_glow.lower(torch.export.export(Bits(), (x,)))(x), Bits()(x))


@pytest.mark.parametrize("layer", [lambda: nn.LazyLinear(4), nn.LazyBatchNorm1d])
def test_a_lazy_module_must_have_been_called(backend, layer):
    model, x = nn.Sequential(layer()).eval(), torch.randn(2, 3)
    with pytest.raises(ValueError, match=r"`0\.weight` belongs to a lazy module.*Call the model"):
        torch_glow.lower(model, x, backend)
    expected = model(x)
    with compiled():
        assert_close(torch_glow.lower(model, x, backend)(x), expected)
