"""Workloads that leave little to fuse, or that have shapes which no kernel was made for."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao.nn import quantized as nnq
from torch.ao.nn.quantized import dynamic as nnqd

import torch_glow
from tools.bench.operators import Function, Layer
from tools.bench.workloads import Built, Workload, text, vision

Data = tuple[int, ...] | Callable[[], Tensor]  # A shape stands for normal random numbers.
Maker = Callable[[], Built]
Q = torch.ops.quantized


def make(data: Data) -> Tensor:
    return data() if callable(data) else torch.randn(data)


def of(function: Callable[..., object], *inputs: Data) -> Maker:
    return lambda: (Function(function), tuple(map(make, inputs)))


def layer(kind: Callable[..., nn.Module], *arguments: object, on: Data, **options: object) -> Maker:
    return lambda: (Layer(kind(*arguments, **options), 1), (make(on),))


def below(end: int, *shape: int) -> Data:
    return lambda: torch.randint(end, shape)


def channels_last(*shape: int) -> Data:
    return lambda: torch.randn(shape).contiguous(memory_format=torch.channels_last)


attention = F.scaled_dot_product_attention
CUBE = (61, 130, 127)
PRODUCTS: dict[str, Maker] = {
    "mm_odd": of(torch.mm, (517, 771), (771, 643)),
    "mm_deep": of(torch.mm, (9, 50_001), (50_001, 11)),
    "mm_shallow": of(torch.mm, (1001, 3), (3, 997)),
    "mm_narrow": of(torch.mm, (20_001, 67), (67, 3)),
    "mm_few_rows": of(torch.mm, (3, 1531), (1531, 2039)),
    "mm_transposed": of(lambda a, b: a.t() @ b.t(), (771, 217), (343, 771)),
    "vecmat": of(torch.matmul, (1531,), (1531, 2039)),
    "dot": of(torch.dot, (1_000_003,), (1_000_003,)),
    "bmm_tiny": of(torch.bmm, (20_001, 3, 3), (20_001, 3, 3)),
    "bmm_small": of(torch.bmm, (1001, 9, 17), (1001, 17, 7)),
    "bmm_odd": of(torch.bmm, (23, 77, 53), (23, 53, 91)),
    "bmm_vectors": of(torch.bmm, (301, 1, 129), (301, 129, 65)),
    "linear_row": layer(nn.Linear, 1531, 2039, on=(1, 1531)),
    "linear_rows": layer(nn.Linear, 1531, 2039, on=(13, 1531)),
    "linear_batch": layer(nn.Linear, 131, 257, on=(4099, 131)),
    "linear_score": layer(nn.Linear, 771, 1, on=(2049, 771)),
    "attention_long": of(attention, *[(1, 2, 1201, 40)] * 3),
    "attention_short": of(attention, *[(257, 6, 7, 24)] * 3),
    "attention_step": of(attention, (3, 8, 1, 80), *[(3, 8, 701, 80)] * 2),
    "lstm_wide": layer(nn.LSTM, 300, 700, on=(11, 1, 300)),
    "lstm_batch": layer(nn.LSTM, 50, 110, on=(21, 129, 50)),
    "lstm_long": layer(nn.LSTM, 5, 12, on=(1001, 1, 5)),
    "gru_batch": layer(nn.GRU, 50, 110, on=(21, 129, 50)),
    "lstm_cell": layer(nn.LSTMCell, 300, 500, on=(7, 300)),
}
CONVOLUTIONS: dict[str, Maker] = {
    "conv1d_audio": layer(nn.Conv1d, 1, 48, 251, 5, on=(1, 1, 16_001)),
    "conv1d_dilated": layer(nn.Conv1d, 40, 40, 3, dilation=27, on=(2, 40, 2001)),
    "conv1d_depthwise": layer(nn.Conv1d, 144, 144, 31, padding=15, groups=144, on=(3, 144, 301)),
    "conv1d_transposed": layer(nn.ConvTranspose1d, 96, 48, 16, 8, 4, on=(1, 96, 301)),
    "conv_blur": layer(nn.Conv2d, 1, 1, 7, padding=3, on=(1, 1, 481, 641)),
    "conv_blur_colours": layer(nn.Conv2d, 3, 3, 5, padding=2, groups=3, on=(2, 3, 241, 321)),
    "conv_few_channels": layer(nn.Conv2d, 6, 16, 5, on=(65, 6, 14, 14)),
    "conv_to_colours": layer(nn.Conv2d, 48, 3, 3, padding=1, on=(1, 48, 131, 151)),
    "conv_heavy_weights": layer(nn.Conv2d, 520, 520, 3, padding=1, on=(1, 520, 3, 3)),
    "conv_pointwise": layer(nn.Conv2d, 72, 40, 1, on=(3, 72, 57, 61)),
    "conv_patches": layer(nn.Conv2d, 3, 200, 14, 14, on=(2, 3, 210, 210)),
    "conv_strided": layer(nn.Conv2d, 40, 72, 3, 2, on=channels_last(5, 40, 45, 47)),
    "conv_groups_of_2": layer(nn.Conv2d, 96, 96, 3, groups=48, on=(2, 96, 45, 47)),
    "conv_multiplier": layer(nn.Conv2d, 24, 72, 3, groups=24, on=(2, 24, 45, 47)),
    "conv_depthwise_wide": layer(nn.Conv2d, 72, 72, 13, padding=6, groups=72, on=(1, 72, 45, 47)),
    "conv_transposed_odd": layer(nn.ConvTranspose2d, 40, 24, 3, 2, 1, 1, on=(2, 40, 33, 35)),
    "conv_transposed_seed": layer(nn.ConvTranspose2d, 100, 256, 4, on=(9, 100, 1, 1)),
    "conv_transposed_depthwise": layer(
        nn.ConvTranspose2d, 21, 21, 8, 4, groups=21, on=(1, 21, 33, 35)
    ),
    "conv3d_stem": layer(nn.Conv3d, 3, 24, (3, 7, 7), (1, 2, 2), on=(1, 3, 8, 57, 61)),
    "conv3d_transposed": layer(nn.ConvTranspose3d, 24, 12, 2, 2, on=(1, 24, 11, 13, 15)),
    "conv_given_weights": of(F.conv2d, (1, 130, 17, 19), (150, 130, 3, 3)),
}
WINDOWS: dict[str, Maker] = {
    "max_pool1d": layer(nn.MaxPool1d, 4, on=(7, 40, 3001)),
    "max_pool_last": layer(nn.MaxPool2d, 2, on=channels_last(5, 40, 65, 67)),
    "max_pool_wide": layer(nn.MaxPool2d, 13, 1, 6, on=(1, 96, 21, 23)),
    "max_pool_indices": layer(nn.MaxPool2d, 3, 2, return_indices=True, on=(5, 40, 65, 67)),
    "max_pool3d": layer(nn.MaxPool3d, 2, on=(2, 12, 21, 33, 35)),
    "avg_pool_wide": layer(nn.AvgPool1d, 25, 1, on=(7, 21, 721)),
    "avg_pool_global": layer(nn.AdaptiveAvgPool2d, 1, on=(17, 600, 7, 7)),
    "adaptive_pool_uneven": layer(nn.AdaptiveAvgPool2d, (13, 11), on=(3, 40, 65, 67)),
    "adaptive_max_pool": layer(nn.AdaptiveMaxPool2d, (5, 6), on=channels_last(3, 40, 65, 67)),
    "nearest_uneven": layer(nn.Upsample, (301, 333), on=(2, 5, 130, 127)),
    "nearest_last": layer(nn.Upsample, None, 2, on=channels_last(2, 40, 45, 47)),
    "bilinear_uneven": layer(nn.Upsample, (301, 333), None, "bilinear", on=(2, 5, 130, 127)),
    "bilinear_last": layer(nn.Upsample, None, 2, "bilinear", on=channels_last(2, 40, 45, 47)),
    "antialias": of(
        partial(F.interpolate, size=(111, 113), mode="bilinear", antialias=True), (1, 3, 481, 641)
    ),
    "trilinear": layer(nn.Upsample, None, 2, "trilinear", on=(1, 6, 17, 23, 25)),
    "unfold": layer(nn.Unfold, 7, stride=3, padding=2, on=(2, 12, 65, 67)),
}
LINES: dict[str, Maker] = {
    **{
        f"{name}_axis{axis}": of(partial(function, dim=axis), CUBE)
        for name, function in {
            "sum": torch.sum,
            "amax": torch.amax,
            "argmin": torch.argmin,
            "std": torch.std,
            "softmax": torch.softmax,
            "cumsum": torch.cumsum,
        }.items()
        for axis in range(3)
    },
    "sum_triples": of(lambda x: x.sum(1), (300_001, 3)),
    "sum_three_columns": of(lambda x: x.sum(0), (300_001, 3)),
    "argmax_all": of(torch.argmax, (1_000_003,)),
    "all": of(torch.all, (1_000_003,)),
    "softmax_pairs": of(lambda x: x.softmax(1), (200_001, 2)),
    "softmax_one_row": of(lambda x: x.softmax(1), (1, 150_001)),
    "layer_norm_short": layer(nn.LayerNorm, 6, on=(100_001, 6)),
    "group_norm_last": layer(nn.GroupNorm, 5, 40, on=channels_last(3, 40, 65, 67)),
    "cumsum_one_row": of(lambda x: x.cumsum(0), (500_009,)),
    "cummax": of(lambda x: tuple(x.cummax(1)), (301, 1001)),
    "sort_one_row": of(lambda x: x.sort()[0], (100_003,)),
    "sort_short_rows": of(lambda x: x.sort()[0], (10_001, 9)),
    "sort_columns": of(lambda x: x.sort(0)[0], (301, 257)),
    "topk_vocabulary": of(lambda x: x.topk(50)[0], (3, 50_257)),
    "topk_half": of(lambda x: x.topk(500)[0], (65, 1001)),
    "topk_experts": of(lambda x: x.topk(2)[0], (10_001, 8)),
}
MOVES: dict[str, Maker] = {
    "clone": of(torch.clone, CUBE),
    "clone_huge": of(torch.clone, (9001, 1001)),
    "zeros": of(torch.zeros_like, CUBE),
    "permute": of(lambda x: x.permute(2, 0, 1).contiguous(), CUBE),
    "interleave": of(lambda x: x.permute(1, 2, 0).contiguous(), (3, 481, 641)),
    "every_other": of(lambda x: x[..., ::2].contiguous(), CUBE),
    "cat_rows": of(lambda *parts: torch.cat(parts), *[(301, 1001)] * 3),
    "cat_many": of(lambda *parts: torch.cat(parts, 1), *[(257, 13)] * 60),
    "cat_step": of(lambda *parts: torch.cat(parts, 2), (2, 12, 301, 64), (2, 12, 1, 64)),
    "repeat_interleave": of(lambda x: x.repeat_interleave(3, 1), (301, 1001)),
    "view": of(lambda x: x.view(-1), CUBE),
    "view_transposed": of(lambda x: x.transpose(0, 1), CUBE),
    "view_pieces": of(lambda x: x.unbind(0), CUBE),
    "identity": of(lambda x: x.contiguous(), CUBE),
    "write_row": of(lambda x, y: x[5].copy_(y), CUBE, CUBE[1:]),
    "write_rows": of(lambda x, y: x.index_copy_(1, torch.arange(2), y), CUBE, (61, 2, 127)),
    "write_all": of(torch.relu_, CUBE),
    "embedding_few": layer(nn.Embedding, 30_011, 200, on=below(30_011, 1, 9)),
    "embedding_narrow": layer(nn.Embedding, 30_011, 5, on=below(30_011, 301, 101)),
    "embedding_bag": of(
        lambda i, table: F.embedding_bag(i, table, torch.arange(0, 20_000, 40), mode="sum"),
        below(30_011, 20_000),
        (30_011, 72),
    ),
    "take": of(torch.take, CUBE, below(1_000_000, 200_003)),
    "index_pairs": of(lambda x, i, j: x[i, j], CUBE, below(61, 3001), below(130, 3001)),
    "index_add_edges": of(
        lambda x, i, y: x.index_add(0, i, y), (2003, 24), below(2003, 30_011), (30_011, 24)
    ),
    "histogram": of(
        lambda x, i, y: x.scatter_add(0, i, y), (101,), below(101, 300_007), (300_007,)
    ),
    "one_hot": of(lambda i: F.one_hot(i, 301), below(301, 2003)),
    "masked_fill": of(lambda x, i: x.masked_fill(i > 0, 1), CUBE, below(2, 130, 127)),
}
UNARY = ["sqrt", "rsqrt", "sigmoid", "gelu", "silu", "mish", "elu", "tan", "asinh", "expm1"]
UNARY += ["log1p", "log2", "erfc", "lgamma", "round"]
FUNCTIONS: dict[str, Maker] = {
    name: of(getattr(torch, name, None) or getattr(F, name), (301, 1001)) for name in UNARY
} | {
    "power": of(lambda x: x.abs() ** 1.7, (301, 1001)),
    "fmod": of(lambda x: x.fmod(3), (301, 1001)),
    "divide_tensors": of(lambda x, i: x // (i + 1), (301, 1001), below(9, 301, 1001)),
}


def codes(*shape: int) -> Data:
    return lambda: torch.quantize_per_tensor(torch.randn(shape), 0.03, 120, torch.quint8)


def quantized(kind: type, plain: Callable[[], nn.Module], on: Data) -> Maker:
    def build() -> Built:
        source = plain()
        static = not kind.__module__.startswith(nnqd.__name__)
        quantization = torch.ao.quantization
        source.qconfig = quantization.get_default_qconfig("x86")
        if static:
            source.activation_post_process = source.qconfig.activation()
            source.activation_post_process(source(make(on).dequantize()))
        else:
            source.qconfig = quantization.default_dynamic_qconfig
        return Layer(kind.from_float(source), 1), (make(on),)

    return build


def bags(bits: str, rows: int) -> Maker:
    def build() -> Built:
        table = getattr(Q, f"embedding_bag_{bits}_prepack")(torch.randn(30_011, 72))
        look_up = getattr(Q, f"embedding_bag_{bits}_rowwise_offsets")
        return Function(look_up), (table, torch.randint(30_011, (rows,)), torch.arange(0, rows, 20))

    return build


QUANTIZED: dict[str, Maker] = {
    f"q_{name}_{size}": maker
    for size, image in {"small": (1, 8, 5, 7), "large": (3, 72, 45, 47)}.items()
    for name, maker in {
        "quantize": of(lambda x: torch.quantize_per_tensor(x, 0.03, 120, torch.quint8), image),
        "dequantize": of(torch.dequantize, codes(*image)),
        "relu": of(torch.relu, codes(*image)),
        "sigmoid": of(torch.sigmoid, codes(*image)),
        "hardswish": of(lambda x: Q.hardswish(x, 0.02, 20), codes(*image)),
        "add": of(lambda x, y: Q.add(x, y, 0.05, 120), codes(*image), codes(*image)),
        "cat": of(lambda *parts: Q.cat(parts, 1, 0.03, 120), codes(*image), codes(*image)),
        "max_pool": layer(nn.MaxPool2d, 2, on=codes(*image)),
        "avg_pool": layer(nn.AvgPool2d, 2, on=codes(*image)),
        "conv": quantized(nnq.Conv2d, partial(nn.Conv2d, image[1], 40, 3), codes(*image)),
        "linear": quantized(nnq.Linear, partial(nn.Linear, image[3], 200), codes(*image)),
        "dynamic": quantized(nnqd.Linear, partial(nn.Linear, image[3], 200), image),
        "bag8": bags("byte", 20 * image[1] * image[0] ** 2),
        "bag4": bags("4bit", 20 * image[1] * image[0] ** 2),
    }.items()
} | {
    "q_linear_row": quantized(nnq.Linear, partial(nn.Linear, 1531, 2039), codes(1, 1531)),
    "q_dynamic_rows": quantized(nnqd.Linear, partial(nn.Linear, 1531, 2039), (13, 1531)),
    "q_lstm": quantized(nnqd.LSTM, partial(nn.LSTM, 130, 200), (33, 2, 130)),
}


class Loop(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.step = nn.Linear(width, width)

    def forward(self, steps: Tensor) -> Tensor:
        state = steps[0]
        for i in range(steps.size(0)):
            state = torch.tanh(self.step(state) + steps[i])
        return state


class RowWriter(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        result = torch.zeros_like(x)
        for i in range(1, x.size(0)):
            result[i] = result[i - 1] * 0.5 + x[i]
        return result


class Halving(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        while bool(x.abs().max() > 1e-3):
            x = x / 2
        return x


def scripted(kind: Callable[..., nn.Module], *arguments: object, on: Data) -> Maker:
    return lambda: (torch_glow.jit.script(kind(*arguments)), (make(on),))


def chopped(x: Tensor) -> Tensor:
    for _ in range(20):
        x = torch.special.i0e(x + 1)  # It has no rule.
    return x


def selected(x: Tensor) -> Tensor:
    return (x[x > 0] * 2).sum()


def complex_numbers(x: Tensor) -> Tensor:
    return (torch.fft.rfft(x) * 2 + 1).abs()


CONTROL: dict[str, Maker] = {
    "loop_small": scripted(Loop, 24, on=(50, 2, 24)),
    "loop_large": scripted(Loop, 520, on=(50, 9, 520)),
    "loop_writes_small": scripted(RowWriter, on=(50, 24)),
    "loop_writes_large": scripted(RowWriter, on=(301, 2003)),
    "loop_on_data": scripted(Halving, on=(33, 35)),
    **{
        f"{function.__name__}_{size}": of(function, shape)
        for function in (chopped, selected, complex_numbers)
        for size, shape in {"small": (3, 10), "large": (130, 250)}.items()
    },
}


def lenet() -> nn.Module:
    features = [nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)]
    features += [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 10))


def upsampler() -> nn.Module:
    stages = [
        (nn.Upsample(scale_factor=2, mode=mode), nn.Conv2d(wide, narrow, 3, padding=1), nn.ELU())
        for mode, wide, narrow in [("nearest", 40, 20), ("bilinear", 20, 10), ("nearest", 10, 3)]
    ]
    return nn.Sequential(*(part for stage in stages for part in stage))


MODELS: dict[str, Maker] = {
    "lenet_b1": layer(lenet, on=(1, 1, 28, 28)),
    "lenet_b250": layer(lenet, on=(250, 1, 28, 28)),
    "upsampler": layer(upsampler, on=(2, 40, 23, 25)),
    "resnet_thumbnail": partial(vision, "resnet18", size=32),
    "resnet_batch": partial(vision, "resnet18", batch=48, size=40),
    "bert_batch": partial(
        text, "bert", 45, 24, hidden_size=192, intermediate_size=700, num_hidden_layers=2
    ),
}

_MAKERS = {
    "products": PRODUCTS,
    "convolutions": CONVOLUTIONS,
    "windows": WINDOWS,
    "lines": LINES,
    "moves": MOVES,
    "functions": FUNCTIONS,
    "quantized": QUANTIZED,
    "control": CONTROL,
    "awkward_models": MODELS,
}
WORKLOADS = {
    name: Workload(name, suite, maker)
    for suite, makers in _MAKERS.items()
    for name, maker in makers.items()
}
