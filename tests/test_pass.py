"""Which groups the pass makes."""

import pytest
import torch
from torch import nn

import torch_glow
from tests.observing import (
    compiled,
    counting,
    executed_graph,
    falling_back,
    group_kinds,
    kinds,
    scripted,
    traced,
)
from torch_glow.testing import GROUP_KIND, fusion_groups, trace_vs_glow

X = torch.linspace(-2, 2, 12).reshape(3, 4)


@pytest.fixture(autouse=True)
def fusing(fresh_state):
    with torch.no_grad(), torch_glow.settings(fusion=True, backend="Interpreter"):
        yield


def chain(a, b):
    return ((a + b) * b).sin() - a


def checked_graph(script, function, *inputs):
    """The graph that ran, once its results and its writes are seen to be eager's."""
    ours, theirs = ([x.clone() if torch.is_tensor(x) else x for x in inputs] for _ in range(2))
    with compiled():
        result = script(*ours)
    graph = torch.jit.last_executed_optimized_graph()
    torch.testing.assert_close((result, ours), (function(*theirs), theirs))
    return graph


@pytest.mark.parametrize("check_trace", [False, True])
@pytest.mark.parametrize("legacy", [False, True])
def test_a_plain_trace_stays_plain_and_a_later_one_is_fused(backend, check_trace, legacy):
    torch_glow.disableFusionPass()
    before = torch._C._jit_set_profiling_executor(not legacy)
    try:
        plain = torch_glow.jit.trace(chain, (X, X), check_trace=check_trace)
        expected = plain(X, X)
        torch_glow.enableFusionPass()
        fused = torch_glow.jit.trace(chain, (X, X), check_trace=check_trace)
        with compiled():
            torch.testing.assert_close(fused(X, X), expected)
        for _ in range(3):
            assert not fusion_groups(plain.graph_for(X, X))
        assert kinds(fused.graph_for(X, X)) == [GROUP_KIND]
    finally:
        torch_glow.disableFusionPass()
        torch._C._jit_set_profiling_executor(before)


def test_a_blocklisted_operator_splits_a_chain(backend):
    torch_glow.setFusionBlocklist(["aten::mul"])
    graph = checked_graph(traced(chain, X, X), chain, X, X)
    assert kinds(graph) == [GROUP_KIND, "aten::mul", GROUP_KIND]
    assert group_kinds(graph) == [["aten::add"], ["aten::sin", "aten::sub"]]


def test_the_switch_and_the_blocklist_hold_at_every_call():
    fused = traced(chain, X, X)
    fused(X, X)
    with torch_glow.settings(fusion=False, strict=True), falling_back() as growth:
        torch.testing.assert_close(fused(X, X), chain(X, X))
    assert growth["compiled_runs"] == 0
    with torch_glow.settings(blocklist=["aten::mul"], strict=True), counting() as growth:
        torch.testing.assert_close(fused(X, X), chain(X, X))
    assert growth["compiled_runs"] == 2
    with compiled() as growth:
        fused(X, X)
    assert (growth["compiled_runs"], growth["plans_compiled"]) == (1, 0)


