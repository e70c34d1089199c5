"""The benchmark's workloads: whole `models`, and small fusible `graphs`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Built = tuple[nn.Module, tuple[Tensor, ...]]


@dataclass(frozen=True)
class Workload:
    name: str
    suite: str
    make: Callable[[], Built]

    def build(self) -> Built:
        """The module in eval mode and its inputs, the same in every process."""
        torch.manual_seed(0)
        module, inputs = self.make()
        return module.eval(), inputs


def vision(name: str, batch: int = 1, size: int = 224, **options: object) -> Built:
    """A torchvision model whose batch norms hold the statistics of random images."""
    import torchvision

    model = torchvision.models.get_model(name, **options)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(4, 3, size, size))
    return model, (torch.randn(batch, 3, size, size),)


class HiddenStates(nn.Module):
    """A transformers model with positional inputs and one tensor as its result."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False)[0]


def text(kind: str, length: int, batch: int = 1, **config: int) -> Built:
    import transformers

    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config))
    ids = torch.randint(1000, 20000, (batch, length))
    mask = torch.ones_like(ids)
    mask[:, -2:] = 0
    return HiddenStates(model), (ids, mask)


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(256, 256, num_layers=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Dlrm(nn.Module):
    TABLES, ROWS, WIDTH = 26, 20_000, 32

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(self.ROWS, self.WIDTH) for _ in range(self.TABLES))
        self.bottom = mlp(13, 256, 64, self.WIDTH)
        self.top = mlp(self.WIDTH + (self.TABLES + 1) ** 2, 256, 128, 1)

    def forward(self, dense: Tensor, sparse: Tensor) -> Tensor:
        bottom = self.bottom(dense).relu()
        rows = [table(sparse[:, i]) for i, table in enumerate(self.tables)]
        features = torch.stack([bottom, *rows], 1)
        pairs = torch.bmm(features, features.transpose(1, 2)).flatten(1)
        return self.top(torch.cat([bottom, pairs], 1)).sigmoid()


def dlrm() -> Built:
    return Dlrm(), (torch.randn(64, 13), torch.randint(Dlrm.ROWS, (64, Dlrm.TABLES)))


class BiasGelu(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x + self.bias)


def bias_gelu(*shape: int) -> Built:
    return BiasGelu(shape[-1]), (torch.randn(shape),)


class ResidualNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.norm.weight)
        nn.init.normal_(self.norm.bias)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.norm(x + residual)


def residual_norm(*shape: int) -> Built:
    return ResidualNorm(shape[-1]), (torch.randn(shape), torch.randn(shape))


class MaskedSoftmax(nn.Module):
    def forward(self, scores: Tensor, mask: Tensor) -> Tensor:
        return (scores * 0.125).masked_fill(mask, -1e9).softmax(-1)


def masked_softmax(*shape: int) -> Built:
    return MaskedSoftmax(), (torch.randn(shape), torch.rand(shape[0], 1, 1, shape[3]) < 0.2)


class LstmGates(nn.Module):
    def forward(self, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        enter, forget, update, leave = gates.chunk(4, 1)
        cell = forget.sigmoid() * cell + enter.sigmoid() * update.tanh()
        return leave.sigmoid() * cell.tanh(), cell


def lstm_gates(rows: int, width: int) -> Built:
    return LstmGates(), (torch.randn(rows, width), torch.randn(rows, width // 4))


class BoxIou(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        area_a = (a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1])
        area_b = (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])
        low = torch.max(a[:, None, :2], b[:, :2])
        high = torch.min(a[:, None, 2:], b[:, 2:])
        sides = (high - low).clamp(min=0)
        overlap = sides[:, :, 0] * sides[:, :, 1]
        return overlap / (area_a[:, None] + area_b - overlap)


def box_iou(*counts: int) -> Built:
    corners = [torch.rand(count, 2) for count in counts]
    return BoxIou(), tuple(torch.cat([c, c + 0.1 + torch.rand_like(c)], 1) for c in corners)


class RmsRotary(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight
        half = x.shape[-1] // 2
        return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def rms_rotary(*shape: int) -> Built:
    angles = torch.randn(shape[-2:])
    return RmsRotary(shape[-1]), (torch.randn(shape), angles.cos(), angles.sin())


MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
MODELS: dict[str, Callable[[], Built]] = {
    "resnet18": partial(vision, "resnet18"),
    "resnet50": partial(vision, "resnet50"),
    "mobilenet_v2": partial(vision, "mobilenet_v2"),
    "efficientnet_b0": partial(vision, "efficientnet_b0"),
    "convnext_tiny": partial(vision, "convnext_tiny"),
    "bert_base": partial(text, "bert", 128),
    "minilm": partial(text, "bert", 16, **MINILM),
    "distilgpt2": partial(text, "gpt2", 64, n_layer=6),
    "lstm": lambda: (Lstm(), (torch.randn(64, 1, 256),)),
    "dlrm": dlrm,
    "mlp": lambda: (mlp(64, 128, 128, 8), (torch.randn(1, 64),)),
}
GRAPHS = {
    bias_gelu: ((8, 768), (2048, 3072)),
    residual_norm: ((8, 768), (4096, 768)),
    masked_softmax: ((1, 12, 16, 16), (4, 12, 256, 256)),
    lstm_gates: ((4, 1024), (512, 4096)),
    box_iou: ((20, 50), (1000, 2000)),
    rms_rotary: ((1, 8, 4, 64), (4, 16, 512, 64)),
}

_ALL = [Workload(name, "models", make) for name, make in MODELS.items()] + [
    Workload(f"{make.__name__}_{size}", "graphs", partial(make, *shape))
    for make, shapes in GRAPHS.items()
    for size, shape in zip(("small", "large"), shapes, strict=True)
]
WORKLOADS = {workload.name: workload for workload in _ALL}
