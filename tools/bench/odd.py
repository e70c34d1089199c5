"""Ten more models and ten more graphs, of odd sizes, which show whether the speed carries over.

Each comes with a batch of 1 and of 16. Images in the larger batch are channels-last.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.bench.operators import Function
from tools.bench.workloads import Built, Workload, text, vision


def images(batch: int, *shape: int) -> Tensor:
    layout = torch.channels_last if batch > 1 else torch.contiguous_format
    return torch.randn(batch, *shape).contiguous(memory_format=layout)


def classifier(name: str, batch: int) -> Built:
    size = 211 if batch == 1 else 75
    return vision(name, size=size)[0], (images(batch, 3, size, size),)


def vit(batch: int) -> Built:
    from torchvision.models import VisionTransformer

    size = 208 if batch == 1 else 80
    model = VisionTransformer(size, 16, num_layers=6, num_heads=3, hidden_dim=192, mlp_dim=768)
    nn.init.normal_(model.heads.head.weight)
    return model, (images(batch, 3, size, size),)


def llama(batch: int) -> Built:
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return text(
        "llama", 23, batch, hidden_size=576, intermediate_size=1500, num_hidden_layers=4, **heads
    )


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(80, 150, 5, padding=2)
        self.gru = nn.GRU(150, 130, batch_first=True, bidirectional=True)
        self.head = nn.Linear(260, 29)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(self.conv(x).relu().transpose(1, 2))[0]).log_softmax(-1)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(self.block(*pair) for pair in [(3, 24), (24, 48), (48, 96)])
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in (48, 24))
        self.up = nn.ModuleList(self.block(2 * n, n) for n in (48, 24))
        self.head = nn.Conv2d(24, 5, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        first, second = (nn.Conv2d(n, outputs, 3, padding=1) for n in (inputs, outputs))
        return nn.Sequential(first, nn.GroupNorm(4, outputs), nn.SiLU(), second, nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([grow(x), skip], 1))
        return self.head(x)


def unet(batch: int) -> Built:
    return UNet(), (images(batch, 3, *((108, 140) if batch == 1 else (44, 36))),)


CLASSIFIERS = [
    "densenet121",
    "mobilenet_v3_large",
    "regnet_y_400mf",
    "resnext50_32x4d",
    "shufflenet_v2_x1_0",
    "squeezenet1_1",
]
MODELS: dict[str, Callable[[int], Built]] = {
    **{name: partial(classifier, name) for name in CLASSIFIERS},
    "unet": unet,
    "vit": vit,
    "llama": llama,
    "tagger": lambda batch: (Tagger(), (torch.randn(batch, 80, 101),)),
}


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def smoothed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    logs = logits.log_softmax(-1)
    return -0.9 * logs.gather(-1, labels[..., None])[..., 0] - 0.1 * logs.mean(-1)


def mean_pool(states: Tensor, mask: Tensor) -> Tensor:
    weights = mask[..., None].float()
    return F.normalize((states * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=-1)


def standardize(x: Tensor) -> Tensor:
    return (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1e-5)


def prepare_image(pixels: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    return ((pixels.permute(0, 3, 1, 2).float() / 255 - mean) / deviation).contiguous()


def decode_boxes(raw: Tensor, anchors: Tensor) -> Tensor:
    centres = (raw[..., :2].sigmoid() * 2 - 0.5 + anchors[:, :2]) * 8
    sizes = raw[..., 2:4].exp() * anchors[:, 2:]
    return torch.cat([centres, sizes, raw[..., 4:].sigmoid()], -1)


def merge_scales(fine: Tensor, coarse: Tensor) -> Tensor:
    return F.hardswish(fine + F.interpolate(coarse, fine.shape[2:], mode="bilinear"))


def gaussian_kernel(a: Tensor, b: Tensor) -> Tensor:
    return (-0.5 * (a[:, :, None] - b[:, None]).square().sum(-1)).exp()


def adam(weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> Tensor:
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    return weight - 0.01 * mean / (square.sqrt() + 1e-8)


def group_norm_mish(x: Tensor) -> Tensor:
    return F.mish(F.group_norm(x, 6))


GRAPHS: dict[Callable[..., Tensor], Callable[[int], tuple[Tensor, ...]]] = {
    swiglu: lambda n: (torch.randn(n, 37, 2 * 1371),),
    smoothed_loss: lambda n: (torch.randn(n, 13, 5003), torch.randint(5003, (n, 13))),
    mean_pool: lambda n: (torch.randn(n, 77, 389), torch.rand(n, 77) < 0.8),
    standardize: lambda n: (torch.randn(n, 301, 83),),
    prepare_image: lambda n: (
        torch.randint(256, (n, 149, 199, 3), dtype=torch.uint8),
        torch.rand(3, 1, 1),
        torch.rand(3, 1, 1) + 0.5,
    ),
    decode_boxes: lambda n: (torch.randn(n, 1083, 25), torch.rand(1083, 4)),
    merge_scales: lambda n: (images(n, 40, 37, 45), images(n, 40, 19, 23)),
    gaussian_kernel: lambda n: (torch.randn(n, 131, 3), torch.randn(n, 257, 3)),
    adam: lambda n: tuple(torch.rand(n, 50_021) for _ in range(4)),
    group_norm_mish: lambda n: (images(n, 42, 29, 31),),
}


def graph(function: Callable[..., Tensor], batch: int) -> Built:
    return Function(function), GRAPHS[function](batch)


_MAKERS = {"odd_models": MODELS, "odd_graphs": {f.__name__: partial(graph, f) for f in GRAPHS}}
WORKLOADS = {
    f"{name}_b{batch}": Workload(f"{name}_b{batch}", suite, partial(make, batch))
    for suite, makers in _MAKERS.items()
    for name, make in makers.items()
    for batch in (1, 16)
}
