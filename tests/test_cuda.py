"""The CUDA backend through PyTorch: on a GPU if there is one, and otherwise on the emulator.

The emulator is slow, so these are a slice of what `--backend CUDA` runs.
"""

import copy
import ctypes
import gc
import os
import random

import pytest
import torch
from torch import nn

import torch_glow
from observing import compiled, counting, kinds, run_python, traced
from tools.bench.workloads import WORKLOADS
from tools.families import LEAST_FUSED, TOLERANCE, check_family
from tools.fuzz.campaign import try_seed
from tools.opcheck.calls import check
from tools.opcheck.samples import DTYPES
from tools.opcheck.table import CASES, call_of

pytestmark = pytest.mark.usefixtures("cuda_backend")
SLICES = 4


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Where the tensors are. Eager's answers are in full precision."""
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


@pytest.fixture(params=[0] if torch.cuda.is_available() else [0, 1], ids="device{}".format)
def device_index(request):
    """The emulator's two devices are sm_90 and sm_80."""
    selected = ctypes.c_int()
    if path := os.environ.get("TORCH_GLOW_CUDA_STAND_IN"):
        selection = ctypes.CDLL(path).glow_emulator_selection
        selection.restype = ctypes.POINTER(ctypes.c_int)
        selected = selection().contents
    before, selected.value = selected.value, request.param
    yield request.param
    selected.value = before


@pytest.mark.parametrize("part", range(SLICES))
def test_each_operator_in_one_dtype(part, device_index):
    torch_glow.enableFusionPass()
    rng, verdicts = random.Random(part + SLICES * device_index), []
    for case in CASES[part::SLICES]:
        floats = [dtype for dtype in DTYPES.values() if dtype.is_floating_point]
        for dtype in (
            rng.choice([*DTYPES.values(), *floats]),
            torch.float32,
            torch.int64,
            torch.bool,
        ):
            outcome = check(call := call_of(case, dtype))
            assert outcome.verdict != "wrong", f"{call}: {outcome.reason}"
            if outcome.verdict == "compiled":
                break
        verdicts.append(outcome.verdict)
    assert set(verdicts) == {"compiled"}


def test_random_programs():
    verdicts = [try_seed(seed, ["CUDA"]) for seed in range(12)]
    assert [verdict.fault for verdict in verdicts if verdict.fault] == []
    assert sum(verdict.compiled for verdict in verdicts) >= 9


def test_a_transformer():
    outcome = check_family("bert")
    assert outcome.report.fused_fraction >= LEAST_FUSED, str(outcome.report)
    assert outcome.distance <= TOLERANCE


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name.endswith("_small")])
def test_a_small_graph_is_one_kernel(name, device):
    module, inputs = WORKLOADS[name].build()
    module, inputs = module.to(device), [x.to(device) for x in inputs]
    fast = torch_glow.lower(module, [x.roll(1) for x in inputs], "CUDA")
    with compiled():
        torch.testing.assert_close(fast(*inputs), module(*inputs))
    assert [len(group.kernels) for group in torch_glow.explain(fast, *inputs).groups] == [1]


def test_the_roundings_of_half_tensors_do_not_split_a_kernel(device):
    module, inputs = WORKLOADS["rms_rotary_small"].build()
    module, inputs = module.to(device).half(), [x.to(device).half() for x in inputs]
    report = torch_glow.explain(torch_glow.lower(module, inputs, "CUDA"), *inputs)
    assert [len(group.kernels) for group in report.groups] == [1]


def test_quotients_of_zeros(device):
    values = torch.tensor([0, -0.0, 1e-45, -1e-38, 3, 3e38, torch.inf, torch.nan], device=device)
    torch_glow.enableFusionPass()
    with compiled():
        actual = traced(torch.div, values, values)(values[:, None], values)
    assert str(actual.tolist()) == str((values[:, None] / values).tolist())


