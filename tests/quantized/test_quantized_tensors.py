"""Conversions, pointwise operators, pools and views, and quantized tensors at a group's edge."""

import pytest
import torch
import torch.nn.functional as F
from codes import KINDS, Q, expect_same, fused_whole, like_eager, random_codes

import torch_glow
from observing import compiled, counting, executed_graph, falling_back, kinds, scripted, traced

SCALE, ZERO = 0.0611, 77


def statistics(count=8):
    weight, bias, mean = (torch.linspace(-1, top, count) for top in (2, 1, 3))
    return weight, bias, mean, torch.linspace(0.5, 2, count), 1e-5


# These round nothing, or round just as eager does.
EXACT = {
    "dequantize": lambda x: x.dequantize(),
    "int_repr": lambda x: x.int_repr(),
    "relu": F.relu,
    "relu_": lambda x: x.clone().relu_(),
    "relu6": F.relu6,
    "quantized_relu6": lambda x: Q.relu6(x, False),
    "hardtanh": F.hardtanh,
    "hardtanh_": lambda x: F.hardtanh_(x.clone(), -2, 1),
    "clamp": lambda x: (x.clamp(-1, 2), x.clamp(min=1), x.clamp(max=1), Q.clamp(x, 0, 1)),
    "max_pool2d": lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True)),
    "quantized_max_pool2d": lambda x: Q.max_pool2d(x, [2, 2], [1, 1], [0, 0], [2, 2], False),
    "max_pool1d": lambda x: (F.max_pool1d(x[0], 3), F.max_pool1d(x.flatten(2), 4)),
    "max_pool_of_slice": lambda x: F.max_pool2d(x[:, :, :9, :9], 3),
    "max_pool3d": lambda x: F.max_pool3d(x.unsqueeze(0), 2),
    "reshape": lambda x: (x.reshape(x.size(0), -1), x.flatten(1), x.unflatten(1, (2, 4))),
    "transpose": lambda x: (x.transpose(1, 3), x.permute(2, 0, 3, 1), x[0, 0].t(), x.movedim(1, 3)),
    "slice": lambda x: (x[1], x[:, 1:7:2], x.narrow(2, 1, 3), x[:1].squeeze(0), x.unfold(3, 3, 2)),
    "split": lambda x: (*x.chunk(2, 1), *x.split(3, 1), *x.split([3, 5], 1), *x.unbind(0)),
    "expand": lambda x: x[:, :1].expand(2, 3, -1, -1),
    "copy": lambda x: (x.transpose(2, 3).contiguous(), x.clone(), F.dropout(x, 0.5, False)),
    "upsample": lambda x: F.interpolate(x, scale_factor=2.0),
    "mul_scalar": lambda x: tuple(Q.mul(x, b) for b in (2.5, 0.0, -0.3)),
    "mul_scalar_relu": lambda x: (Q.mul_relu(x, -2.0), Q.mul_relu(3, x), Q.mul_scalar_relu(x, 2)),
    "add_scalar": lambda x: (Q.add(x, 1.5), Q.add_relu(-2, x), Q.add_scalar(x, 0.2)),
}

ROUNDED = {
    "add": lambda x, y: Q.add(x, y, SCALE, ZERO),
    "add_relu": lambda x, y: Q.add_relu(x, y, SCALE, ZERO),
    "add_broadcast": lambda x, y: Q.add(x, y[:, :, :1, :1], SCALE, ZERO),
    "mul": lambda x, y: Q.mul(x, y, 4 * SCALE, ZERO),
    "mul_relu": lambda x, y: Q.mul_relu(x[:1, :, :1], y, 4 * SCALE, ZERO),
    "add_far": lambda x, y: (Q.add(x, 30.0), Q.add(y, -17), Q.add_relu(x, 9.0)),
    "cat": lambda x, y: (Q.cat([x, y], 1, SCALE, ZERO), Q.cat([x, y], 0, None, None)),
    "cat_relu": lambda x, y: (Q.cat_relu([x, y], 1, SCALE, ZERO), torch.cat([y, x], 2)),
    "sigmoid": lambda x, y: (x.sigmoid(), Q.sigmoid(y, 1 / 256, 0)),
    "hardsigmoid": lambda x, y: F.hardsigmoid(x),
    "tanh": lambda x, y: x.tanh(),
    "hardswish": lambda x, y: Q.hardswish(x, SCALE, ZERO),
    "leaky_relu": lambda x, y: (
        Q.leaky_relu(x, 0.2, False, SCALE, ZERO),
        F.leaky_relu_(y.clone(), 0.317),
    ),
    "layer_norm": lambda x, y: Q.layer_norm(
        x, [13], torch.linspace(-1, 2, 13), torch.linspace(1, 0, 13), 1e-5, 0.03, ZERO
    ),
    "batch_norm2d": lambda x, y: Q.batch_norm2d(x, *statistics(), SCALE, ZERO),
    "batch_norm2d_relu": lambda x, y: Q.batch_norm2d_relu(x, *statistics(), SCALE, ZERO),
    "batch_norm3d": lambda x, y: Q.batch_norm3d(x.unsqueeze(2), *statistics(), SCALE, ZERO),
    "batch_norm3d_relu": lambda x, y: Q.batch_norm3d_relu(x.unsqueeze(3), *statistics(), 0.1, 5),
    "batch_norm": lambda x, y: Q.batch_norm(x, *statistics(), SCALE, ZERO),
    "avg_pool2d": lambda x, y: (F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(y, 3)),
    "avg_pool3d": lambda x, y: F.avg_pool3d(x.unsqueeze(0), 3),
    "adaptive_avg_pool2d": lambda x, y: (F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(y, 5)),
    "adaptive_avg_pool3d": lambda x, y: F.adaptive_avg_pool3d(x.unsqueeze(0), (8, 5, 1)),
    "mean": lambda x, y: (x.mean((2, 3)), y.mean(3, keepdim=True)),
}


