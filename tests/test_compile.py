"""torch.compile(backend="glow") for inference."""

import gc
import math
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing import assert_close

import torch_glow
from observing import compiled, counting, falling_back, run_python
from torch_glow._explain import observe


@pytest.fixture(autouse=True)
def inference(fresh_dynamo):
    with torch.no_grad():
        yield


def glow(model, **arguments):
    return torch.compile(model, backend="glow", **arguments)


def check(function, *inputs, **arguments):
    """Returns the report of a first call, which a backend must run and eager agree with."""
    expected = function(*inputs)
    with compiled():
        actual, report = observe(lambda: glow(function, **arguments)(*inputs))
    assert_close(actual, expected, check_stride=True, atol=1e-5, rtol=1e-5)
    return report


def left(report):
    return {node.kind for node in report.leftovers}


def fused(report):
    return {kind for group in report.groups for kind in group.kinds}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)
        self.layer_norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 4)
        self.eval()

    def forward(self, x):
        x = self.norm(self.conv(x)).relu_()
        x = self.linear(self.layer_norm(x.mean((2, 3))))
        return F.gelu(x + 1).softmax(-1)


def image():
    return torch.randn(2, 3, 10, 10)


def test_the_entry_point_needs_no_import_and_no_torchscript():
    result = run_python("""
        import sys, torch
        assert "torch_glow" not in sys.modules
        y = torch.compile(lambda x: (x + 1).relu(), backend="glow")(torch.tensor([-2.0, 1.0]))
        assert y.tolist() == [0, 2]
        import torch_glow
        assert torch_glow.stats()["compiled_runs"] == 1 and not torch_glow.getFusionPassEnabled()
        assert not torch.jit._state._python_cu.get_functions()
    """)
    assert result.returncode == 0, result.stderr


def test_a_model_is_one_group_from_its_first_call(backend):
    report = check(Net(), image(), fullgraph=True)
    assert [group.backend for group in report.groups] == [backend]
    assert report.fused_fraction == 1


def test_unsupported_operators_stay_between_groups(backend):
    def function(x):
        return torch.fft.rfft(x.sin() * 2).abs().sqrt() + x.cos()[:, :5]

    report = check(function, torch.randn(3, 8))
    assert left(report) == {"aten::fft_rfft", "aten::abs"}
    assert len(report.groups) == 2
    assert all(node.source.startswith(__file__) for node in report.leftovers)


def test_a_rule_that_declines_leaves_only_its_nodes(backend):
    def function(x, w):
        for _ in range(3):
            x = F.conv1d(x + 1, w) % 7
        return x

    x, w = torch.randint(9, (1, 2, 12)), torch.randint(3, (2, 2, 3))
    fast = glow(function)
    with counting() as growth:
        result, report = observe(lambda: fast(x, w))
    assert_close(result, function(x, w))
    assert [node.kind for node in report.leftovers] == ["aten::conv1d"] * 3
    assert (growth["compiled_runs"], growth["fallback_runs"]) == (4, 1)
    with torch_glow.settings(strict=True), pytest.raises(RuntimeError, match=r"strict.*conv1d"):
        fast(x, w)


def test_bad_data_gets_eagers_exception(backend):
    table = nn.Embedding(4, 3)
    fast = glow(lambda ids: table(ids) * 2)
    with falling_back(), pytest.raises(IndexError):
        fast(torch.tensor([1, 4]))
    with compiled():
        assert_close(fast(torch.tensor([1, 3])), table.weight[[1, 3]] * 2)


def test_graph_breaks(backend):
    def function(x):
        y = x.tanh() * 3
        if y.sum() > 0:
            return y.exp() + 1
        return y.abs() - 1

    for x in (torch.ones(5), -torch.ones(5)):
        assert len(check(function, x).groups) == 2


