"""Kernels' names and times: in `profile`, in torch.profiler and in the trace file."""

import json
import threading
import urllib.parse
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_glow
from tests.observing import compiled

X = torch.linspace(-2, 2, 128).reshape(8, 16)
NAME = 'q"uote\\ <\u00e9>'


def mlp(name="hidden"):
    model = nn.Sequential()
    for part in ((name, nn.Linear(16, 24)), ("relu", nn.ReLU()), ("head", nn.Linear(24, 4))):
        model.add_module(*part)
    return model


def lies_within(inner, outer):
    slack = 0.01
    return outer["ts"] - slack <= inner["ts"] <= outer["ts"] + outer["dur"] - inner["dur"] + slack


def test_each_kernel_is_timed(backend, way):
    model = mlp()
    fast = way(model, X)
    fast(X)
    with torch_glow.profile() as profile, compiled():
        for _ in range(3):
            assert_close(fast(X), model(X))
    fast(X)
    products = [kernel for kernel in profile.kernels if "matmul" in kernel.name]
    assert [kernel.module for kernel in products] == ["hidden", "head"]
    assert all(kernel.calls == 3 and kernel.seconds > 0 for kernel in profile.kernels)
    assert sum(kernel.operations for kernel in profile.kernels) == 8 * (24 * 34 + 4 * 49)
    assert products[0].gflops == 3 * products[0].operations / products[0].seconds / 1e9
    assert json.loads(profile.to_json())["calls"] == 3
    for shown in (str(profile), profile._repr_html_()):
        assert "3 group calls" in shown and "GFLOP/s" in shown and "GB/s" in shown


COUNTS = {
    "pointwise": (lambda a, b: a * b - a, [(50, 8), (8,)], 800, 4 * (400 + 8 + 400)),
    "slice": (lambda a: -a[:5], [(50, 8)], 40, 4 * 80),
    "sum": (lambda a: a.sum(1), [(50, 8)], 400, 4 * 450),
    "matmul": (torch.bmm, [(2, 30, 40), (2, 40, 64)], 2 * 2 * 30 * 40 * 64, None),
    "conv": (torch.conv2d, [(1, 64, 34, 34), (64, 64, 3, 3)], 2 * 32 * 32 * 64 * 64 * 9, None),
    "attention": (
        nn.functional.scaled_dot_product_attention,
        [(1, 2, 24, 16), (1, 2, 40, 16), (1, 2, 40, 8)],
        2 * 2 * 24 * 40 * (16 + 8),
        None,
    ),
}


@pytest.mark.parametrize("case", COUNTS)
def test_operations_and_bytes(cpu_backend, case):
    function, shapes, operations, size = COUNTS[case]
    inputs = [torch.randn(shape) for shape in shapes]
    fast = torch_glow.lower(torch_glow._explain._Function(function), inputs)
    with torch_glow.profile() as profile:
        fast(*inputs)
    assert sum(kernel.operations for kernel in profile.kernels) == operations
    assert size is None or sum(kernel.bytes for kernel in profile.kernels) == size


def test_an_embedding_counts_the_rows_that_it_reads(backend):
    ids = torch.arange(4)
    fast = torch_glow.lower(nn.Embedding(10_000, 8), ids, backend)
    with torch_glow.profile() as profile:
        fast(ids)
    assert 256 <= sum(kernel.bytes for kernel in profile.kernels) < 2000


def test_a_team_gives_the_same_results_while_it_is_timed(cpu_backend):
    layers = [nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Softmax(1)]
    x, threads = torch.randn(2, 32, 48, 48), torch.get_num_threads()
    fast = torch_glow.lower(nn.Sequential(*layers), x)
    torch.set_num_threads(3)
    try:
        with torch_glow.profile() as profile:
            timed = fast(x)
        assert torch.equal(timed, fast(x))
    finally:
        torch.set_num_threads(threads)
    assert len(profile.kernels) == len(torch_glow.explain(fast, x).kernels)
    assert "conv" in max(profile.kernels, key=lambda kernel: kernel.operations).name


