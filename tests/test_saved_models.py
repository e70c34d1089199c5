"""Exported programs, quantized models and Hugging Face's models give the same from a file."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import torch_glow
from tests import test_exported as programs
from tests.observing import compiled, counting, traced
from tests.reloading import records, reloaded, saved
from tests.test_exported import ROWS, Pair, exported, picky
from tests.test_hugging_face import tiny
from tests.test_lower import X, mlp
from torch_glow import jit, lower

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|not writable|deprecated|reduce_range)")


@pytest.fixture(params=["program", "loaded", "decomposed"])
def form(request):
    return programs.FORMS[request.param]


def test_a_program_refuses_what_it_does_not_cover(form):
    x, y = torch.ones(6, 4), torch.ones(5)
    sizes = {0: Dim.AUTO}, {0: Dim("length", min=3, max=9)}, None, None
    program = form(exported(picky, x, y, 2.0, "on", sizes=sizes))
    loaded = reloaded(lower(program, (x, y, 2.0, "on"), "Interpreter"))
    for arguments, cause in [
        ((torch.ones(6, 5), y, 2.0, "on"), "== 4"),
        ((torch.ones(7, 4), y, 2.0, "on"), "% 2"),
        ((x, torch.ones(10), 2.0, "on"), "<= 9"),
        ((x, torch.ones(2), 2.0, "on"), ">= 3"),
        ((x[0], y, 2.0, "on"), r"shape \[4\]"),
        ((x.double(), y, 2.0, "on"), "Double"),
        ((x, y, 3.0, "on"), "was 2"),
        ((x, y, 2.0, "off"), "was 'on'"),
    ]:
        with pytest.raises(RuntimeError, match=f"can run this call:\n.*{cause}"):
            loaded(*arguments)
    x, y = torch.randn(10, 4), torch.randn(9)
    with compiled():
        assert_close(loaded(x, y, 2.0, "on"), picky(x, y, 2.0, "on"))


@pytest.mark.parametrize("has_conditions", [True, False])
def test_sizes_that_follow_from_others(has_conditions):
    rows = Dim("rows")
    sizes = {0: rows}, {0: rows}, {0: rows + 1}
    program = exported(lambda a, b, c: a + b + c[1:], X, X + 1, torch.ones(4, 4), sizes=sizes)
    module = program.module(check_guards=has_conditions)
    loaded = reloaded(lower(module, program.example_inputs[0], "Interpreter"))
    assert_close(loaded(X[:2], X[:2], X), 2 * X[:2] + X[1:])
    for arguments in [(X[:2], X[:1], X), (X[:2], X[:2], X[:2])]:
        with pytest.raises(RuntimeError, match="does not cover"):
            loaded(*arguments)


def test_a_programs_keywords_structures_and_dynamic_integers(backend):
    pair, shifts = Pair(X[0].clone(), X[1].clone()), {"a": X[2].clone(), "b": torch.ones(1)}

    class Structured(nn.Module):
        def forward(self, x, pair, *, shifts, count):
            y = x + shifts["a"] * shifts["b"] - pair.low
            return {"pair": Pair(y[:count], pair.high), "rows": x.size(0) + 1, "none": None}

    sizes = {"x": {0: Dim.DYNAMIC}, "pair": Pair(None, None), "count": Dim.DYNAMIC}
    sizes["shifts"] = {"a": None, "b": None}
    program = export(Structured(), (X, pair), {"shifts": shifts, "count": 2}, dynamic_shapes=sizes)
    loaded, x = reloaded(lower(program, backend=backend)), torch.randn(7, 4)
    with compiled():
        result = loaded(x, count=5, shifts=shifts, pair=pair)
    assert_close(result, (*Structured()(x, pair, shifts=shifts, count=5)["pair"], 8, None))


def positive(x):
    kept = x[x > 0]
    return kept.exp().view(kept.size(0), 1) * x.argmax().item()


def looping(x):
    def step(count, y):
        return count + 1, y.sin()

    return torch.while_loop(lambda count, y: count < 3, step, (torch.tensor(0), x))[1]


def assorted(x):
    low, high = x.split([1, 3], 1)
    values, places = high.max(1)
    image = F.interpolate(x[None, None], scale_factor=2).to(memory_format=torch.channels_last)
    picked = x[:, torch.tensor([0, 2])] / x.size(0) + (1 - low) ** 2 * (x.size(0) / 2)
    flat = (x + 1).contiguous().view(-1) * x.reshape(-1)
    filled = torch.full((x.size(0) // 2 + 1,), 2, dtype=torch.int32)
    return (
        values,
        places,
        F.avg_pool2d(image, 2),
        torch.where(picked > 1, picked, 0.0),
        flat,
        filled,
    )


@pytest.mark.parametrize(
    "make",
    [
        programs.Branching,
        programs.Regions,
        *(lambda f=f: nn.Sequential(programs.Function(f)) for f in (positive, looping, assorted)),
    ],
)
def test_what_a_program_may_hold(cpu_backend, form, make):
    sizes = ({0: Dim.AUTO},)
    fast = lower(form(export(make(), (torch.randn(5, 4),), dynamic_shapes=sizes)), torch.ones(5, 4))
    loaded = reloaded(fast)
    for x in (torch.rand(5, 4), torch.randn(4, 7).t() - 0.5):
        with counting() as growth, torch.autocast("cpu", torch.float16):
            result = loaded(x)
        assert_close(result, fast(x))
        assert growth["compiled_runs"] > 0


def test_a_programs_bools_and_sizes_promote_as_pythons_do(cpu_backend):
    def function(x):
        mask, rows = x > 0, x.size(0)
        return (
            torch.full((2,), True),
            torch.full((2,), rows > 3),
            mask.masked_fill(x > 1, False) & True,
            mask.eq(False),
            torch.where(mask, True, False),
            torch.add(rows / 4, x.amax()),
        )

    x = torch.randn(5, 4).half()
    program = export(nn.Sequential(programs.Function(function)), (x,), dynamic_shapes=ROWS)
    loaded = reloaded(lower(program, x))
    for given in (x, x[:2]):
        assert_close(loaded(given), function(given))


def test_a_programs_blocklist_names_what_the_model_called(form):
    fast = lower(form(export(mlp(), (X,), dynamic_shapes=ROWS)), X, blocklist=["aten::linear"])
    reports = [torch_glow.explain(module, X) for module in (fast, reloaded(fast))]
    assert len(reports[0].leftovers) == len(reports[1].leftovers) > 0


def test_a_program_that_torchscript_cannot_spell_is_refused():
    with pytest.raises(RuntimeError, match=r"cannot be saved.*view\.dtype"):
        saved(lower(exported(lambda x: x.view(torch.int32) + 1, X)))


@pytest.mark.parametrize("way", ["module", "exported"])
@pytest.mark.parametrize("kind", ["distilbert", "llama"])
@torch.no_grad()
def test_hugging_face(cpu_backend, kind, way):
    def inputs(batch, length):
        mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
        return {"input_ids": torch.randint(99, (batch, length)), "attention_mask": mask}

    model = source = tiny(kind, "ForMaskedLM" if kind == "distilbert" else None)
    if way == "exported":
        model.config.use_cache = False
        sizes = {name: {0: Dim.AUTO, 1: Dim.AUTO} for name in inputs(2, 5)}
        source = export(model, (), inputs(2, 5), dynamic_shapes=sizes)
    loaded, other = reloaded(lower(source, inputs(2, 5))), inputs(3, 9)
    with compiled() as growth:
        logits, *_ = loaded(**other)
    assert_close(logits, model(**other).logits, atol=1e-4, rtol=1e-4)
    assert growth["compiled_runs"] == 1


def by_torch_glow(model):
    return torch_glow.quantize(model, [X])


def dynamically(model):
    return torch.ao.quantization.quantize_dynamic(model)


def statically(model):
    wrapped = torch.ao.quantization.QuantWrapper(nn.Sequential(model[0], model[2], model[3])).eval()
    wrapped.qconfig = torch.ao.quantization.get_default_qconfig()
    prepared = torch.ao.quantization.prepare(wrapped)
    prepared(X)
    return torch.ao.quantization.convert(prepared)


@pytest.mark.parametrize("way", [lambda model: model, lambda model: traced(model, X), jit.script])
@pytest.mark.parametrize("quantize", [by_torch_glow, dynamically, statically])
@torch.no_grad()
def test_quantized_models(backend, quantize, way, request):
    if quantize is not by_torch_glow and not hasattr(torch, "quint8"):
        pytest.skip("this PyTorch has no quantized tensors")
    if quantize is not by_torch_glow:
        request.getfixturevalue("int8_products")
    fast = lower(way(quantize(mlp())), X, backend)
    loaded = reloaded(fast)
    for twin in (loaded, reloaded(loaded), pickle.loads(pickle.dumps(fast))):
        with compiled() as growth:
            assert torch.equal(twin(X[:2]), fast(X[:2]))
        assert growth["compiled_runs"] == 2
    assert not list(loaded.children()) and not list(loaded.buffers())


@pytest.mark.skipif(not hasattr(torch, "quint8"), reason="this PyTorch has no quantized tensors")
@pytest.mark.parametrize("quantize", [dynamically, statically])
def test_cuda_leaves_int8_products_to_pytorch(cuda_backend, quantize):
    fast = lower(model := quantize(mlp()), X, "CUDA")
    assert_close(reloaded(fast)(X), model(X))
    assert torch_glow.explain(fast, X).fused_fraction < 1


@pytest.mark.skipif(not hasattr(torch, "quint8"), reason="this PyTorch has no quantized tensors")
def test_captures_share_packed_weights():
    fast = lower(dynamically(nn.Sequential(nn.Linear(64, 64))), torch.ones(2, 64), "Interpreter")
    fast(torch.ones(2, 2, 64))
    assert list(map(len, records(saved(fast)).values())).count(64 * 64) == 1
