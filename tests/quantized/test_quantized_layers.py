"""The operators that take packed weights or row-wise quantized tables."""

import gc

import pytest
import torch
import torch.nn.functional as F
from codes import Holding, Q, expect_same, fused_whole, like_eager, random_codes
from torch import nn
from torch.ao.nn import quantized as nnq
from torch.ao.nn.quantized import dynamic as nnqd
from torch.ao.quantization import quantize_dynamic
from torch.multiprocessing.reductions import StorageWeakRef

import torch_glow
from observing import compiled, counting, falling_back, scripted, traced
from tests.reloading import reloaded


def random_weights(*shape, per_channel=True, centred=True, most=127):
    codes = torch.randint(-most, most + 1, shape, dtype=torch.int8)
    if not per_channel:
        return torch._make_per_tensor_quantized_tensor(codes, 0.0013, 0 if centred else -9)
    zero_points = torch.randint(-20, 20, shape[:1]) * (not centred)
    scales = torch.rand(shape[0], dtype=torch.float64) / 1000 + 0.001
    return torch._make_per_channel_quantized_tensor(codes, scales, zero_points, 0)


def expect_exact(actual, product, x, weights, bias, relu):
    """Eager's sums saturate, so this works them out in float64. A near tie may go either way."""
    reals = product(x.dequantize().double(), weights.dequantize().double(), bias.double())
    steps = (reals.relu() if relu else reals) / actual.q_scale() + actual.q_zero_point()
    assert (actual.int_repr() - steps.clamp(0, 255)).abs().max() < 0.502
    assert actual.int_repr().unique().numel() > 20


@pytest.mark.usefixtures("int8_products")
def test_sums_do_not_saturate(engine, backend):
    x = torch._make_per_tensor_quantized_tensor(torch.full([1, 64], 255, dtype=torch.uint8), 1, 0)
    weights = torch.quantize_per_tensor(torch.full([3, 64], 127.0), 1, 0, torch.qint8)
    layer = Holding(lambda packed, x: Q.linear(x, packed, 10_000.0, 0), Q.linear_prepack(weights))
    assert fused_whole(traced(layer, x), x).int_repr().tolist() == [[207] * 3]


@pytest.mark.parametrize("shape", [(1, 70), (37, 70), (2, 9, 70)])
@pytest.mark.parametrize(
    ("relu", "per_channel", "centred"),
    [(False, True, True), (True, False, True), (True, True, False), (False, False, False)],
)
@pytest.mark.usefixtures("int8_products")
def test_linear(shape, relu, per_channel, centred, backend):
    weights = random_weights(90, 70, per_channel=per_channel, centred=centred)
    x, bias, op = random_codes(*shape), torch.randn(90), Q.linear_relu if relu else Q.linear
    layer = Holding(lambda packed, x: op(x, packed, 0.07, 99), Q.linear_prepack(weights, bias))
    expect_exact(fused_whole(traced(layer, x), x), F.linear, x, weights, bias, relu)


# The input's shape, the weights', and the stride, padding, dilation and groups.
CONVOLUTIONS = [
    ((2, 20, 31), (24, 20, 3), 2, 1, 1, 1),
    ((1, 3, 17, 19), (16, 3, 5, 5), 2, 2, 1, 1),
    ((2, 32, 9, 11), (40, 32, 1, 1), 1, 0, 1, 1),
    ((1, 32, 9, 11), (12, 16, 3, 3), 1, 2, 2, 2),
    ((1, 24, 9, 11), (24, 1, 3, 3), 1, 1, 1, 24),
    ((1, 8, 5, 6, 7), (10, 8, 3, 3, 3), 1, 1, 1, 1),
]


