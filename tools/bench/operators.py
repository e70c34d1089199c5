"""The `operators` suite: a member of each operator family, on a small and a large input."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.bench.workloads import Built, Workload

# Every maker takes one size, n. Most inputs have n * n elements.
SIZES = {"small": 32, "large": 1024}
Maker = Callable[[int], Built]


class Function(nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> object:
        return self.function(*inputs)


def matrix(n: int) -> Tensor:
    return torch.randn(n, n)


def positive(n: int) -> Tensor:
    return torch.rand(n, n) + 0.5


def doubles(n: int) -> Tensor:
    return matrix(n).double()


def halves(n: int) -> Tensor:
    return matrix(n).half()


def indices(n: int) -> Tensor:
    return torch.randint(n, (n, n))


def rows(n: int) -> Tensor:
    return torch.randperm(n)


def signal(n: int) -> Tensor:
    return torch.randn(1, 64, n * n // 64)


def image(n: int) -> Tensor:
    return torch.randn(1, 64, n // 8, n // 8)


def volume(n: int) -> Tensor:
    return torch.randn(1, 16, 4, n // 8, n // 8)


def grid(n: int) -> Tensor:
    return torch.rand(1, n // 8, n // 8, 2) * 2 - 1


def sequence(n: int) -> Tensor:
    return torch.randn(n // 8, 2, 128)


def heads(n: int) -> Tensor:
    return torch.randn(1, 8, n // 4, 64)


def of(function: Callable[..., object], *makers: Callable[[int], Tensor]) -> Maker:
    return lambda n: (Function(function), tuple(make(n) for make in makers or [matrix]))


class Layer(nn.Module):
    """Gives a layer its input `copies` times, and keeps its first result."""

    def __init__(self, inner: nn.Module, copies: int) -> None:
        super().__init__()
        self.inner = inner
        self.copies = copies

    def forward(self, x: Tensor) -> Tensor:
        result = self.inner(*[x] * self.copies)
        return result[0] if isinstance(result, tuple) else result


def layer(
    make: Callable[[int], nn.Module], data: Callable[[int], Tensor], copies: int = 1
) -> Maker:
    return lambda n: (Layer(make(n), copies), (data(n),))


def write_through_view(x: Tensor) -> Tensor:
    y = x.clone()
    y[:, ::2].mul_(2)
    return y


FAMILIES: dict[str, Maker] = {
    "add": of(torch.add, matrix, matrix),
    "add_half": of(torch.add, halves, halves),
    "remainder": of(torch.remainder, matrix, positive),
    "floor_divide_int": of(lambda i: i // 7, indices),
    "compare": of(torch.lt, matrix, matrix),
    "bitwise": of(torch.bitwise_xor, indices, indices),
    "sin": of(torch.sin),
    "atan2": of(torch.atan2, matrix, matrix),
    "exp": of(torch.exp),
    "exp_double": of(torch.exp, doubles),
    "log": of(torch.log, positive),
    "pow": of(torch.pow, positive, matrix),
    "erf": of(torch.erf),
    "tanh": of(torch.tanh),
    "softplus": of(F.softplus),
    "where": of(lambda x, y: torch.where(x > 0, x, y), matrix, matrix),
    "cast": of(lambda x: x.half()),
    "transpose": of(lambda x: x.t().contiguous()),
    "cat": of(lambda x, y: torch.cat([x, y], 1), matrix, matrix),
    "stack": of(lambda x, y: torch.stack([x, y], 2), matrix, matrix),
    "repeat": of(lambda x: x.repeat(2, 2)),
    "flip": of(lambda x: x.flip(1)),
    "roll": of(lambda x: x.roll(3, 1)),
    "pad_constant": of(lambda x: F.pad(x, [2] * 4), image),
    "pad_reflect": of(lambda x: F.pad(x, [2] * 4, "reflect"), image),
    "triu": of(torch.triu),
    "pixel_shuffle": of(lambda x: F.pixel_shuffle(x, 2), image),
    "view_write": of(write_through_view),
    "im2col": of(lambda x: F.unfold(x, 2), image),
    "factory": of(lambda x: torch.ones_like(x) * torch.arange(x.size(1))),
    "sum_all": of(torch.sum, positive),
    "sum_rows": of(lambda x: x.sum(1)),
    "sum_columns": of(lambda x: x.sum(0)),
    "var": of(lambda x: x.var(1)),
    "max_indices": of(lambda x: tuple(x.max(1))),
    "argmax": of(lambda x: x.argmax(0)),
    "any": of(lambda x: (x > 1).any(1)),
    "vector_norm": of(lambda x: torch.linalg.vector_norm(x, dim=1)),
    "logsumexp": of(lambda x: x.logsumexp(1)),
    "cumsum": of(lambda x: x.cumsum(1)),
    "sort": of(lambda x: x.sort(1)[0]),
    "topk": of(lambda x: x.topk(5)[0]),
    "embedding": layer(lambda n: nn.Embedding(n, n), rows),
    "embedding_bag": layer(lambda n: nn.EmbeddingBag(n, 32), indices),
    "gather": of(lambda x, i: x.gather(1, i), matrix, indices),
    "index": of(lambda x, i: x[:, i], matrix, rows),
    "index_select": of(lambda x, i: x.index_select(0, i), matrix, rows),
    "index_put": of(lambda x, i, y: x.index_put((i,), y), matrix, rows, matrix),
    "index_add": of(lambda x, i, y: x.index_add(0, i, y), matrix, rows, matrix),
    "scatter_add": of(lambda x, i, y: x.scatter_add(1, i, y), matrix, indices, matrix),
    "linear": layer(lambda n: nn.Linear(n, n), matrix),
    "matmul": of(torch.matmul, matrix, matrix),
    "matmul_double": of(torch.matmul, doubles, doubles),
    "matvec": of(lambda x, y: x @ y[0], matrix, matrix),
    "einsum": of(partial(torch.einsum, "bhid,bhjd->bhij"), heads, heads),
    "conv1d": layer(lambda n: nn.Conv1d(64, 64, 5), signal),
    "conv2d": layer(lambda n: nn.Conv2d(64, 64, 3, padding=1), image),
    "conv3d": layer(lambda n: nn.Conv3d(16, 16, 3, padding=1), volume),
    "conv_grouped": layer(lambda n: nn.Conv2d(64, 64, 3, padding=2, dilation=2, groups=8), image),
    "conv_depthwise": layer(lambda n: nn.Conv2d(64, 64, 3, padding=1, groups=64), image),
    "conv_transposed": layer(lambda n: nn.ConvTranspose2d(64, 32, 4, 2, 1), image),
    "max_pool": of(lambda x: F.max_pool2d(x, 3, 2, 1), image),
    "avg_pool": of(lambda x: F.avg_pool2d(x, 3, 2, 1), image),
    "adaptive_pool": of(lambda x: F.adaptive_avg_pool2d(x, 3), image),
    **{
        f"resize_{mode}": of(partial(F.interpolate, scale_factor=2, mode=mode), image)
        for mode in ("nearest", "bilinear", "bicubic")
    },
    "grid_sample": of(partial(F.grid_sample, align_corners=False), image, grid),
    "batch_norm": layer(lambda n: nn.BatchNorm2d(64), image),
    "layer_norm": layer(nn.LayerNorm, matrix),
    "group_norm": layer(lambda n: nn.GroupNorm(8, 64), image),
    "instance_norm": layer(lambda n: nn.InstanceNorm2d(64), image),
    "rms_norm": layer(nn.RMSNorm, matrix),
    "softmax": of(lambda x: x.softmax(1)),
    "log_softmax_columns": of(lambda x: x.log_softmax(0)),
    "attention": of(partial(F.scaled_dot_product_attention, is_causal=True), heads, heads, heads),
    "multihead": layer(lambda n: nn.MultiheadAttention(128, 4), sequence, copies=3),
    "encoder_layer": layer(lambda n: nn.TransformerEncoderLayer(128, 4, 512), sequence),
    "lstm": layer(lambda n: nn.LSTM(128, 128, bidirectional=True), sequence),
    "gru": layer(lambda n: nn.GRU(128, 128, num_layers=2), sequence),
    "rnn": layer(lambda n: nn.RNN(128, 128), sequence),
}

_ALL = [
    Workload(f"op_{family}_{size}", "operators", partial(make, n))
    for family, make in FAMILIES.items()
    for size, n in SIZES.items()
]
WORKLOADS = {workload.name: workload for workload in _ALL}