def test_a_call_that_starts_again_shows_both_tries(cpu_backend):
    x = torch.randn(1, 64, 32, 32)
    fast = torch_glow.lower(nn.Conv2d(64, 64, 3), x, num_devices=torch.get_num_threads())
    x[0, 0, 9, 9] = torch.nan
    with torch_glow.profile() as profile:
        fast(x)
    convolutions = [kernel.name for kernel in profile.kernels if kernel.name.startswith("conv")]
    assert ["winograd" in name for name in convolutions] == [True, False]


def test_profiles_nest_and_see_all_threads(backend):
    fast = torch_glow.lower(nn.ReLU(), X, backend)
    threads = [threading.Thread(target=lambda: [fast(X) for _ in range(5)]) for _ in range(4)]
    with torch_glow.profile() as outer:
        fast(X)
        with torch_glow.profile() as inner:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    assert (outer.kernels[-1].calls, inner.kernels[-1].calls) == (21, 20)
    with pytest.raises(RuntimeError, match="entered once"), inner:
        pass
    with pytest.raises(RuntimeError, match="inside `with"):
        torch_glow.profile().to_json()
    with torch_glow.profile() as empty:
        assert empty.kernels == () and "No backend" in str(empty)


def test_pytorchs_profiler_has_groups_and_kernels(backend, way, tmp_path):
    fast = way(mlp(), X)
    fast(X)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler, compiled():
        fast(X)
    [group] = [event for event in profiler.events() if event.name.startswith("glow::FusionGroup")]
    assert [8, 16] in group.input_shapes
    names = [event.name for event in group.cpu_children]
    assert any(name.startswith("glow::linear") and " in head (" in name for name in names)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    assert {group.name, *names} <= {event.get("name") for event in events}


def test_names_do_not_break_pytorchs_trace(tmp_path):
    fast = torch_glow.lower(mlp(NAME), X)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        fast(X)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    assert any(f"in {NAME} (" in urllib.parse.unquote(event.get("name", "")) for event in events)


def test_the_trace_is_whole_after_each_call(backend, way, debug_folder):
    fast = way(mlp(), X)
    fast(X)
    torch_glow.enable_glow_tracing()
    for calls in (1, 2):
        fast(X)
        [path] = debug_folder.glob("trace-*.json")
        events = json.loads(path.read_bytes())["traceEvents"]
        groups = [event for event in events if event["cat"] == "group"]
        kernels = [event for event in events if event["cat"] == "kernel"]
        assert len(groups) == calls and any(" in head (" in event["name"] for event in kernels)
        assert all(any(lies_within(kernel, group) for group in groups) for kernel in kernels)
    torch_glow.disable_glow_tracing()
    fast(X)
    assert json.loads(path.read_bytes())["traceEvents"] == events


def test_the_trace_starts_again_when_it_is_moved(debug_folder):
    with torch_glow.settings(glow_tracing=True):
        fast = torch_glow.lower(mlp(NAME), X)
    fast(X)
    [path] = debug_folder.iterdir()
    path.unlink()
    fast(X)
    events = json.loads(path.read_bytes())["traceEvents"]
    assert [event["cat"] for event in events].count("group") == 1
    assert any(f" in {NAME} (" in event["name"] for event in events)


def test_a_folder_that_cannot_be_written_costs_one_warning(debug_folder):
    debug_folder.write_text("not a folder")
    fast = torch_glow.lower(nn.ReLU(), X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch_glow.settings(glow_tracing=True), compiled():
            for _ in range(3):
                assert_close(fast(X), X.relu())
    [warning] = caught
    assert "could not write its trace" in str(warning.message)
    assert str(debug_folder) in str(warning.message)


def test_the_times_dump(backend, monkeypatch, capfd):
    monkeypatch.setenv("TORCH_GLOW_DUMP", "times")
    torch_glow.lower(mlp(), X, backend)(X)
    printed = capfd.readouterr().err
    assert "Estimated cycles" in printed and "f32[8, 4] for linear in head" in printed