def convolution(case, weights, bias, relu):
    *_, stride, padding, dilation, groups = case
    axes = weights.dim() - 2
    window = [stride] * axes, [padding] * axes, [dilation] * axes, groups
    op = getattr(Q, f"conv{axes}d" + "_relu" * relu)
    packed = getattr(Q, f"conv{axes}d_prepack")(weights, bias, *window)
    plain = getattr(F, f"conv{axes}d")
    return Holding(lambda p, x: op(x, p, 0.06, 99), packed), lambda *args: plain(*args, *window)


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
@pytest.mark.parametrize("is_usual", [True, False])
@pytest.mark.usefixtures("int8_products")
def test_convolution(case, is_usual, backend):
    weights = random_weights(*case[1], per_channel=is_usual, centred=is_usual)
    x, bias = random_codes(*case[0]), torch.randn(case[1][0])
    layer, plain = convolution(case, weights, bias, relu=is_usual)
    expect_exact(fused_whole(traced(layer, x), x), plain, x, weights, bias, relu=is_usual)


@pytest.mark.parametrize("zero_point", [20, 255])
@pytest.mark.usefixtures("int8_products")
def test_padding_above_all_the_codes(zero_point, backend):
    weights = torch.quantize_per_tensor(torch.full([32, 32, 3, 3], 127.0), 1, 0, torch.qint8)
    packed = Q.conv2d_prepack(weights, None, [1, 1], [1, 1], [1, 1], 1)

    def convolve(packed, codes):
        x = torch._make_per_tensor_quantized_tensor(codes.clamp(max=20), 1, zero_point)
        return Q.conv2d(x, packed, 40_000.0, 255)

    layer, codes = Holding(convolve, packed), torch.randint(256, [1, 32, 6, 6], dtype=torch.uint8)
    script = traced(layer, codes)
    with compiled():
        actual = script(codes)
    image = F.pad(codes.clamp(max=20).double() - zero_point, [1] * 4)
    sums = F.conv2d(image, weights.dequantize().double())
    assert torch.equal(actual.int_repr(), (sums / 40_000 + 255).round().clamp(0, 255).byte())


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.usefixtures("int8_products")
def test_a_scripted_convolutions_padding_modes(mode, backend):
    layer, x = nnq.Conv2d(4, 6, 3, padding=1, padding_mode=mode), random_codes(1, 4, 7, 7)
    layer.set_weight_bias(random_weights(6, 4, 3, 3, most=63), torch.randn(6))
    layer.scale, layer.zero_point = 0.05, 100
    script = torch_glow.jit.script(layer)
    with counting() as growth:
        expect_same(script(x), layer(x), ties=0.01)
    assert growth["compiled_runs"] > 0
    assert (growth["fallback_runs"] == 0) == (mode == "zeros")


def test_each_engines_products(engine, cpu_backend):
    """With weights of 7 bits, eager's sums are exact too."""
    # QNNPACK cannot unpack the last, of three axes.
    for case in CONVOLUTIONS[:2] + CONVOLUTIONS[4 : 5 if engine == "qnnpack" else 6]:
        weights = random_weights(*case[1], most=63)
        layer, _ = convolution(case, weights, torch.randn(case[1][0]), relu=False)
        like_eager(layer, random_codes(*case[0]), ties=0.002)
    packed = Q.linear_prepack(random_weights(50, 70, most=63), torch.randn(50))
    layer = Holding(lambda packed, x: Q.linear(x, packed, 0.003, 99), packed)
    like_eager(layer, random_codes(30, 70, zero_point=8, count=16), ties=0.002)
    for reduced in (False, True):
        layer = Holding(lambda packed, x, r=reduced: Q.linear_dynamic(x, packed, r), packed)
        like_eager(layer, torch.randn(3, 5, 70))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.usefixtures("int8_products")
def test_dynamic_linear_over_any_range(per_channel, backend):
    packed = Q.linear_prepack(random_weights(50, 70, per_channel=per_channel), torch.randn(50))
    layer = Holding(lambda packed, x: Q.linear_dynamic(x, packed, True), packed)
    x = torch.randn(4, 70)
    script = like_eager(layer, x)
    for other in (x.abs() + 1, -x.abs(), x * 0, x * 1e-4, x * 1e-40, x.clamp(-1, 1) * 3):
        expect_same(fused_whole(script, other), layer(other))
    x[1, 2] = torch.inf
    with falling_back():
        torch.testing.assert_close(script(x), layer(x), equal_nan=True)
    like_eager(Holding(lambda packed, x: Q.linear_relu_dynamic(x, packed, True), packed), x[2:])


