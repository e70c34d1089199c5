"""What only a GPU can show of the CUDA backend: its tensors, streams, captures and allocator."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from torch import nn

import torch_glow
from observing import compiled, falling_back, run_python, traced
from test_cuda import small_network
from tools.bench.workloads import WORKLOADS, text
from tools.families import FAMILIES

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.usefixtures("cuda_backend", "inference"),
]


@pytest.fixture
def inference():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def image():
    return torch.randn(1, 3, 16, 16, device="cuda")


def lowered_network():
    model = small_network().cuda()
    return model, torch_glow.lower(model, image(), "CUDA")


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    model, inputs = FAMILIES[name]()
    model, inputs = model.eval().cuda(), [x.cuda() for x in inputs]
    fast, expected = torch_glow.lower(model, inputs, "CUDA"), model(*inputs)
    for _ in range(3):
        assert (fast(*inputs) - expected).norm() <= 1e-4 * expected.norm()
    report = torch_glow.explain(fast, *inputs)
    assert report.fused_fraction >= 0.99, str(report)


def test_auto_follows_the_tensors():
    with torch_glow.settings(fusion=True, backend="Auto"):
        fused, x = traced(lambda x: x * 2 + 1, image()), image()
        with compiled():
            torch.testing.assert_close(fused(x), x * 2 + 1)
    report = torch_glow.explain(torch_glow.lower(nn.ReLU(), x), x)
    assert [group.backend for group in report.groups] == ["CUDA"]
    with torch_glow.settings(fusion=True, backend="Interpreter"), falling_back():
        assert fused(x).is_cuda


def test_a_bad_index_stops_the_device_as_it_does_in_eager():
    result = run_python(
        """
        import torch, torch_glow
        good = torch.tensor([0, 4], device="cuda")
        fast = torch_glow.lower(torch.nn.Embedding(5, 8).cuda(), good)
        fast(good + 1)
        torch.cuda.synchronize()
        """
    )
    assert "an index is out of range" in result.stderr
    assert "device-side assert" in result.stderr


def test_a_division_by_zero_does_not_stop_the_device():
    torch_glow.enableFusionPass()
    x = torch.arange(4, device="cuda")
    fused = traced(lambda x: 8 // x, x + 1)
    assert fused(x).tolist() == (8 // x).tolist()


def test_indices_are_checked_without_a_wait():
    table, places = nn.Embedding(5, 8).cuda(), torch.tensor([0, 4], device="cuda")
    fast = torch_glow.lower(table, places)
    for _ in range(3):
        fast(places)
    torch.cuda._sleep(10**9)
    result = fast(places)
    assert not torch.cuda.current_stream().query()
    assert result.equal(table(places))


@pytest.mark.parametrize("off", ["libraries", "libraries,clusters", "tiles"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_products_are_as_accurate_as_eagers(dtype, off, monkeypatch):
    def function(x, by_rows, by_depth, image, filters):
        return x @ by_rows.T, x @ by_depth, nn.functional.conv2d(image, filters, padding=1)

    monkeypatch.setenv("TORCH_GLOW_CUDA_OFF", off)
    torch_glow.enableFusionPass()
    for rows, depth, columns in [(128, 3072, 768), (49, 761, 250), (3000, 40, 136)]:
        shapes = [(rows, depth), (columns, depth), (depth, columns), (1, depth // 8, 7, 7)]
        # Errors that all go one way add up where all terms are positive.
        inputs = [torch.rand(shape, device="cuda", dtype=dtype) for shape in shapes]
        inputs.append(torch.randn(columns, depth // 8, 3, 3, device="cuda", dtype=dtype))
        fused = traced(function, *inputs)
        with compiled():
            results = [fused(*inputs) for _ in range(3)]
        exact = function(*(x.double().cpu() for x in inputs))
        for *ours, eager, true in zip(*results, function(*inputs), exact, strict=True):
            assert ours[0].equal(ours[1]) and ours[0].equal(ours[2])
            limit = 4 * distance(eager.cpu(), true) + torch.finfo(dtype).eps
            # For doubles, `true` has rounding errors of its own.
            limit = max(limit, 1e-14)
            assert distance(ours[0].cpu(), true) <= limit


@pytest.mark.parametrize("name", ["resnet50", "distilbert", "distilgpt2"])
def test_fp16_conversion_keeps_a_models_answers(name):
    model, inputs = text(name, 128) if name == "distilbert" else WORKLOADS[name].build()
    if name == "resnet50":
        # With statistics of random images, the untrained network magnifies any rounding.
        model = torchvision.models.resnet50()
    model, inputs = model.eval().cuda(), [x.cuda() for x in inputs]
    fast = torch_glow.lower(model, inputs, convert_to_fp16=True)
    with compiled():
        assert distance(fast(*inputs), model(*inputs)) < 1e-2


def test_what_eager_makes_on_the_cpu_stays_there():
    def function(x):
        return x * x.size(1), torch.arange(3) + 1, torch.ones(2, device=x.device)

    torch_glow.enableFusionPass()
    x = image()
    torch.testing.assert_close(traced(function, x)(x), function(x))


@pytest.mark.parametrize("way", ["lower", "pass"])
def test_tensors_made_from_lists(way):
    class Picks(nn.Module):
        def forward(self, x):
            return x[:, [0, 2]] * torch.tensor([1.0, 2.0], device=x.device).mul_(2).view(2, 1, 1)

    torch_glow.enableFusionPass()
    model, x = Picks(), image()
    fast = torch_glow.lower(model, x, "CUDA") if way == "lower" else traced(model, x)
    with compiled():
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x))


def test_a_misaligned_view_and_a_write():
    def function(x):
        return x.mul_(2) + 1

    torch_glow.enableFusionPass()
    fused, x = traced(function, torch.ones(64, device="cuda")), torch.arange(65.0, device="cuda")
    with compiled():
        result = fused(x[1:])
    assert result.tolist() == [2 * i + 1 for i in range(1, 65)]
    assert x.tolist() == [2 * i for i in range(65)]


def test_more_elements_than_a_32_bit_index_reaches():
    torch_glow.enableFusionPass()
    x = torch.zeros(2**31 + 64, dtype=torch.uint8, device="cuda")
    x[-1] = 7
    with compiled():
        result, greatest = traced(lambda x: (x + 1, x.amax(0)), x[:8])(x)
    assert (result[0], result[-2], result[-1], greatest) == (1, 1, 8, 7)


def test_a_call_runs_on_the_current_stream_and_does_not_wait():
    model, fast = lowered_network()
    x, source, side = torch.zeros_like(image()), image(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(4):
            fast(x)
        torch.cuda._sleep(10**9)
        x.copy_(source)
        with compiled():
            result = fast(x)
        assert not side.query()
    side.synchronize()
    assert distance(result, model(source)) < 1e-5


def test_threads_with_streams_of_their_own_and_with_one():
    model, fast = lowered_network()
    inputs = [image() for _ in range(4)]
    torch.cuda.synchronize()

    def work(number):
        stream = torch.cuda.Stream() if number < 2 else torch.cuda.default_stream()
        with torch.cuda.stream(stream):
            return torch.cat([fast(inputs[number]) for _ in range(200)]).cpu()

    with compiled(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    for x, result in zip(inputs, results, strict=True):
        assert distance(result, model(x).cpu().expand(200, -1)) < 1e-5


def test_inside_the_users_capture():
    model, fast = lowered_network()
    x, graph = image(), torch.cuda.CUDAGraph()
    with compiled(), torch.cuda.graph(graph):
        result = fast(x)
    for _ in range(3):
        fast(image())
        x.normal_()
        graph.replay()
        assert distance(result, model(x)) < 1e-5


def test_a_size_that_leaves_a_group_is_not_fetched_from_the_device():
    torch_glow.enableFusionPass()
    x, graph = image(), torch.cuda.CUDAGraph()
    fused = traced(lambda x: (x + 1, x.size(1) * 2), x)
    with compiled(), torch.cuda.graph(graph):
        _, size = fused(x)
    assert size.is_cpu and size == 6


@pytest.mark.parametrize("switches", [torch.backends.cuda.matmul, torch.backends.cudnn])
def test_tf32_follows_pytorchs_switches(switches, monkeypatch):
    is_conv = switches is torch.backends.cudnn
    layer = (nn.Conv2d(64, 64, 3) if is_conv else nn.Linear(64, 512)).cuda()
    x = torch.randn(2, 64, 64, 64, device="cuda")
    fast, exact = torch_glow.lower(layer, x, "CUDA"), layer(x)
    for allowed in (False, True, False):
        monkeypatch.setattr(switches, "allow_tf32", allowed)
        with compiled():
            error = distance(fast(x), exact)
        assert 1e-5 < error < 2e-3 if allowed else error < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("length", [40, 1024], ids=["short", "long"])
def test_attention_and_products_in_other_dtypes(dtype, length):
    def function(x, weight):
        heads = (x @ weight).view(2, -1, 4, 64).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    torch_glow.enableFusionPass()
    x, weight = torch.randn(2, length, 96).to(dtype), (torch.randn(96, 256) / 16).to(dtype)
    # Eager runs on the CPU, since its attention on the GPU does not survive racecheck.
    fused, exact = traced(function, x, weight), function(x.double(), weight.double())
    with compiled():
        error = distance(fused(x.cuda(), weight.cuda()).cpu().double(), exact)
    assert error < 50 * torch.finfo(torch.float64).eps + 2 * torch.finfo(dtype).eps
