"""Each way to have a backend run a module, as a function of the module and its inputs."""

import torch

import torch_glow
from tests.observing import traced


def with_the_pass(model, *inputs):
    torch_glow.enableFusionPass()
    return traced(model, *inputs)


WAYS = {
    "pass": with_the_pass,
    "lower": lambda model, *inputs: torch_glow.lower(model, inputs),
    "compile": lambda model, *inputs: torch.compile(model, backend="glow"),
    "export": lambda model, *inputs: torch_glow.lower(torch.export.export(model, inputs), inputs),
}
