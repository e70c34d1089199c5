"""What a group does on each call: guards, aliasing, live weights and fallbacks."""

import concurrent.futures
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled, counting, falling_back, scripted, traced

LENGTHS = [1, 133, 100_003]


@pytest.fixture(autouse=True)
def fusing(fresh_state):
    with torch.no_grad(), torch_glow.settings(fusion=True, backend="Interpreter"):
        yield


def affine(x):
    return x * 2 + 1


def layouts():
    x = torch.randn(2, 3, 4, 5)
    return {
        "channels_last": x.contiguous(memory_format=torch.channels_last),
        "transposed": x.transpose(1, 3).contiguous().transpose(1, 3),
        "expanded": x[:, :1].expand_as(x),
        "unaligned": torch.randn(121)[1:].view_as(x),
        "negated": torch.complex(x, x).conj().imag,
    }


@pytest.mark.parametrize("layout", layouts())
def test_layout(backend, layout):
    x, warm = layouts()[layout], torch.randn(2, 3, 4, 5)
    fused = traced(affine, warm)
    fused(warm)
    for _ in range(4):
        with compiled():
            assert_close(fused(x), affine(x), check_stride=True)


@pytest.mark.parametrize("length", LENGTHS)
def test_outputs_are_fresh(backend, length):
    x = torch.randn(length)
    kept, fused = x.clone(), traced(lambda x: x * 1.0 - 0.0, x)
    with compiled():
        fused(x).zero_()
        first = fused(x)
        fused(x + 1)
    assert torch.equal(x, kept) and torch.equal(first, kept)


def test_outputs_are_views_exactly_where_eagers_are(backend):
    def views(x):
        y = x.sin()
        return x[1:], x.contiguous(), y, y.t(), x.t().reshape(-1)

    x = torch.randn(4, 4)[1:]
    with compiled():
        ours = traced(views, x)(x)
    assert_close(ours, views(x), check_stride=True)
    assert ours[0].data_ptr() == x[1:].data_ptr() and ours[1] is x
    assert ours[3]._base is ours[2] and ours[4]._base is not x._base


@pytest.mark.parametrize("length", LENGTHS)
def test_writes_reach_the_inputs(backend, length):
    def bump(x, y):
        return y.add_(x)

    x, y = torch.ones(length), torch.zeros(2 * length)[::2]
    fused = scripted(bump)
    for call in range(1, 5):
        version = y._version
        with compiled():
            assert fused(x, y) is y
        assert torch.equal(y, x * call) and y._version > version


def test_aliased_inputs(backend):
    def aliased(x, y):
        b = x * 2
        y.add_(5)
        return b + x * 2

    fused = scripted(aliased)
    with compiled():
        assert fused(torch.ones(4), torch.ones(2)).tolist() == [4, 4, 4, 4]
    x = torch.ones(4)
    assert fused(x, x[2:]).tolist() == [4, 4, 14, 14]
    with pytest.raises(RuntimeError, match="single memory location"):
        fused(torch.ones(4), torch.ones(1).expand(2))


def conv_net():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(72, 5)
    ).eval()


CHANGES = {
    "in_place": lambda m: m[0].weight.mul_(2),
    "through_data": lambda m: m[3].weight.data.mul_(2),
    "one_element": lambda m: m[0].weight.data[3, 1, 1].narrow(0, 1, 1).fill_(9),
    "statistics": lambda m: m[1].running_mean.add_(1),
    "state_dict": lambda m: m.load_state_dict(conv_net().state_dict()),
    "new_storage": lambda m: setattr(m[3].weight, "data", torch.randn(72, 5).t()),
}


@pytest.mark.parametrize("script", [False, True])
def test_weights_are_live(backend, script):
    model, x = conv_net(), torch.randn(2, 3, 5, 5)
    fused = torch_glow.jit.script(model) if script else traced(model, x)
    for change in CHANGES.values():
        before = fused(x)
        change(model)
        with compiled():
            assert_close(fused(x), model(x), atol=1e-4, rtol=1e-4)
        assert not torch.allclose(fused(x), before)


