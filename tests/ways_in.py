"""Each way to have the current backend run a module, as a function of it and its inputs."""

import torch

from tools.stress import ways


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def exported(model, inputs):
    return ways.through_lower(torch.export.export(model, inputs), inputs)


WAYS = {
    name: lambda model, *inputs, way=way: way(model, inputs)
    for name, way in (ways.WAYS | {"export": exported}).items()
}
