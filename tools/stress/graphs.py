"""Models of about any number of operators, in the shapes that strain a compiler."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Case = tuple[nn.Module, tuple[Tensor, ...]]
GRAPHS: dict[str, Callable[[int], Case]] = {}


def graph(make: Callable[[int], Case]) -> Callable[[int], Case]:
    GRAPHS[make.__name__] = make
    return make


class Function(nn.Module):
    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def repeated(step: Callable[[Tensor, int], Tensor], count: int, shape=(8, 32)) -> Case:
    def forward(x):
        x = x.clone()
        for i in range(count):
            x = step(x, i)
        return x

    return Function(forward), (torch.randn(shape),)


@graph
def chain(nodes):
    return repeated(lambda x, i: (x * 0.9 + i % 7).tanh(), nodes // 3)


@graph
def deep_kernels(nodes):
    """Each of these is inlined as a long series of instructions."""
    return repeated(lambda x, i: x.erf() if i % 2 else x.tanh(), nodes)


@graph
def views(nodes):
    return repeated(lambda x, i: x.t().unsqueeze(0)[0], nodes // 3)


@graph
def shuffles(nodes):
    return repeated(lambda x, i: x.t().reshape(6, 35), nodes // 2, (6, 35))


@graph
def shared(nodes):
    """Each value has two readers, so the paths through it double with each step."""
    return repeated(lambda x, i: x.sin() * 0.5 + x.flip(0) * 0.25, nodes // 5)


@graph
def reductions(nodes):
    return repeated(lambda x, i: (x - x.mean(i % 2, keepdim=True)).softmax(-1), nodes // 3)


@graph
def in_place(nodes):
    return repeated(lambda x, i: x.mul_(0.5).add_(i % 5), nodes // 2)


@graph
def row_writes(nodes):
    def step(x, i):
        x[i % 8] = x[(i + 3) % 8] * 0.5
        return x

    return repeated(step, nodes // 4)


@graph
def appends(nodes):
    return repeated(lambda x, i: torch.cat([x[1:], x[:1] * -1]), nodes // 4)


@graph
def interrupted(nodes):
    """Every fourth operator has no rule."""
    return repeated(lambda x, i: torch.special.i0e(x.mul(0.5).add_(1).tanh()), nodes // 4)


@graph
def declined(nodes):
    """Every fourth operator has a rule, which declines a mask."""
    mask = torch.ones(8, dtype=torch.bool)
    return repeated(lambda x, i: x.mul(0.5).add(1).tanh()[mask], nodes // 4)


@graph
def fan(nodes):
    def forward(x):
        return torch.stack([x.clamp(max=i / nodes).sin() for i in range(nodes // 2)]).mean(0)

    return Function(forward), (torch.randn(8, 32),)


@graph
def lookups(nodes):
    """Its loads are scattered, and so are made lane by lane."""

    def forward(x, places):
        return sum(x.gather(1, places[i]) for i in range(nodes // 3)) / nodes

    return Function(forward), (torch.randn(8, 96), torch.randint(96, (nodes // 3, 8, 96)))


@graph
def transposes(nodes):
    """Every second result is stored across the order of the loops."""

    def forward(x):
        return tuple(x := (x.t().contiguous() * 0.5).add_(1) for _ in range(nodes // 4))

    return Function(forward), (torch.randn(70, 90),)


@graph
def heads(nodes):
    """Branches that write in place, and all overtake the earlier ones' operators without a rule."""

    def forward(x):
        return sum(torch.special.i0e(x.clamp(max=i / nodes).relu_()) for i in range(nodes // 4))

    return Function(forward), (torch.randn(8, 32),)


@graph
def dropouts(nodes):
    """In inference a dropout returns its operand, though its schema does not say so."""

    def step(x, i):
        y = nn.functional.dropout(x.sin(), training=False)
        return torch.special.i0e(y) * 0.5 + (x * 0.5).relu_()

    return repeated(step, nodes // 7)


@graph
def inputs(nodes):
    tensors = tuple(torch.randn(8, 32) / nodes for _ in range(nodes))
    return Function(lambda *xs: sum(xs)), tensors


@graph
def outputs(nodes):
    return Function(lambda x: tuple(x.clamp(max=i / nodes) for i in range(nodes))), (
        torch.randn(8, 32),
    )


@graph
def written_inputs(nodes):
    def forward(*xs):
        return sum(x.clamp_(-1, 1) for x in xs) / nodes

    return Function(forward), tuple(torch.randn(8, 32) for _ in range(nodes // 2))


@graph
def layers(nodes):
    def block():
        return nn.Linear(32, 32), nn.Tanh()

    model = nn.Sequential(*(layer for _ in range(nodes // 2) for layer in block()))
    return model, (torch.randn(8, 32),)


@graph
def convolutions(nodes):
    def block():
        return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)

    model = nn.Sequential(*(layer for _ in range(nodes // 3) for layer in block()))
    return model.eval(), (torch.randn(1, 8, 8, 8),)
