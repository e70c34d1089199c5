"""A lowered module goes through TorchScript's files, and then needs no Python."""

import copy
import dataclasses
import gc
import io
import pickle
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, counting, traced
from tests.test_capture import READS, Function, Stateful
from tests.test_lower import FORMS as MODULE_FORMS
from tests.test_lower import X, assert_threads_agree, mlp, wide
from tests.test_to_glow import Block, Model, spec_for
from torch_glow import jit, lower

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")
REFUSAL = "No graph that was saved"
FORMS = MODULE_FORMS | {
    "exported": lambda model: export(model, (X,), dynamic_shapes=({0: Dim("rows")},))
}


def saved(module):
    file = io.BytesIO()
    jit.save(module, file)
    return file.getvalue()


def reloaded(module, **options):
    return jit.load(io.BytesIO(saved(module)), **options)


def records(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("form", FORMS)
def test_it_stays_lowered_with_its_settings(backend, form):
    model = mlp()
    fast = lower(FORMS[form](model), X, backend, convert_to_fp16=True)
    with torch_glow.settings(blocklist=["aten::linear"]):
        loaded = reloaded(fast)
        assert isinstance(loaded, torch.jit.ScriptModule)
        frozen = jit.freeze(loaded.eval())
        for twin in (loaded, reloaded(loaded), copy.deepcopy(loaded), frozen, reloaded(frozen)):
            for x in (X, torch.randn(7, 4), X):
                with compiled() as growth:
                    result = twin(x)
                assert growth["compiled_runs"] == 1 and not result.requires_grad
                assert torch.equal(result, fast(x)) and not torch.equal(result, model(x))
    with pytest.raises(RuntimeError, match="no_grad"):
        loaded(X.clone().requires_grad_())


@pytest.mark.parametrize("form", ["module", "scripted", "exported"])
def test_a_copy_that_was_never_called_can_be_saved(form):
    model = mlp()
    fast = lower(FORMS[form](model), X, "Interpreter")
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_close(reloaded(twin)(X), model(X))


def test_after_a_change_of_dtype_it_needs_a_call():
    model = mlp()
    fast = lower(model, X, "Interpreter").double()
    with pytest.raises(RuntimeError, match="has not been called yet"):
        saved(fast)
    fast(X.double())
    assert_close(reloaded(fast)(X.double()), model.double()(X.double()))


def test_paths_and_extra_files(tmp_path):
    model, path = mlp(), tmp_path / "mon modèle (1).pt"
    jit.save(lower(model, X, "Interpreter"), path, {"labels": "cat"})
    extra = {"labels": ""}
    with path.open("rb") as file:
        for place in (path, str(path), file):
            assert_close(jit.load(place, "cpu", extra)(X), model(X))
    assert extra == {"labels": b"cat"}


def test_a_function_keeps_its_defaults_and_its_python_numbers(backend):
    def scaled(x, scale: float = 2.0, names: list[str] | None = None):
        return {"y": x * scale}

    loaded = reloaded(lower(jit.script(scaled), X))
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
        fast = lower(model, x)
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


def test_a_scripted_modules_own_hooks(backend):
    def before(module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        return (inputs[0] * 2,)

    def after(module, inputs: tuple[torch.Tensor], result):
        return result + inputs[0]

    model = Block()
    model.register_forward_pre_hook(before)
    model.register_forward_hook(after)
    fast = lower(jit.script(model), X)
    for twin in (fast, reloaded(fast), copy.deepcopy(fast)):
        with compiled():
            assert_close(twin(X), model(X))


@pytest.mark.parametrize("name", READS)
@torch.no_grad()
def test_a_baked_in_read_never_gives_a_wrong_answer(name):
    function, example = READS[name], X + 0.25
    fast = lower(Function(function), example, "Interpreter")
    first = reloaded(fast)
    assert_close(first(example), function(example))
    others = [-example, example[:2], torch.randn(6, 4), example.double(), example[None]]
    for x in [*others, example.t().contiguous().t()]:
        try:
            expected = function(x)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        try:
            result = first(x)
        except RuntimeError as error:
            assert REFUSAL in str(error)
        else:
            assert_close(result, expected)
        fast(x)
        assert_close(reloaded(fast)(x), expected)


def test_it_tries_each_capture_and_then_gives_the_causes(backend):
    def signed(x):
        return x + 1 if x.size(0) > 2 else x - 1

    fast = lower(Function(signed), X)
    line = f"{__file__}:{signed.__code__.co_firstlineno + 1}"
    with pytest.raises(RuntimeError, match=f"reads False where it read True.*{line}"):
        reloaded(fast)(X[:1])
    fast(X[:2])
    loaded = reloaded(fast)
    for x in (X, X[:1], X[:2], torch.randn(9, 4)):
        with compiled():
            assert_close(loaded(x), signed(x))
    with pytest.raises(RuntimeError, match=r"`args0` was a Float.* now is a Double tensor"):
        loaded(X.double())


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
    fast = lower(model, X)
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


def test_a_save_that_fails_leaves_the_old_file(tmp_path):
    class InPython(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    model, path, link = mlp(), tmp_path / "model.pt", tmp_path / "latest.pt"
    path.touch(0o600)
    link.symlink_to(path)
    jit.save(lower(model, X, "Interpreter"), link)
    unsavable = nn.Sequential(Function(InPython.apply))
    fast = lower(unsavable, X, "Interpreter")
    for save in (fast.save, lambda to: jit.save(traced(unsavable, X), to)):
        with pytest.raises(RuntimeError, match="Could not export Python function"):
            save(link)
    assert_close(jit.load(path)(X), model(X))
    assert set(tmp_path.iterdir()) == {path, link} and path.stat().st_mode & 0o777 == 0o600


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
    fast = lower(export(model, (x,)) if form == "exported" else model, x)
    assert fast(x).tolist() == [1, 1]
    with torch.inference_mode():
        loaded = reloaded(fast)
    assert [loaded(x)[0].item() for _ in range(2)] == [2, 3]
    frozen = reloaded(jit.freeze(copy.deepcopy(loaded).eval()))
    for twin in (reloaded(loaded), copy.deepcopy(loaded), lower(loaded, x), frozen, loaded):
        with counting() as growth:
            assert [twin(x)[0].item() for _ in range(2)] == [4, 5]
        # PyTorch runs a group that writes to one of two overlapping inputs.
        assert growth["fallback_runs" if form == "viewing" else "compiled_runs"] >= 2
    assert fast(x).tolist() == [2, 2]


def test_a_scripted_part_keeps_its_views(backend):
    x, model = torch.ones(2), Viewing()
    fast = lower(nn.Sequential(jit.script(Viewing())), x)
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
    fast = lower(jit.script(Attributes()), X)
    twins = [reloaded(fast), copy.deepcopy(fast), lower(reloaded(fast), X), fast]
    for _ in range(2):
        assert_close([twin(X) for twin in twins], [model(X)] * len(twins))


def test_a_capture_that_fails_leaves_no_trace(backend):
    def step(self, x):
        self.total += torch.rand(2)
        x += 1
        return self.total * 1 if x.sum() > 0 else -self.total

    model = Stateful(step)
    fast = lower(model, torch.ones(2))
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


def test_the_file_holds_each_weight_once_as_the_model_has_it(backend):
    model, x = wide(), torch.randn(3, 256)
    fast = lower(model, x)
    fast(x[0]), fast(x[None])
    methods = {"forward": spec_for(backend), "again": spec_for(backend)}
    script = jit.trace_module(Twice(model), dict.fromkeys(methods, x))
    frozen = jit.freeze(traced(model, x))
    weights = {bytes(weight.untyped_storage()) for weight in model.parameters()}
    for lowered in (fast, torch_glow.to_glow(script, methods), lower(frozen, x)):
        stored = records(saved(lowered))
        large = [data for name, data in stored.items() if name.startswith(("data/", "constants/"))]
        assert sorted(data for data in large if len(data) > 8) == sorted(weights)
        assert all(b"glow.FusionGroup" not in data for data in stored.values())


class Twice(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)

    def again(self, x):
        return -self.model(x)


@pytest.mark.parametrize("form", ["module", "scripted"])
def test_input_sets_keep_their_own_settings(backend, form):
    block, spec, half = Block(), spec_for(backend, X), torch_glow.CompilationGroup()
    half.input_sets_append(torch_glow.input_specs_from_tensors([X[:1]]))
    half.get_settings().set_convert_to_fp16(True)
    spec.compilation_groups_append(half)
    loaded = reloaded(torch_glow.to_glow(FORMS[form](block), spec))
    for _ in range(2):
        with compiled():
            assert_close((loaded(X), loaded(X[:2])), (block(X), block(X[:2])))
            assert 1e-6 < (loaded(X[:1]) - block(X[:1])).abs().max() < 1e-2


@pytest.mark.parametrize("names", [("forward", "doubled"), ("doubled",)])
def test_other_methods(backend, names):
    block = Block()
    fast = torch_glow.to_glow(jit.script(block), dict.fromkeys(names, spec_for(backend, X)))
    for twin in (reloaded(fast), pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        with compiled() as growth:
            assert_close((twin(X), twin.doubled(X)), (block(X), block.doubled(X)))
        assert growth["compiled_runs"] == len(names)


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


def test_lowering_and_explaining_a_loaded_module(backend):
    model = mlp()
    loaded = reloaded(lower(model, X, convert_to_fp16=True, blocklist=["aten::relu"]))
    assert [node.kind for node in torch_glow.explain(loaded, X).leftovers] == ["aten::relu"]
    fast = lower(loaded, X, backend)
    for twin in (fast, reloaded(fast), pickle.loads(pickle.dumps(fast))):
        with compiled() as growth:
            assert_close(twin(X), model(X))
        assert growth["compiled_runs"] == 1
    assert not torch.allclose(loaded(X), model(X), 0, 1e-6)


def test_map_location_moves_weights_and_the_devices_that_were_captured():
    class Positions(Block):
        def forward(self, x):
            return self.linear(x) * 0.5 + torch.arange(x.size(1), device=x.device)

    for model in (Positions(), export(Positions(), (X,))):
        loaded = reloaded(lower(model, X, "Interpreter"), map_location="meta")
        assert loaded(X.to("meta")).is_meta
        with pytest.raises(RuntimeError, match=r"on meta, and now is .* on cpu"):
            loaded(X)


def test_threads_share_a_loaded_module(backend):
    model = nn.Sequential(mlp(), Function(lambda x: x + 1 if x.size(0) > 2 else x - 1))
    fast = lower(model, X)
    fast(X[:1])
    loaded = reloaded(fast)

    assert_threads_agree(loaded, model, threads=4, calls=50)


def test_saving_keeps_nothing_alive(backend):
    fast = lower(mlp(), X)
    storage = torch.multiprocessing.reductions.StorageWeakRef(
        next(fast.parameters()).untyped_storage()
    )
    saved(fast)
    del fast
    gc.collect()
    assert storage.expired()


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
