"""Settles the fake-quantize modules of PyTorch's quantization-aware training, for a snapshot.

They test their switches on every call, and the fused kind also derives its parameters again. That
would cost a guard each, and keep the weights' codes from being constants.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

# torchao has classes of the same names and behaviour.
_PLAIN, _FUSED = "FakeQuantize.forward", "FusedMovingAvgObsFakeQuantize.forward"
_HOMES = ("torch.ao.", "torchao.")


def _fake_quantize(module: Any, x: Tensor) -> Tensor:
    codes = module.activation_post_process.quant_min, module.activation_post_process.quant_max
    if module.is_per_channel:
        return torch.fake_quantize_per_channel_affine(
            x, module.scale, module.zero_point, module.ch_axis, *codes
        )
    return torch.fake_quantize_per_tensor_affine(x, module.scale, module.zero_point, *codes)


def _settle(module: Any, is_fused: bool) -> None:
    if module.observer_enabled[0] != 0 or module.fake_quant_enabled[0] != 1:
        return
    if is_fused:
        seen = module.activation_post_process.min_val
        if seen.numel() == 0 or not seen.isfinite().all() or module.ch_axis > 0:
            return
        module.forward(torch.zeros_like(seen).view(-1, 1))
    module.forward = functools.partial(_fake_quantize, module)


def settle_observers(model: nn.Module) -> None:
    for module in model.modules():
        name = getattr(module.forward, "__qualname__", None)
        if name in (_PLAIN, _FUSED) and module.forward.__module__.startswith(_HOMES):
            _settle(module, name == _FUSED)