def test_dynamic_sizes_need_one_graph_and_never_split_it(backend):
    def function(x, bias):
        y = (x + bias).flatten(1)
        y = torch.cat([y, y], 1)
        return y[:, : y.shape[1] // 3] / math.sqrt(x.shape[1]) + y.shape[1], y.shape[1]

    fast = glow(function, dynamic=True, fullgraph=True)
    for number, (rows, columns) in enumerate([(3, 5), (7, 2), (4, 133)]):
        x, bias = torch.randn(rows, columns, 6), torch.randn(6)
        stance = "fail_on_recompile" if number else "default"
        with compiled() as growth, torch.compiler.set_stance(stance):
            assert_close(fast(x, bias), function(x, bias))
        assert growth["compiled_runs"] == 1


def test_a_number_that_keeps_changing_needs_no_more_plans(backend):
    fast, x = glow(lambda x, scale: (x * scale).sin()), torch.randn(9)
    fast(x, 0.5), fast(x, 1.5)
    with compiled() as growth:
        for scale in (2.5, 3.25, -1.0):
            assert_close(fast(x, scale), (x * scale).sin())
    assert growth["plans_compiled"] == 0


def test_shapes_that_depend_on_data(backend):
    def function(x):
        chosen = x[x > 0] * 2
        return chosen.exp().sum() / chosen.shape[0] + x.max().item()

    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        for _ in range(2):
            x = torch.randn(20)
            with compiled() as growth:
                assert_close(glow(function, fullgraph=True)(x), function(x))
            assert growth["compiled_runs"] >= 2


@pytest.mark.parametrize("order", [(False, True, False), (True, True, False)])
def test_inputs_are_written_whether_or_not_they_overlap(backend, order):
    def function(x, y):
        doubled = x * 2
        y.add_(5)
        x[1].zero_()
        return doubled + x * 2, y[:2]

    def inputs(aliased):
        x = torch.ones(4)
        return x, x[2:] if aliased else torch.ones(2)

    fast = glow(function)
    for aliased in order:
        ours, theirs = inputs(aliased), inputs(aliased)
        with falling_back() if aliased or order[0] else compiled():
            actual = fast(*ours)
        assert_close((actual, ours), (function(*theirs), theirs))
        assert actual[1].data_ptr() == ours[1].data_ptr() and ours[1]._version > 0


def diagonal(x):
    return x.sum(0) + x.fill_diagonal_(3)


def row_and_diagonal(x):
    x[0] = 1
    return diagonal(x)


def all_and_diagonal(x):
    return diagonal(x.add_(1))


def fixed_window(x):
    return x.as_strided((2,), (1,), 5) * 2


@pytest.mark.parametrize("function", [diagonal, row_and_diagonal, all_and_diagonal, fixed_window])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("offsets", [(0, 4, 0), (4, 0, 2)])
def test_an_input_may_move_in_its_storage(backend, function, dynamic, offsets):
    fast = glow(function, dynamic=dynamic)
    for offset in offsets:
        ours, theirs = torch.arange(24.0), torch.arange(24.0)
        with counting() as growth:
            actual = fast(ours[offset:][:16].view(4, 4))
        assert_close((actual, ours), (function(theirs[offset:][:16].view(4, 4)), theirs))
        assert growth["compiled_runs"] > 0 or offset != offsets[0]


def test_a_write_waits_for_what_pytorch_reads(backend):
    def function(x):
        spectrum = torch.fft.fft(x).real
        x.mul_(3)
        return spectrum + 1

    ours = torch.randn(8)
    theirs = ours.clone()
    with compiled():
        assert_close((glow(function)(ours), ours), (function(theirs), theirs))


def test_a_write_is_compiled_although_an_earlier_group_made_a_view_of_its_target(backend):
    def function(x):
        view = x.t()
        y = view + torch.fft.fft(view * 2).real
        x.add_(y)
        return y

    ours = torch.randn(3, 3)
    theirs = ours.clone()
    with compiled():
        assert_close((glow(function)(ours), ours), (function(theirs), theirs))


def test_an_assertion_holds_with_nothing_to_compute_beside_it(backend):
    def function(x, is_ready, count):
        torch._assert_async(is_ready, "not ready")
        torch._check(count.item() <= 5)
        return torch.fft.fft(x)

    fast, x = glow(function, fullgraph=True), torch.ones(4)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        with compiled():
            fast(x, torch.tensor(True), torch.tensor([5]))
        with pytest.raises(RuntimeError, match="not ready"):
            fast(x, torch.tensor(False), torch.tensor([5]))
        with pytest.raises(RuntimeError, match="<= 5"):
            fast(x, torch.tensor(True), torch.tensor([6]))


def test_outputs_are_fresh_or_views_as_in_eager(backend):
    def function(x):
        y = x * 1.0
        return y, y[1], x.t(), x, x.clone(), None, 3

    x, fast = torch.randn(3, 4), glow(function)
    with compiled():
        y, row, transposed, same, copy, none, three = fast(x)
    assert same is x and transposed._base is x and (none, three) == (None, 3)
    assert row.data_ptr() == y[1].data_ptr()
    assert len({t.data_ptr() for t in (x, y, copy, fast(x)[0])}) == 4


def test_autocast(backend):
    model, x = Net(), image()
    fast = glow(model)
    for is_on in (False, True, False):
        with torch.autocast("cpu", torch.bfloat16, is_on), compiled():
            assert_close(fast(x), model(x), atol=2e-2 if is_on else 1e-5, rtol=0)


def test_inference_mode(backend):
    model = Net()
    with torch.inference_mode():
        check(model, image())
        x = torch.ones(3)
        with compiled():
            assert glow(lambda x: x.add_(1) * 2)(x).is_inference()
    assert x.tolist() == [2, 2, 2]


def test_keyword_and_nested_inputs_and_outputs(backend):
    def function(batch, *, scale, extra=None):
        total = sum(batch["parts"]) * scale
        return {"total": total, "rest": [total.sum(), (batch["x"].relu(), extra)]}

    batch = {"parts": [torch.randn(3), torch.randn(3)], "x": torch.randn(2)}
    with compiled():
        actual = glow(function)(batch, scale=torch.tensor(2.0))
    assert_close(actual, function(batch, scale=torch.tensor(2.0)))


def test_tensors_written_out_in_the_code(backend):
    fast = glow(lambda x: (x * torch.tensor([1.0, 2.0]), torch.tensor([3, 4])))
    with compiled():
        fast(torch.ones(2))[1].zero_()
        assert_close(fast(torch.ones(2)), (torch.tensor([1.0, 2.0]), torch.tensor([3, 4])))


def test_branches_of_cond_have_groups(backend):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.cos() * 2, (x,))

    fast = glow(function, fullgraph=True)
    for x in (torch.ones(4), -torch.ones(4)):
        with compiled() as growth:
            assert_close(fast(x), x.sin() + 1 if x[0] > 0 else x.cos() * 2)
        assert growth["compiled_runs"] == 2