def test_attribute_reads_and_size_arithmetic_go_inside():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(2, 2)

        def forward(self, x):
            y = self.first(x).tanh().view(x.size(0) * 2, x.size(1) // 2)
            return self.second(y), x.size(0)

    torch_glow.setFusionBlocklist(["aten::tanh"])
    model = Model()
    script = traced(model, X)
    with compiled():
        graph = executed_graph(script, X)
        torch.testing.assert_close(script(X[:2])[0], model(X[:2])[0])
    assert kinds(graph) == [GROUP_KIND, "aten::tanh", GROUP_KIND, "prim::TupleConstruct"]
    assert all("prim::GetAttr" in group for group in group_kinds(graph))


def write_to_a_piece(x):
    y = x * 2
    y.split(2, 1)[1].mul_(3)
    return y


def shape_as_tensor(x):
    return x.sin().view(int(torch._shape_as_tensor(x).prod()), 1)


@pytest.mark.parametrize("function", [write_to_a_piece, shape_as_tensor])
def test_lists_and_shapes_that_a_plan_knows_do_not_cut_a_group(function):
    assert kinds(checked_graph(scripted(function), function, X)) == [GROUP_KIND]


def test_a_list_that_grows_is_read_at_the_right_time():
    def growing(x, turns: int):
        parts = [x.sin()]
        first = torch.cat(parts).exp()
        for _ in range(turns):
            parts.append(parts[-1].cos())
        return first, torch.cat(parts).neg()

    checked_graph(scripted(growing), growing, X, 2)


def test_only_tensors_leave_a_group():
    def sizes(x):
        y = x.sin()[1:]
        return y.view(y.size(0), -1), y.size(0), y.split(1)

    graph = checked_graph(scripted(sizes), sizes, X)
    outputs = [value for group in fusion_groups(graph) for value in group.outputs()]
    assert outputs and all(isinstance(value.type(), torch.TensorType) for value in outputs)


def test_independent_branches_share_a_group():
    def branches(x):
        first = x.sin().tanh()
        return first.exp(), x.cos().tanh().neg()

    torch_glow.setFusionBlocklist(["aten::tanh"])
    graph = checked_graph(traced(branches, X), branches, X)
    assert group_kinds(graph) == [["aten::sin", "aten::cos"], ["aten::exp", "aten::neg"]]


def read_after_write(x, y):
    before = x.sin()
    y.view(-1).tanh_()
    return before, y.cos()


def write_after_read(x, y):
    kept = y.sin().tanh() + y.tanh()
    y.add_(x)
    return kept, y * 2


def write_through_list(x, y):
    parts = [x.sin(), y]
    parts[int(x.sum() * 0)].tanh_()
    return torch.cat(parts).cos()


@pytest.mark.parametrize("function", [read_after_write, write_after_read, write_through_list])
def test_no_node_crosses_a_write_that_it_can_see(function):
    torch_glow.setFusionBlocklist(["aten::tanh", "aten::tanh_"])
    checked_graph(scripted(function), function, X, X + 1)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: torch.dropout(x, 0.5, False),
        lambda x: torch.einsum("...i->i...", x),
        lambda x: torch.broadcast_tensors(x, X)[0],
        lambda x: x.unsafe_chunk(2)[0],
        torch.atleast_1d,
    ],
)
def test_views_that_no_schema_declares(view):
    def write_through_view(x):
        y = x.sin()
        written = view(y).tanh_()
        return y.cos(), written

    torch_glow.setFusionBlocklist(["aten::tanh_"])
    checked_graph(traced(write_through_view, X), write_through_view, X)


def through_loop(x, turns: int):
    y = x
    for _ in range(turns):
        y = y.cos() + x
    z = torch.add(x.neg(), y.tanh_())
    for _ in range(turns):
        z = z.cos()
    return z


def past_loop(x, turns: int):
    y = x
    for _ in range(turns):
        y = y.cos()
    return y.tanh_(), x.sin()


@pytest.mark.parametrize("turns", [0, 2])
@pytest.mark.parametrize("function", [through_loop, past_loop])
def test_values_that_pass_through_a_loop(function, turns):
    torch_glow.setFusionBlocklist(["aten::sin"])
    checked_graph(scripted(function), function, X, turns)
    fast = torch_glow.lower(scripted(function), (X, turns), "Interpreter")
    torch.testing.assert_close(fast(X.clone(), turns), function(X.clone(), turns))


def test_a_shape_that_changes_in_place_is_read_at_the_right_time():
    def reshaping(x):
        y = x.sin()
        rows = y.size(0)
        y.t_()
        return y.cos() * rows

    torch_glow.setFusionBlocklist(["aten::t_"])
    checked_graph(scripted(reshaping), reshaping, X)


def test_branches_and_loops_are_entered():
    def control(x, flag: bool, turns: int):
        y = x.sin() + 1 if flag else x.cos() * 2
        for i in range(turns):
            y = (y * x[i % 3]).tanh()
        return y

    script = scripted(control)
    graph = checked_graph(script, control, X, True, 3)
    assert all(fusion_groups(block) for block in graph.findNode("prim::If").blocks())
    checked_graph(script, control, X, False, 20)
    with compiled() as growth:
        script(X, False, 300)
    assert growth["plans_compiled"] <= 1


def test_a_scripted_module_with_checks_and_training_branches_is_one_group(backend):
    model = nn.Sequential(
        nn.BatchNorm2d(2), nn.Conv2d(2, 4, 3), nn.ReLU(inplace=True), nn.Dropout(), nn.Flatten()
    ).eval()
    script, x = torch_glow.jit.script(model), torch.randn(2, 2, 5, 5)
    assert kinds(checked_graph(script, model, x)) == [GROUP_KIND]
    with pytest.raises((torch.jit.Error, RuntimeError), match="expected 4D input"):
        script(x[0])


