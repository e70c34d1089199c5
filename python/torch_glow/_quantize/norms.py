"""Folds a batch norm into the layer before it."""

import torch
from torch import Tensor, nn

from torch_glow._quantize.layers import Layer

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def fold_norm(layer: Layer, norm: nn.Module | None, ranks: frozenset[int]) -> bool:
    """Folds `norm` if it is a batch norm over the outputs, which have these ranks."""
    if not isinstance(norm, _NORMS) or type(norm) not in _NORMS:
        return False
    mean, variance = norm.running_mean, norm.running_var
    has_other_axis = ranks != {2 + len(layer.kernel)}
    if mean is None or variance is None or has_other_axis:
        return False
    if _has_hooks(norm) or _has_hooks(layer.module):
        return False
    gain: Tensor = torch.rsqrt(variance + norm.eps) * (1 if norm.weight is None else norm.weight)
    layer.weight.movedim(layer.output_axis, -1).mul_(gain)
    bias = layer.bias
    assert bias is not None
    bias.copy_((bias - mean) * gain + (0 if norm.bias is None else norm.bias))
    _make_identity(norm)
    return True


def _make_identity(module: nn.Module) -> None:
    """In place, since the model may hold it in a plain list too, or read its settings."""
    module._parameters.clear()
    module._buffers.clear()
    module.__class__ = nn.Identity