def test_custom_operators_run_in_order(backend):
    @torch.library.custom_op(f"glow_test::double_{backend}", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    def function(x):
        y = x + 1
        before = y * 3
        double(y)
        return before + y

    check(function, torch.randn(5))


CHANGES = {
    "in place": lambda net: net.conv.weight.mul_(2),
    "through data": lambda net: net.conv.weight.data.mul_(2),
    "one element through NumPy": lambda net: net.conv.weight.detach().numpy().put(5, 30.0),
    "a buffer": lambda net: net.norm.running_mean.add_(1),
    "new memory": lambda net: setattr(net.conv.weight, "data", torch.randn(16, 3, 3, 3)),
    "a new parameter": lambda net: setattr(net.linear, "weight", nn.Parameter(torch.randn(4, 16))),
    "a state dict": lambda net: net.load_state_dict(Net().state_dict()),
    "a swap": lambda net: torch.utils.swap_tensors(net.conv.weight, Net().conv.weight),
}


def test_weights_stay_live(backend):
    model, x = Net(), image()
    fast = glow(model)
    for name, change in CHANGES.items():
        before = fast(x)
        change(model)
        with compiled():
            assert_close(fast(x), model(x), msg=name)
        assert not torch.equal(before, fast(x)), name


def test_models_that_share_a_graph_keep_their_own_packed_weights(cpu_backend):
    models, x = [Net(), Net()], image()
    fasts = [glow(model) for model in models]
    for fast in fasts:
        with compiled() as growth:
            fast(x)
        assert growth["weights_prepared"] > 0
    with compiled() as growth:
        for model, fast in zip(models * 2, fasts * 2, strict=True):
            assert_close(fast(x), model(x))
    assert growth["weights_prepared"] == growth["plans_compiled"] == 0


def test_training_keeps_its_plans_when_weights_move_in_every_step(backend):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), torch.randn(5, 4)
    fast = glow(model)
    for step in range(3):
        with torch.enable_grad(), compiled() as growth:
            gradients = torch.autograd.grad(fast(x).sum(), [*model.parameters()])
            assert_close(gradients, torch.autograd.grad(model(x).sum(), [*model.parameters()]))
        assert growth["plans_compiled"] == (0 if step else 2)
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.data = weight.data - 0.1 * gradient
        gc.collect(0)


def test_a_dropped_model_is_not_kept(backend):
    model = Net()
    check(model, image())
    memory = weakref.ref(model.conv.weight.untyped_storage())
    del model
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize(
    "name",
    ["_convolution", "conv2d", "batch_norm", "relu_", "layer_norm", "linear", "add", "softmax"],
)
def test_a_blocklist_name_is_the_operator_that_the_user_called(backend, name):
    report = check(Net(), image(), options={"blocklist": [f"aten::{name}"]})
    expected = "aten::conv2d" if name == "_convolution" else f"aten::{name}"
    assert left(report) == {expected} and expected not in fused(report)