def small_network():
    """With a layer for each kind of generated kernel, and without `tiles` for each library."""
    model = nn.Sequential(
        nn.Conv2d(3, 48, 3, padding=1),
        nn.BatchNorm2d(48),
        nn.ReLU(),
        nn.Conv2d(48, 48, 3, padding=1),
        nn.Conv2d(48, 48, 3, padding=1, groups=48),
        nn.Conv2d(48, 400, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(400, 10),
    )
    model[1].running_var.uniform_(0.5, 2)
    return model.eval()


@pytest.mark.parametrize("way", ["lower", "pass"])
def test_calls_replay_a_graph_on_new_tensors(way, device):
    model = small_network().to(device)
    inputs = [torch.randn(1, 3, 16, 16, device=device) for _ in range(5)]
    torch_glow.enableFusionPass()
    fast = (
        torch_glow.lower(model, inputs[0], "CUDA") if way == "lower" else traced(model, inputs[0])
    )
    with compiled() as growth:
        outputs = [fast(x) for x in inputs]
    assert growth["graph_replays"] >= len(inputs) - 1
    for x, output in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(output, model(x), rtol=1e-4, atol=1e-5)


def test_live_weights_show_in_the_next_replay(device):
    model, x = small_network().to(device), torch.randn(1, 3, 16, 16, device=device)
    torch_glow.enableFusionPass()
    fused = traced(model, x)
    for tensor in (model[0].weight, model[1].running_mean, model[3].weight, model[8].bias):
        tensor.data.add_(0.01)
        with compiled():
            torch.testing.assert_close(fused(x), model(x), rtol=1e-4, atol=1e-5)
    for _ in range(3):
        model[5].weight.data = model[5].weight.data * 2
        with compiled():
            torch.testing.assert_close(fused(x), model(x), rtol=1e-4, atol=1e-4)


def allocated_bytes():
    gc.collect()
    if path := os.environ.get("TORCH_GLOW_CUDA_STAND_IN"):
        controls = ctypes.CDLL(path).glow_emulator_controls
        controls.restype = ctypes.POINTER(ctypes.c_int64)
        return controls().contents.value
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated()


@pytest.mark.parametrize("way", ["lower", "pass"])
def test_a_dropped_model_gives_its_memory_back(way, device):
    torch_glow.enableFusionPass()
    x = torch.randn(1, 3, 16, 16, device=device)
    small_network().to(device)(x)  # Eager's libraries keep a workspace.
    before, model = allocated_bytes(), small_network().to(device)
    fast = torch_glow.lower(model, x, "CUDA") if way == "lower" else traced(model, x)
    with compiled():
        for _ in range(3):
            fast(x)
        if device == "cuda":
            with torch.cuda.stream(torch.cuda.Stream()):
                fast(x)
    assert allocated_bytes() > before
    del model, fast
    assert allocated_bytes() == before


def test_a_dropped_model_without_weights_gives_its_memory_back(device):
    torch_glow.enableFusionPass()
    x = torch.randn(40, 30, device=device)
    before, fast = allocated_bytes(), traced(nn.Sequential(nn.Softmax(0), nn.Softmax(1)), x)
    with compiled():
        fast(x)
    assert allocated_bytes() > before
    del fast
    assert allocated_bytes() == before


def test_fp16_conversion_agrees_with_the_interpreter(device):
    model, x = small_network(), torch.randn(1, 3, 16, 16)
    expected = torch_glow.lower(model, x, "Interpreter", convert_to_fp16=True)(x)
    model, x = copy.deepcopy(model).to(device), x.to(device)
    with compiled():
        actual = torch_glow.lower(model, x, "CUDA", convert_to_fp16=True)(x)
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-3, atol=2e-4)