def test_an_attribute_that_is_assigned_is_read_in_order():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = 1.0

        def forward(self, x):
            y = x * self.scale
            self.scale += 1
            return y + x * self.scale

    script, model = torch_glow.jit.script(Counter()), Counter()
    for _ in range(3):
        checked_graph(script, model, X)


def test_group_sizes():
    def uneven(x):
        return x.sin().tanh().cos().exp().neg().abs().sqrt()

    torch_glow.setFusionBlocklist(["aten::tanh"])
    torch_glow.setMinFusionGroupSize(2)
    assert list(map(len, group_kinds(checked_graph(traced(uneven, X), uneven, X)))) == [5]
    torch_glow.setMaxFusionMergeSize(3)
    assert list(map(len, group_kinds(checked_graph(traced(uneven, X), uneven, X)))) == [3, 2]


def test_fusion_indices(capfd):
    def five(x):
        return x.sin().tanh().cos().exp().neg()

    torch_glow.setFusionStartIndex(1)
    torch_glow.setFusionEndIndex(3)
    torch_glow.enable_printing_jit_node_indices()
    assert group_kinds(checked_graph(traced(five, X), five, X)) == [["aten::tanh", "aten::cos"]]
    assert "aten::cos" in capfd.readouterr().out.split("index 2:")[1].splitlines()[0]
    torch_glow.clearFusionIndices()
    torch_glow.disable_printing_jit_node_indices()
    assert kinds(checked_graph(traced(five, X), five, X)) == [GROUP_KIND]
    assert not capfd.readouterr().out


def test_asking_about_nodes_and_fusing_by_hand():
    graph = traced(lambda x: x.sin().nonzero().neg().abs(), X).graph
    assert [torch_glow.is_node_supported(n) for n in graph.nodes()] == [True, False, True, True]
    chosen = graph.copy()
    torch_glow.glowCustomFuseDebug_(graph)
    assert group_kinds(graph) == [["aten::sin"], ["aten::neg", "aten::abs"]]
    torch_glow.glowCustomFuseDebug_(chosen, ["aten::nonzero", "aten::neg"])
    assert group_kinds(chosen) == [["aten::nonzero", "aten::neg"]]
    function = torch._C._create_function_from_graph("chosen", chosen)
    torch.testing.assert_close(function(X), X.sin().nonzero())


def test_a_long_graph_is_one_group(backend):
    def long(x):
        for _ in range(40):
            x = x.sin() * x
        return x

    assert kinds(checked_graph(traced(long, X), long, X)) == [GROUP_KIND]


@pytest.mark.parametrize("script", [False, True])
def test_trace_vs_glow(backend, script):
    saved = torch_glow.get_settings()
    trace_vs_glow(chain, X, X, expected_fused_ops={"aten::add", "aten::sin"}, scripted=script)
    trace_vs_glow(nn.Linear(4, 2), X, fp16=True, scripted=script)
    with pytest.raises(AssertionError, match="No backend ran aten::add"):
        trace_vs_glow(
            chain, X, X, expected_fused_ops={"aten::add"}, blocklist=["aten::add"], scripted=script
        )
    with pytest.raises(AssertionError, match="No backend ran aten::add"):
        trace_vs_glow(chain, X * 1j, X, expected_fused_ops={"aten::add"}, scripted=script)
    with pytest.raises(AssertionError, match="not close"):
        trace_vs_glow(nn.Linear(4, 2), X, fp16=True, atol=1e-7, rtol=0, scripted=script)
    assert torch_glow.get_settings() == saved


def test_a_scripted_detector_gives_eagers_answers(cpu_backend):
    detection = pytest.importorskip("torchvision.models.detection")
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None, num_classes=3, min_size=64, max_size=96
    ).eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    model.backbone.train()(torch.randn(4, 3, 64, 96))
    model.eval()
    images, script = [torch.rand(3, 64, 80)], torch_glow.jit.script(model)
    expected = model(images)
    assert len(expected[0]["boxes"]) > 0
    for runnable in (script, torch_glow.lower(script, (images,))):
        with counting() as growth:
            found = runnable(images)[1]
        assert growth["compiled_runs"] > 0
        torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-3)