def test_the_parts_of_an_operator_are_not_blocklisted_by_their_own_names(backend):
    report = check(Net(), image(), options={"blocklist": ["aten::addmm", "aten::relu"]})
    assert report.fused_fraction == 1


def test_settings_hold_at_every_call_unless_an_option_overrides_them(backends):
    model, x = Net(), image()
    following, pinned = glow(model), glow(model, options={"backend": "Interpreter"})
    for name in backends:
        for blocklist in (["aten::gelu"], []):
            with torch_glow.settings(backend=name, blocklist=blocklist), compiled():
                reports = [torch_glow.explain(fast, x) for fast in (following, pinned)]
            assert [report.groups[0].backend for report in reports] == [name, "Interpreter"]
            assert [left(report) for report in reports] == [set(blocklist)] * 2


def test_the_fp16_option(backend):
    model, x = nn.Linear(64, 64), torch.randn(4, 64)
    rounded = F.linear(x.half().float(), model.weight.half().float(), model.bias)
    with compiled():
        assert_close(glow(model, options={"fp16": True})(x), rounded)
        with torch_glow.settings(fp16=True):
            assert_close(glow(model)(x), rounded)
            assert_close(glow(model, options={"fp16": False})(x), model(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp61": True}, "The options are backend, blocklist, fp16"),
        ({"backend": "GPU"}, "There is no backend 'GPU'"),
        ({"blocklist": ["aten::reul"]}, "Did you mean 'aten::relu'"),
        ({"fp16": "yes"}, "True or False"),
    ],
)
def test_a_bad_option_is_a_clear_error(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        glow(lambda x: x + 1, options=options)(torch.ones(2))


DRAWS = {
    "two masks": lambda x: F.dropout(x, 0.5) - F.dropout(x, 0.5),
    "transposed": lambda x: F.dropout((x * 2).t(), 0.3).relu(),
    "channels": lambda x: F.dropout1d(x.exp(), 0.4) + 1,
    "like": lambda x: torch.randn_like(x + 1) * torch.rand(x.shape) + torch.rand_like(x.t()).t(),
    "in place": lambda x: (x + 1).uniform_() + (x * 2).t().normal_().t() + (x - 1).bernoulli_(0.2),
    "transposed in place": lambda x: F.dropout(x.t() * 2, 0.3, inplace=True),
    "alpha": lambda x: F.alpha_dropout(x.t(), 0.3, training=True),
    "all dropped": lambda x: F.dropout(x, 1.0) + x,
    "unused": lambda x: (torch.rand(3), F.dropout(x, 0.1) * 2)[1],
    "from data": lambda x: torch.bernoulli(x.sigmoid()) + F.dropout(x, 0.5) * 2,
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.3),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_keep_eagers_stream(cpu_backend, name, needs_gradient, dynamic):
    x = torch.randn(6, 20, requires_grad=needs_gradient)

    def outcome(function):
        torch.manual_seed(1)
        with torch.enable_grad():
            return function(x), torch.rand(2)

    with compiled() as growth:
        assert_close(outcome(glow(DRAWS[name], dynamic=dynamic)), outcome(DRAWS[name]))
    assert growth["compiled_runs"] == (2 if name == "from data" else 1)


def test_a_growing_cache_costs_equal_layers_one_small_plan(backend):
    layers = [nn.Linear(8, 8) for _ in range(4)]

    def step(x, caches):
        grown = []
        for layer, cache in zip(layers, caches, strict=True):
            x = layer(x)
            grown.append(torch.cat([cache, x]))
            x = (x @ grown[-1].t()).softmax(-1) @ grown[-1]
        return x, grown

    fast, x, caches = glow(step), torch.randn(1, 8), [torch.randn(2, 8) for _ in layers]
    for length in range(6):
        with compiled() as growth:
            actual = fast(x, caches)
        assert_close(actual, step(x, caches))
        caches = actual[1]
        assert length < 2 or growth["plans_compiled"] <= 2


def test_threads(backend):
    model, failures = Net(), []
    fast = glow(model, dynamic=True)
    fast(image())

    def client(rows):
        try:
            with torch.no_grad():
                for x in torch.randn(5, rows, 3, 10, 10):
                    assert_close(fast(x.clone()), model(x))
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=client, args=(rows,)) for rows in (2, 4, 5, 6)]
    with compiled():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert not failures


def test_compare_mode_runs_both_ways(backend, recwarn):
    with torch_glow.settings(jit_vs_glow_compare=True):
        check(Net(), image())
        x = torch.ones(2)
        glow(lambda x: x.add_(1))(x)
    assert x.tolist() == [2, 2]
    assert not [warning for warning in recwarn if "differs" in str(warning.message)]