def test_split_products_keep_infinities_and_the_greatest_floats(device):
    x, weight = torch.randn(64, 256, device=device), torch.randn(256, 128, device=device) / 16
    greatest = torch.finfo(x.dtype).max
    x[:4, 7] = torch.tensor([torch.inf, -torch.inf, torch.nan, greatest])
    weight[7, :3] = torch.tensor([0, 0.5, 2])
    weight[9, 5] = torch.inf
    x[3, 9] = 0
    torch_glow.enableFusionPass()
    fused = traced(torch.matmul, x, weight)
    with compiled():
        torch.testing.assert_close(fused(x, weight), x @ weight, equal_nan=True)


def test_a_constant_on_its_way_to_the_gpu_stays_out_of_the_groups():
    graph = traced(lambda x: x[:, [0, 2]] * 2 + 1, torch.ones(2, 3)).graph.copy()
    graph.findNode("aten::to").inputsAt(1).node().s_("value", "cuda:0")
    torch_glow.glowCustomFuseDebug_(graph)
    assert set(kinds(graph)) == {"aten::to", "glow::FusionGroup"}


def test_a_bad_index_raises_eagers_exception():
    table = nn.Embedding(5, 8)
    fast = torch_glow.lower(table, torch.tensor([0, 4]), "CUDA")
    with torch.no_grad(), pytest.raises((IndexError, RuntimeError), match="out of range"):
        fast(torch.tensor([0, 5]))
    with torch.no_grad(), compiled():
        torch.testing.assert_close(fast(torch.tensor([4, 1])), table.weight[[4, 1]])


def test_a_bad_index_in_a_branch_that_is_not_taken_does_no_harm(device):
    class Careful(nn.Module):
        def forward(self, table, places):
            return table[places] if places.max() < len(table) else table[:2] * 0

    table, places = torch.randn(5, 8, device=device), torch.tensor([0, 4], device=device)
    fast = torch_glow.lower(Careful(), (table, places), "CUDA")
    assert fast(table, places).equal(table[places])
    assert fast(table, places + 1).tolist() == [[0] * 8] * 2


def test_atomic_sums_are_left_to_pytorch_when_it_must_be_deterministic():
    arguments = torch.zeros(3), torch.tensor([0, 0, 2]), torch.ones(3)
    torch_glow.enableFusionPass()
    fused = traced(lambda x, index, updates: x.index_add(0, index, updates), *arguments)
    for deterministic in (False, True):
        torch.use_deterministic_algorithms(deterministic)
        try:
            with counting() as growth:
                assert fused(*arguments).tolist() == [2, 0, 1]
        finally:
            torch.use_deterministic_algorithms(False)
        assert growth["fallback_runs"] == deterministic


def test_nvrtc_needs_no_large_stack_and_leaves_the_limit_alone(monkeypatch):
    monkeypatch.setenv("OMP_STACKSIZE", "64K")
    monkeypatch.setenv("TORCH_GLOW_CACHE_DIR", os.devnull)
    process = run_python("""
        import resource, torch, torch_glow
        from concurrent.futures import ThreadPoolExecutor

        def lower():
            torch.set_num_threads(2)
            layers = torch.nn.Linear(8, 9), torch.nn.LayerNorm(9), torch.nn.Linear(9, 4)
            torch_glow.lower(torch.nn.Sequential(*layers), torch.randn(3, 8), "CUDA")

        limit = resource.getrlimit(resource.RLIMIT_STACK)
        lowering = ThreadPoolExecutor().submit(lower)
        while not lowering.done():
            assert resource.getrlimit(resource.RLIMIT_STACK) == limit
        lowering.result()
        assert torch_glow.stats()["kernels_compiled"] > 1
    """)
    assert process.returncode == 0, process.stderr


def test_without_a_gpu_the_error_says_what_is_missing(monkeypatch):
    monkeypatch.delenv("TORCH_GLOW_CUDA_STAND_IN", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = run_python("import torch_glow; torch_glow.setGlowBackend('CUDA')")
    assert "ValueError: The CUDA backend cannot run here: NVIDIA's driver" in result.stderr
