import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, traced

X = torch.linspace(-2, 2, 12).reshape(3, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).relu()

    @torch.jit.export
    def doubled(self, x):
        return self.linear(x) * 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = Block(), nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.rest(self.first(x) + 1).sin()


def spec_for(backend, *examples):
    spec, group = torch_glow.CompilationSpec(), torch_glow.CompilationGroup()
    spec.get_settings().set_glow_backend(backend)
    spec.compilation_groups_append(group)
    for example in examples:
        group.input_sets_append(torch_glow.input_specs_from_tensors([example]))
    return spec


def test_a_spec_keeps_what_it_is_given():
    item = torch_glow.InputSpec()
    item.set([2, 3], torch.int64)
    assert (item.get_dims(), item.get_elem_type()) == ([2, 3], 4)
    spec = spec_for("Interpreter", X)
    spec.get_fuser_settings().op_blacklist_append("aten::relu")
    spec.get_default_compilation_group_settings().backend_specific_opts_insert("key", "value")
    twin = pickle.loads(pickle.dumps(spec))
    assert twin == spec and twin.get_settings().get_glow_backend() == "Interpreter"
    assert twin.get_compilation_groups()[0].get_input_sets()[0][0].get_elem_type() == 6
    assert twin.get_default_compilation_group_settings().backend_specific_opts_at("key") == "value"
    with pytest.raises(ValueError, match="'key'"):
        torch_glow.to_glow(torch_glow.jit.script(Block()), spec)


def test_input_sets_are_compiled_ahead_under_their_groups_settings(backend):
    block, spec = Block(), spec_for(backend, X, X[:2])
    half = torch_glow.CompilationGroup()
    half.input_sets_append([torch_glow.input_spec_from_tensor(X[:1])])
    half.get_settings().set_convert_to_fp16(True)
    spec.compilation_groups_append(half)
    fast = torch_glow.to_glow(torch_glow.jit.script(block), spec)
    with compiled() as growth:
        assert_close((fast(X), fast(X[:2])), (block(X), block(X[:2])))
        assert 1e-6 < (fast(X[:1]) - block(X[:1])).abs().max() < 1e-2
    assert growth["plans_compiled"] == 0


def test_other_methods(backend):
    block = Block()
    fast = torch_glow.to_glow(torch_glow.jit.script(block), {"doubled": spec_for(backend, X)})
    with compiled():
        assert_close(fast.doubled(X), block.doubled(X))
    assert_close(fast(X), block(X))
    with pytest.raises(ValueError, match="no method 'absent'"):
        torch_glow.to_glow(torch_glow.jit.script(block), {"absent": spec_for(backend, X)})


def test_fuser_settings_apply_only_when_enabled():
    script, spec = traced(Block(), X), spec_for("Interpreter", X)
    spec.get_fuser_settings().op_blacklist_append("aten::relu")
    assert torch_glow.explain(torch_glow.to_glow(script, spec), X).fused_fraction == 1
    spec.get_settings().set_enable_fuser(True)
    assert torch_glow.explain(torch_glow.to_glow(script, spec), X).fused_fraction == 0.5


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("form", ["module", "traced", "scripted"])
@torch.no_grad()
def test_selective(backend, form, inplace):
    model, specs = Model(), {}
    expected = model(X)
    for path in ("first", "rest.1"):
        inputs = torch_glow.get_submod_inputs(model, path, X)
        spec = spec_for(backend, *inputs)
        specs[path] = (spec, inputs) if form == "module" else spec
    if form != "module":
        model = traced(model, X) if form == "traced" else torch_glow.jit.script(model)
    result = torch_glow.to_glow_selective(model, specs, inplace=inplace)
    assert (result is model) == inplace
    with compiled() as growth:
        assert_close((result(X), model(X)), (expected, expected))
    assert growth["compiled_runs"] == (4 if inplace else 2)
    with pytest.raises(ValueError, match="no submodule 'absent'"):
        torch_glow.to_glow_selective(model, {"absent": spec})


def test_submodule_inputs():
    model = Model()
    assert_close(torch_glow.get_submod_inputs(model, "rest", (X,)), (model.first(X) + 1,))


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.scale, self.shifts = 1.0, [0.0]

    def forward(self, x):
        return self.linear(x) * self.scale + self.shifts[-1]


class Meddling(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.part, self.way = Scaled(), way

    def forward(self, x):
        if self.way == "attribute":
            self.part.scale += 1
        elif self.way == "list":
            self.part.shifts.append(self.part.shifts[-1] + 1)
        else:
            self.part.linear.weight.data.mul_(2)
        return self.part(x)


@pytest.mark.parametrize("way", ["attribute", "list", "weight"])
def test_the_rest_of_a_script_may_change_a_lowered_part(backend, way):
    script = torch_glow.jit.script(Meddling(way).requires_grad_(False))
    fast = torch_glow.to_glow_selective(script, {"part": spec_for(backend)})
    loaded = torch_glow.jit.load(io.BytesIO(fast.save_to_buffer()))
    for _ in range(3):
        with compiled():
            result = fast(X)
        assert_close([result, loaded(X)], [script(X)] * 2)
