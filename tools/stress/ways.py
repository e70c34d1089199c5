"""The ways in. Each makes a callable of a model and its example inputs, under current settings."""

import torch

import torch_glow


def through_pass(model, inputs):
    torch_glow.enableFusionPass()
    return torch_glow.jit.trace(model, inputs, check_trace=False)


def through_dynamo(model, inputs):
    return torch.compile(model, backend="glow")


def through_lower(model, inputs):
    return torch_glow.lower(model, inputs, backend=torch_glow.getGlowBackendName())


WAYS = {"pass": through_pass, "lower": through_lower, "compile": through_dynamo}