def test_instances_of_one_class_keep_their_own_weights(backend):
    models, x = [conv_net(), conv_net()], torch.randn(2, 3, 5, 5)
    scripts = [torch_glow.jit.script(model) for model in models]
    for model, script in list(zip(models, scripts, strict=True)) * 2:
        with compiled():
            assert_close(script(x), model(x), atol=1e-4, rtol=1e-4)


def test_a_dropped_module_loses_its_weights(backend):
    model, x = conv_net(), torch.randn(2, 3, 5, 5)
    weight, fused = StorageWeakRef(next(model.parameters()).untyped_storage()), traced(model, x)
    with compiled():
        fused(x)
    del model, fused
    gc.collect()
    assert weight.expired()


def test_tensors_that_a_trace_closes_over_are_live(backend):
    weight, shift, x = torch.randn(4, 4), torch.tensor(1.0), torch.randn(3, 4)
    fused = traced(lambda x: torch.maximum(x @ weight, shift), x)
    for _ in range(3):
        with compiled():
            assert_close(fused(x), torch.maximum(x @ weight, shift))
        weight.data.mul_(2)
        shift.data.add_(1)


def test_a_size_that_is_scaled_by_a_float(backend):
    def shrink(x):
        return F.interpolate(x.sin(), scale_factor=0.4, recompute_scale_factor=True)

    fused, x = traced(shrink, torch.randn(1, 2, 10)), torch.randn(1, 2, 23)
    with compiled() as growth:
        assert_close(fused(x), shrink(x))
    assert growth["compiled_runs"] == 1


def test_a_buffer_that_the_group_writes(backend):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x) * 2

    fused = torch_glow.jit.script(Total())
    with compiled():
        assert [fused(torch.ones(3))[0].item() for _ in range(4)] == [2, 4, 6, 8]


def test_a_frozen_module_prepares_its_weights_once(cpu_backend):
    model, x = conv_net(), torch.randn(2, 3, 5, 5)
    frozen = torch_glow.jit.freeze(traced(model, x))
    frozen(x)
    with compiled() as growth:
        assert_close(frozen(x), model(x))
    assert growth["weights_prepared"] == 0


def test_a_frozen_module_does_not_follow_its_original(backend):
    model, x = torch.nn.Linear(64, 64).eval(), torch.randn(8, 64)
    frozen, expected = torch_glow.jit.freeze(traced(model, x)), model(x)
    frozen(x)
    for weight in model.parameters():
        weight.data.add_(1)
    with compiled():
        assert_close(frozen(x), expected)
        assert_close(frozen(x[:3]), expected[:3])
        # The executor shows the pass a new graph for another rank.
        assert_close(frozen(x[None]), expected[None])


class GivingWeight(torch.nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight), self.weight


def test_a_frozen_module_owns_a_weight_that_it_returns(backend):
    model, x = GivingWeight(64, 64).eval(), torch.randn(8, 64)
    frozen, expected = torch_glow.jit.freeze(torch_glow.jit.script(model)), model(x)[0]
    frozen(x)
    model.weight.data.add_(1)
    with compiled():
        assert_close(frozen(x)[0], expected)


class Sliced(torch.nn.Module):
    """Freezing leaves a list of weights, and a view with gaps."""

    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(16, 16)
        self.weight = torch.nn.Parameter(torch.randn(16, 32))

    def forward(self, x):
        return self.lstm(x * self.weight[:3, :16])[0]