@pytest.mark.parametrize("rows", [1, 33])
def test_linear_with_half_weights(rows, backend):
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        pytest.skip("this PyTorch packs no half weights")
    packed = Q.linear_prepack_fp16(torch.randn(50, 70) / 8, torch.randn(50))
    for op in (Q.linear_dynamic_fp16, Q.linear_relu_dynamic_fp16):
        like_eager(Holding(lambda packed, x, op=op: op(x, packed), packed), torch.randn(rows, 70))


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize("dtype", ["qint8", "float16"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("is_deep", [False, True])
@pytest.mark.usefixtures("int8_products")
def test_dynamic_recurrent_layers(kind, dtype, is_deep, backend):
    layer = kind(12, 20, 1 + is_deep, bidirectional=is_deep, batch_first=is_deep)
    model = quantize_dynamic(Recurrent(layer).eval(), dtype=getattr(torch, dtype))
    x = torch.randn(4, 3, 12)
    for ours in (torch_glow.jit.script(model), torch_glow.lower(model, x, backend)):
        with compiled():
            expect_same(ours(x), model(x))
        assert not torch_glow.explain(ours, x).leftovers


def table(bits, rows=50, width=24):
    prepack = Q.embedding_bag_byte_prepack if bits == 8 else Q.embedding_bag_4bit_prepack
    # Rows of every size, so that some scales are subnormal in half precision.
    return prepack(torch.randn(rows, width) * torch.logspace(-5, 0.5, rows)[:, None])


def bag_of(bits):
    return getattr(Q, f"embedding_bag_{'byte' if bits == 8 else '4bit'}_rowwise_offsets")


@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.int32), (8, torch.int64), (4, torch.int64)])
@pytest.mark.parametrize(
    "offsets", [[0, 40], [0, 3, 3, 16, 40, 40], [0, 0, 1, 2, 5, 9, 17, 30, 40]], ids=str
)
def test_bags_of_rowwise_tables(bits, dtype, offsets, backend):
    def bags(rows, indices, offsets, weights):
        bag = bag_of(bits)
        return (
            bag(rows, indices, offsets[:-1]),
            bag(rows, indices, offsets, per_sample_weights=weights, include_last_offset=True),
            bag(rows, indices.view(8, 5)),
        )

    offsets = torch.tensor(offsets, dtype=dtype)
    inputs = table(bits), torch.randint(50, [40], dtype=dtype), offsets, torch.randn(40)
    script = like_eager(bags, *inputs)
    inputs[1][-1] = 50
    with pytest.raises((RuntimeError, IndexError), match="50"):
        script(*inputs)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("width", [2, 64, 134, 300])
def test_bags_of_any_width(bits, width, backend):
    offsets = torch.randint(700, [90]).sort()[0] * (torch.arange(90) > 0)
    inputs = table(bits, width=width), torch.randint(50, [700]), offsets
    like_eager(lambda *operands: bag_of(bits)(*operands), *inputs, tolerance=1e-4)


@pytest.mark.parametrize("dtype", ["quint8", "quint4x2"])
def test_embedding_modules(dtype, backend):
    dtype = getattr(torch, dtype)
    scales, zero_points = torch.rand(30) / 10 + 0.01, torch.rand(30) * 10
    weights = torch.quantize_per_channel(torch.randn(30, 16), scales, zero_points, 0, dtype)
    rows, bags = nnq.Embedding(30, 16, dtype=dtype), nnq.EmbeddingBag(30, 16, dtype=dtype)
    rows.set_weight(weights)
    bags.set_weight(weights)
    indices = torch.randint(30, [12])
    like_eager(rows, indices)
    like_eager(rows, indices.view(3, 4))
    like_eager(bags, indices, torch.tensor([0, 5, 6]))