def image(kind, channels_last, **parameters):
    x = random_codes(2, 8, 15, 13, kind=kind, **parameters)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


@pytest.mark.parametrize(("kind", "channels_last"), [("quint8", True), ("qint8", False)])
@pytest.mark.parametrize("name", EXACT)
def test_exact_operator(name, kind, channels_last, backend):
    like_eager(EXACT[name], image(kind, channels_last), tolerance=0)


@pytest.mark.parametrize(("kind", "channels_last"), [("quint8", False), ("qint8", True)])
@pytest.mark.parametrize("name", ROUNDED)
def test_rounding_operator(name, kind, channels_last, backend):
    x, y = image(kind, channels_last), image(kind, channels_last, scale=0.0219, zero_point=140)
    like_eager(ROUNDED[name], x, y, ties=0.01)


def test_channel_shuffle(backend):
    like_eager(lambda x: F.channel_shuffle(x, 2), image("quint8", True))


def test_each_engine_gives_its_own_layouts(engine, cpu_backend):
    x, y = image("quint8", True), image("quint8", True, scale=0.0219)
    for name in ("relu", "max_pool2d"):
        like_eager(EXACT[name], x)
    # QNNPACK scrambles a channels-last tensor that it clamps.
    like_eager(EXACT["hardtanh"], x.contiguous())
    for name in ("add_relu", "sigmoid", "hardsigmoid", "hardswish", "avg_pool2d", "mean"):
        like_eager(ROUNDED[name], x, y, ties=0.01)


def test_layouts_of_results_from_unusual_operands(backend):
    def results(x):
        gray, turned = x[:, :1].contiguous(), x.contiguous().transpose(2, 3)
        return (
            F.interpolate(x[:, 1:6], scale_factor=2.0),
            torch.cat([gray, gray], 1),
            torch.cat([gray, gray], -3),
            Q.cat([gray, gray], -3, SCALE, ZERO),
            Q.add(turned[..., :1], turned, SCALE, ZERO),
            Q.mul(turned[..., :1], turned, SCALE, ZERO),
        )

    like_eager(results, image("quint8", True), ties=0.01)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("divisor", [{"count_include_pad": False}, {"divisor_override": 5}])
def test_each_engines_divisors(divisor, ceil_mode, engine, cpu_backend):
    def pool(x):
        return F.avg_pool2d(x, 3, 2, 1, ceil_mode, **divisor)

    x = image("quint8", False)
    with falling_back() if engine == "qnnpack" and not ceil_mode else compiled():
        actual = traced(pool, x)(x)
    expect_same(actual, pool(x), ties=0.01)


@pytest.mark.parametrize("channels_last", [False, True])
def test_pools_round_ties_as_eager_does(channels_last, backend):
    def pools(x):
        return (
            F.avg_pool2d(x, 2),
            F.adaptive_avg_pool2d(x[:, :, :4, :4], 2),
            F.avg_pool1d(x.flatten(2), 2),
        )

    like_eager(pools, image("quint8", channels_last))


@pytest.mark.parametrize("length", [1, 133, 100_003])
@pytest.mark.parametrize("kind", KINDS)
def test_quantize_per_tensor(kind, length, backend):
    def convert(x):
        return torch.quantize_per_tensor(x, 0.0173, 31, getattr(torch, kind))

    like_eager(convert, torch.randn(length) * 2, ties=1e-4)


