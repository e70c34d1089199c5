"""Finds the layers that can be quantized, and shows each as a product of rows and a matrix."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from torch_glow._quantize import modules

_QUANTIZED: dict[type, type[modules.QuantizedLayer]] = {
    nn.Linear: modules.QuantizedLinear,
    nn.Conv1d: modules.QuantizedConv1d,
    nn.Conv2d: modules.QuantizedConv2d,
    nn.Conv3d: modules.QuantizedConv3d,
}
_LEAST_GROUP_WIDTH = 16  # Backends multiply narrower groups in float.


def _is_transposed_linear(kind: type) -> bool:
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _quantized_type(module: nn.Module) -> type[modules.QuantizedLayer] | None:
    """None if the module's class adds behaviour of its own to a known layer."""
    for kind in parametrize.type_before_parametrizations(module).__mro__:
        if _is_transposed_linear(kind):
            return modules.QuantizedTransposedLinear
        if kind in _QUANTIZED:
            return None if "forward" in vars(module) else _QUANTIZED[kind]
        added = (name for name in vars(kind) if name == "__call__" or not name.startswith("__"))
        if set(added) - {"reset_parameters"}:
            break
    return None


def is_layer(module: nn.Module) -> bool:
    kinds = type(module).__mro__
    return isinstance(module, nn.Linear | _ConvNd) or any(map(_is_transposed_linear, kinds))


def obstacle(module: nn.Module, weights_only: bool) -> str | None:
    """Why a layer stays in float whatever the data."""
    if isinstance(module, _ConvNd):
        if module.transposed:
            return "a transposed convolution"
        if weights_only:
            return "a convolution"
        if module.groups > 1 and module.in_channels < module.groups * _LEAST_GROUP_WIDTH:
            return "narrow groups are faster in float"
    if _quantized_type(module) is None:
        return f"{type(module).__name__} has code of its own"
    derived = {*_hooked_weights(module), *getattr(module, "parametrizations", ())}
    for name in ("weight", "bias"):
        if name not in module._parameters and name not in derived:
            return f"its {name} is not a parameter"
    weight = module.weight
    assert isinstance(weight, Tensor)
    if weight.dtype != torch.float32:
        return f"its weight is {weight.dtype}, not float32"
    return "it has no weights" if weight.numel() == 0 or weight.is_meta else None


def _hooked_weights(module: nn.Module) -> dict[str, Callable[[nn.Module, str], object]]:
    """Those that a hook of PyTorch's computes, each with the function that removes the hook."""
    removers: dict[str, Callable[[nn.Module, str], object]] = {}
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod):
            removers[hook._tensor_name] = prune.remove
        elif isinstance(hook, WeightNorm):
            removers[hook.name] = nn.utils.remove_weight_norm
        elif isinstance(hook, SpectralNorm):
            removers[hook.name] = nn.utils.remove_spectral_norm
    return removers


def _make_weights_plain(module: nn.Module) -> None:
    """Makes pruning, weight norm and other parametrizations permanent."""
    for name, remove in _hooked_weights(module).items():
        remove(module, name)
    if parametrize.is_parametrized(module):
        # PyTorch's own removal edits the module's class, which the user's original shares.
        weights = {name: getattr(module, name) for name in module._modules["parametrizations"]}  # type: ignore[union-attr]
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, weight in weights.items():
            module.register_parameter(name, nn.Parameter(weight.clone()))


@dataclass(eq=False)
class Layer:
    """A module that has no `obstacle`. Its weights become plain parameters."""

    name: str
    module: nn.Module

    def __post_init__(self) -> None:
        kind = _quantized_type(self.module)
        assert kind is not None
        _make_weights_plain(self.module)
        self.quantized_type = kind
        self.conv = self.module if isinstance(self.module, _ConvNd) else None
        self.output_axis = int(kind is modules.QuantizedTransposedLinear)
        self.groups = self.conv.groups if self.conv else 1
        self.kernel = self.conv.kernel_size if self.conv else ()
        self.taps = math.prod(self.kernel)
        self.outputs = self.weight.shape[self.output_axis]
        self.channels = self.weight.shape[1 - self.output_axis] * self.groups

    @property
    def weight(self) -> nn.Parameter:
        return self.module.get_parameter("weight")

    @property
    def bias(self) -> nn.Parameter | None:
        return self.module._parameters.get("bias")

    @property
    def windows(self) -> object:
        """Equal for two layers that make the same `patches` of an input."""
        conv = self.conv
        if conv is None:
            return None
        return self.kernel, self.groups, conv.stride, conv.dilation, conv.padding, conv.padding_mode

    def filters(self) -> Tensor:
        """A copy of the weight on the CPU: [groups, a group's outputs, its channels, taps]."""
        weight = self.weight.movedim(self.output_axis, 0).to("cpu", copy=True).contiguous()
        return weight.view(self.groups, self.outputs // self.groups, -1, self.taps)

    def set_filters(self, filters: Tensor) -> None:
        weight = self.weight.movedim(self.output_axis, 0)
        weight.copy_(filters.reshape(weight.shape))

    def channels_last(self, x: Tensor) -> Tensor:
        """A view of an input as [..., channels]."""
        return x.movedim(-1 - len(self.kernel), -1)

    def patches(self, x: Tensor, most: int, generator: torch.Generator) -> Tensor:
        """A sample of what the filters meet in an input: [rows, channels, taps]."""
        if conv := self.conv:
            mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
            x = x.reshape(-1, *x.shape[-1 - len(self.kernel) :])
            if any(conv._reversed_padding_repeated_twice):
                x = F.pad(x, conv._reversed_padding_repeated_twice, mode)
            steps = zip(self.kernel, conv.stride, conv.dilation, strict=True)
            for axis, (size, stride, dilation) in enumerate(steps, 2):
                x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
            x = x.movedim(1, 1 + len(self.kernel))
        rows = sample(x, x.dim() - 1 - len(self.kernel), most, generator)
        return rows.reshape(-1, self.channels, self.taps)


def sample(x: Tensor, axes: int, most: int, generator: torch.Generator) -> Tensor:
    """A copy on the CPU of at most so many places along the first `axes` axes, as one axis."""
    x = x[None]
    shape = x.shape[: axes + 1]
    places = torch.randperm(shape.numel(), generator=generator)[:most].sort().values
    index = [places // shape[i + 1 :].numel() % size for i, size in enumerate(shape)]
    return x[tuple(index)].to("cpu", torch.float32)