def test_convert_fused_to_fp16_rounds_scales_and_biases(backend):
    rows, indices = table(8), torch.arange(50).view(10, 5)
    rows[0, -4:] = torch.tensor([1e5]).view(torch.uint8)
    script = like_eager(lambda rows, indices: bag_of(8)(rows, indices), rows, indices)
    numbers = rows[:, -8:].contiguous().view(torch.float32)
    for clip, bounded in ((False, numbers), (True, numbers.clamp(max=65504))):
        rounded = torch.cat([rows[:, :-8], bounded.half().float().view(torch.uint8)], 1)
        expected = bag_of(8)(rounded, indices)
        assert not torch.allclose(expected[1:], bag_of(8)(rows, indices)[1:], 1e-5, 1e-5)
        torch_glow.enable_convert_fused_to_fp16()
        (torch_glow.enable_clip_fp16 if clip else torch_glow.disable_clip_fp16)()
        expect_same(fused_whole(script, rows, indices), expected)


def small_layer():
    layer = nnqd.Linear(40, 24)
    layer.set_weight_bias(random_weights(24, 40), torch.randn(24))
    return layer.eval()


@pytest.mark.usefixtures("int8_products")
def test_packed_weights_are_live_under_the_pass(backend):
    layer, other, x = small_layer(), small_layer(), torch.randn(5, 40)
    script, twin = torch_glow.jit.script(layer), torch_glow.jit.script(other)
    expect_same(fused_whole(script, x), layer(x))
    expect_same(fused_whole(twin, x), other(x))
    with counting() as growth:
        fused_whole(script, x)
    assert growth["plans_compiled"] == growth["weights_prepared"] == 0

    layer.bias().add_(1)
    expect_same(fused_whole(script, x), layer(x))
    layer.set_weight_bias(random_weights(24, 40, centred=False), None)
    script._packed_params._packed_params = layer._packed_params._packed_params
    expect_same(fused_whole(script, x), layer(x))


def small_convolution():
    layer = nnq.Conv1d(4, 6, 3)
    layer.set_weight_bias(random_weights(6, 4, 3), torch.randn(6))
    return nn.Sequential(nnq.Quantize(0.05, 128, torch.quint8), layer.eval())


FORMS = {
    "module": lambda model: model,
    "scripted": torch_glow.jit.script,
    "frozen": lambda model: torch_glow.jit.freeze(torch_glow.jit.script(model).eval()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("make", [lambda: nn.Sequential(small_layer()), small_convolution])
@pytest.mark.parametrize("blocklist", [[], ["quantized::linear_dynamic", "quantized::conv1d"]])
@pytest.mark.usefixtures("int8_products")
def test_lower_takes_a_snapshot_of_packed_weights(form, make, blocklist, backend):
    model, inputs = make(), [torch.randn(5, 4, 40), torch.randn(2, 4, 40)]
    lowered = torch_glow.lower(FORMS[form](model), inputs[0], backend, blocklist=blocklist)
    reference = reloaded(lowered)
    model[-1].bias().add_(5)
    for twin in (lowered, reloaded(lowered)):
        for x in inputs:
            with counting() as growth:
                expect_same(twin(x), reference(x))
            assert growth["compiled_runs"] or blocklist


def test_replaced_weights_are_freed(cpu_backend):
    layer, x = small_layer(), torch.randn(5, 40)
    script = torch_glow.jit.script(layer)
    fused_whole(script, x)
    bias = StorageWeakRef(layer.bias().untyped_storage())
    layer.set_weight_bias(random_weights(24, 40), None)
    script._packed_params._packed_params = layer._packed_params._packed_params
    gc.collect()
    assert bias.expired()


def test_weights_that_each_call_packs_stay_with_pytorch(backend):
    def layer(x, weights):
        return Q.linear_dynamic(x + 1, Q.linear_prepack(weights), True)

    script, x, weights = scripted(layer), torch.randn(5, 40), random_weights(24, 40)
    with counting() as growth:
        for _ in range(3):
            expect_same(script(x, weights), layer(x, weights))
    assert growth["plans_compiled"] == 1
    assert "packed anew" in str(torch_glow.explain(script, x, weights))
