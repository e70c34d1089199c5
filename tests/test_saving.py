"""A lowered module goes through TorchScript's files, and then needs no Python."""

import copy
import errno
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.export import export
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, traced
from tests.reloading import FORMS, REFUSAL, records, reloaded, saved
from tests.test_capture import READS, Function
from tests.test_lower import X, assert_threads_agree, mlp, wide
from tests.test_to_glow import Block, spec_for
from torch_glow import jit, lower

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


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


def test_a_scripted_modules_own_hooks(backend):
    def before(module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        return (inputs[0] * 2,)

    def after(module, inputs: tuple[torch.Tensor], result):
        return result + inputs[0]

    model = Block()
    model.register_forward_pre_hook(before)
    model.register_forward_hook(after)
    fast = lower(jit.script(model), X, backend)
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

    fast = lower(Function(signed), X, backend)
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


def test_a_file_that_is_mounted_by_itself_is_written_in_place(tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EBUSY, "Device or resource busy")

    model, path = mlp(), tmp_path / "model.pt"
    path.touch()
    monkeypatch.setattr(type(path), "replace", refuse)
    jit.save(lower(model, X, "Interpreter"), path)
    assert_close(jit.load(path)(X), model(X))


def test_the_file_holds_each_weight_once_as_the_model_has_it(backend):
    model, x = wide(), torch.randn(3, 256)
    fast = lower(model, x, backend)
    fast(x[0]), fast(x[None])
    methods = {"forward": spec_for(backend), "again": spec_for(backend)}
    script = jit.trace_module(Twice(model), dict.fromkeys(methods, x))
    frozen = jit.freeze(traced(model, x))
    weights = {bytes(weight.untyped_storage()) for weight in model.parameters()}
    for lowered in (fast, torch_glow.to_glow(script, methods), lower(frozen, x, backend)):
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
    fast = lower(model, X, backend)
    fast(X[:1])
    loaded = reloaded(fast)

    assert_threads_agree(loaded, model, threads=4, calls=50)


def test_saving_keeps_nothing_alive(backend):
    fast = lower(mlp(), X, backend)
    storage = torch.multiprocessing.reductions.StorageWeakRef(
        next(fast.parameters()).untyped_storage()
    )
    saved(fast)
    del fast
    gc.collect()
    assert storage.expired()