@pytest.mark.parametrize("is_lowered", [False, True])
def test_a_frozen_module_owns_its_lists_and_views(backend, is_lowered):
    model, x = Sliced().eval(), torch.randn(2, 3, 16)
    frozen, expected = torch_glow.jit.freeze(torch_glow.jit.script(model)), model(x)
    frozen = torch_glow.lower(frozen, x, backend) if is_lowered else frozen
    frozen(x)
    for weight in model.parameters():
        weight.data.add_(1)
    with compiled():
        assert_close(frozen(x), expected)


def noise(x, training: bool):
    return F.dropout(x.sin(), 0.5, training) - F.dropout(x.sin(), 0.5, training)


@pytest.mark.parametrize("script", [False, True])
def test_randomness(backend, script):
    x = torch.rand(133) + 1
    trace = traced(lambda x: noise(x, True), x)
    fused = scripted(noise) if script else lambda x, _: trace(x)
    for seed in range(4):
        draws = []
        for function in (fused, noise):
            torch.manual_seed(seed)
            with counting() as growth:
                draws.append((function(x, True), torch.rand(3)))
            assert growth["compiled_runs"] > 0 or function is noise
        assert_close(*draws)
        assert draws[0][0].any()


def test_autocast(backend):
    def layer(x, w):
        return (x @ w).relu()

    x, w = torch.randn(3, 4), torch.randn(4, 4)
    fused = traced(layer, x, w)
    with torch_glow.settings(fusion=False):
        plain = traced(layer, x, w)
    for enabled in (False, True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            with torch_glow.settings(fusion=False):
                expected = plain(x, w)
            with counting() as growth:
                assert_close(fused(x, w), expected)
        assert enabled or growth["compiled_runs"] == 1


def weighted(x, weights: list[torch.Tensor]):
    return (x * weights[0] + 1).sum()


@pytest.mark.filterwarnings("ignore:.*no_grad")
@pytest.mark.parametrize("passed", ["directly", "in_list", "in_closure"])
@pytest.mark.parametrize("order", [(False, True, False), (True, False, True)])
def test_gradients(backend, passed, order):
    x, w = torch.tensor([2.0, 3.0]), torch.ones(2)
    script, arguments = {
        "directly": (traced(lambda x, w: weighted(x, [w]), x, w), (x, w)),
        "in_list": (scripted(weighted), (x, [w])),
        "in_closure": (traced(lambda x: weighted(x, [w]), x), (x,)),
    }[passed]
    with compiled():
        script(*arguments)
    for needed in order * 2:
        w.requires_grad_(needed).grad = None
        with torch.enable_grad():
            result = script(*arguments)
        assert result == 7 and (result.grad_fn is not None) == needed
        if needed:
            result.backward()
            assert w.grad.tolist() == [2, 3]


class Subclass(torch.Tensor):
    pass


def dual(fused):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fused(forward_ad.make_dual(torch.ones(3), torch.ones(3))))


def squared(x):
    return x * x * 2