def test_quantizing_ties_and_what_is_not_finite(backend):
    x = torch.tensor([0.25, 0.75, 1.25, 1e3, -1e3, torch.inf, -torch.inf, torch.nan])
    like_eager(lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.quint8), x)


@pytest.mark.parametrize("kind", KINDS)
def test_per_channel_tensors_enter_and_leave(kind, backend):
    def convert(x, scales, zero_points):
        return torch.quantize_per_channel(x, scales, zero_points, 1, getattr(torch, kind))

    inputs = torch.randn(3, 5, 7), torch.rand(5) / 10 + 0.01, torch.randint(0, 100, [5])
    like_eager(convert, *inputs, ties=0.01)
    like_eager(lambda x: (x.dequantize(), x.int_repr()), convert(*inputs))


def test_codes_become_a_quantized_tensor(backend):
    codes = torch.arange(200, dtype=torch.uint8)
    like_eager(lambda x: torch._make_per_tensor_quantized_tensor(x + 1, 0.1, 7), codes)


def test_views_and_writes_reach_the_input(backend):
    def clip(x):
        x[1:].relu_()
        return x[0], Q.relu6(x, True)

    x = random_codes(3, 40)
    ours, theirs = x.clone(), x.clone()
    row, whole = fused_whole(traced(clip, x.clone()), ours)
    expect_same((row, whole, ours), (*clip(theirs), theirs))
    assert row.data_ptr() == whole.data_ptr() == ours.data_ptr()


def test_a_blocklisted_operator_splits_a_chain(backend):
    def chain(a, b):
        a, b = (torch.quantize_per_tensor(t, 0.03, 120, torch.quint8) for t in (a, b))
        middle = Q.add_relu(Q.add(a, b, 0.0507, 128), b, 0.0413, 3)
        return Q.add(middle, a, 0.0711, 100).dequantize()

    inputs = torch.randn(50), torch.randn(50)
    torch_glow.setFusionBlocklist(["quantized::add_relu"])
    script = traced(chain, *inputs)
    group = "glow::FusionGroup"
    assert kinds(executed_graph(script, *inputs)) == [group, "quantized::add_relu", group]
    with compiled():
        assert torch.equal(script(*inputs), chain(*inputs))


def test_changing_parameters_are_read_on_each_call(backend):
    def work(x, y, scale, zero_point):
        fresh = torch.quantize_per_tensor(y, scale, zero_point, torch.quint8)
        total = Q.add_relu(x, fresh, float(scale), int(zero_point))
        return total, x.relu(), Q.add(x, 2.0), Q.mul(fresh, -2.0)

    script = scripted(work)
    with counting() as growth:
        for step in range(20):
            x = random_codes(500, scale=0.0107 * (step + 1), zero_point=step * 9)
            inputs = x, torch.randn(500), torch.tensor(0.0313 + step / 97), torch.tensor(step * 5)
            expect_same(fused_whole(script, *inputs), work(*inputs), ties=0.02)
    assert growth["plans_compiled"] == 1


def test_changing_numbers_share_their_code(cpu_backend):
    def add(x, scale: float, zero_point: int):
        return Q.add(x, x, scale, zero_point)

    script, x = scripted(add), random_codes(500)
    with counting() as growth:
        for step in range(1, 40):
            inputs = x, 0.0713 + step / 311, step
            expect_same(fused_whole(script, *inputs), add(*inputs), ties=0.02)
    assert growth["kernels_compiled"] <= 4


@pytest.mark.parametrize(
    ("function", "make", "reason"),
    [
        (
            torch.dequantize,
            lambda: torch.quantize_per_tensor(torch.randn(5), 0.01, 0, torch.qint32),
            "not to 8 bits",
        ),
        (lambda x: x.sort()[0], lambda: random_codes(9), "on quantized tensors"),
        (
            lambda x: x[1],
            lambda: torch.quantize_per_channel(
                torch.randn(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([1, 2]), 0, torch.qint8
            ),
            "per channel",
        ),
    ],
)
def test_the_rest_stays_with_pytorch(function, make, reason, backend):
    x = make()
    script = traced(lambda x: function(x), x)
    with falling_back():
        expect_same(script(x), function(x))
    assert reason in str(torch_glow.explain(script, x))


def test_mistakes_get_eagers_exceptions(backend):
    def convert(x, zero_point):
        return torch.quantize_per_tensor(x, torch.tensor(0.1), zero_point, torch.quint8)

    with pytest.raises(RuntimeError, match="zero_point"):
        scripted(convert)(torch.randn(4), torch.tensor(256))

    def add(a, b):
        return Q.add(a, b, 0.1, 0)

    with pytest.raises(RuntimeError, match="same data type"):
        scripted(add)(random_codes(4), random_codes(4, kind="qint8"))