SPECIAL_CALLS = {
    "complex": lambda f: f(torch.ones(3) * 1j),
    "sparse": lambda f: f(torch.eye(3).to_sparse()).to_dense(),
    "meta": lambda f: f(torch.ones(3, device="meta")).shape,
    "subclass": lambda f: f(torch.ones(3).as_subclass(Subclass)),
    "nested": lambda f: f(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])).unbind(),
    "vmap": lambda f: torch.vmap(lambda x: f(x))(torch.ones(2, 3)),
    "forward_ad": dual,
    "traced": lambda f: traced(lambda x: f(x) + 1, torch.ones(3))(torch.arange(3.0)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", SPECIAL_CALLS)
def test_special_calls_give_what_torchscript_gives(backend, case):
    def outcome():
        script = scripted(squared)
        script(torch.ones(3))
        try:
            return SPECIAL_CALLS[case](script)
        except RuntimeError as error:
            return hash(type(error))

    ours = outcome()
    torch_glow.disableFusionPass()
    torch._C._jit_set_profiling_executor(False)
    try:
        assert_close(ours, outcome())
    finally:
        torch._C._jit_set_profiling_executor(True)


def test_a_node_that_declines_is_run_alone(backend):
    def masked(x):
        y = x.sin()
        return y[y > 0].view(-1, 1).cos() * x.size(0)

    x = torch.randn(133)
    fused = traced(masked, x)
    for _ in range(2):
        x = torch.randn(133)
        with falling_back() as growth:
            assert_close(fused(x), masked(x))
        assert growth["compiled_runs"] == 2


def test_strict_mode_gives_the_reason():
    fused = traced(affine, torch.ones(3))
    with torch_glow.settings(strict=True):
        with compiled():
            fused(torch.ones(3))
        with pytest.raises(RuntimeError, match=r"strict mode.*complex"):
            fused(torch.ones(3) * 1j)


def test_bad_input_raises_and_the_next_call_works(backend):
    def lookup(table, ids, total):
        total.add_(1)
        return F.embedding(ids, table) + total

    table, total, fused = torch.randn(5, 2), torch.zeros(2), scripted(lookup)
    with pytest.raises(RuntimeError, match="index out of range"):
        fused(table, torch.tensor([0, 5]), total)
    assert total.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="must match the size"):
        fused(table, torch.tensor([0, 4]), torch.zeros(3))
    with compiled():
        assert_close(fused(table, torch.tensor([0, 4]), total), table[[0, 4]] + 2)


def test_the_default_dtype_is_read_on_each_call(backend):
    fused, x = traced(torch.sin, torch.arange(3)), torch.arange(3)
    assert fused(x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        with compiled():
            assert fused(x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def scaled(x, factor: float):
    return (x * factor).relu() + 1


def test_threads_on_a_cold_function(backend):
    fused = scripted(scaled)

    def work(number):
        x = torch.arange(1.0 + 37 * number)
        expected = scaled(x, number + 2.0)
        return all(torch.equal(fused(x, number + 2.0), expected) for _ in range(1000))

    with compiled() as growth, concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert (growth["compiled_runs"], growth["plans_compiled"]) == (8000, 8)


def test_many_lengths_and_scalars_take_a_handful_of_compiles(cpu_backend):
    fused = scripted(scaled)
    with compiled() as growth:
        for step in range(200):
            x = torch.randn(step + 1)
            assert_close(fused(x, 1.5), scaled(x, 1.5))
        for step in range(200):
            assert_close(fused(x, step / 7), scaled(x, step / 7))
    assert growth["kernels_compiled"] <= 12


def test_comparing_with_pytorch_reports_only_differences(backend):
    def layer(x, w, total):
        return x @ w + total.add_(1)

    x, w, total = torch.randn(8, 8), torch.randn(8, 8), torch.zeros(8)
    fused = scripted(layer)
    torch_glow.enable_jit_vs_glow_compare()
    torch_glow.enable_accept_all_layout()
    with warnings.catch_warnings(), compiled():
        warnings.simplefilter("error")
        assert_close(fused(x, w, total), x @ w + 1)
    assert total.tolist() == [1] * 8
    with torch_glow.settings(fp16=True), pytest.warns(UserWarning, match="differs from PyTorch"):
        fused(x * 1e5, w, total)


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_tensors_that_start_at_any_byte(backends, offset):
    def moved(tensor):
        file = bytearray(offset) + tensor.detach().numpy().tobytes()
        return torch.frombuffer(file, dtype=tensor.dtype, offset=offset).view(tensor.shape)

    layers = nn.Embedding(9, 70), nn.Conv1d(5, 40, 3), nn.LayerNorm(68), nn.Linear(68, 33)
    model, x = nn.Sequential(*layers), moved(torch.randint(9, (2, 5)))
    for weight in model.parameters():
        weight.data = moved(weight)
    for backend in set(backends) - {"CUDA"}:
        with torch_glow.settings(fusion=True, backend=backend), torch.no_grad():
            fast = traced(model, x)
            with compiled():
                assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
