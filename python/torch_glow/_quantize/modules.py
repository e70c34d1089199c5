"""The modules that a quantized model is made of. They use only PyTorch's own operators."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Quantizer(nn.Module):
    """Multiplies each channel by a factor, and rounds the result to 8-bit codes.

    Without an `axis` the codes are unsigned and have one scale. With it they are signed, and have a
    scale for each of the `channels` along it. Either step can be off. That is part of the state, so
    a checkpoint fits whatever `quantize` makes of the same model from other data.
    """

    factors: Tensor
    scale: Tensor
    zero_point: Tensor
    switches: Tensor

    def __init__(self, factors: Sequence[int], axis: int | None = None, channels: int = 1) -> None:
        super().__init__()
        self.axis = axis
        self.register_buffer("factors", torch.ones(factors, dtype=torch.float32))
        self.register_buffer("scale", torch.ones(channels, dtype=torch.float32))
        self.register_buffer("zero_point", torch.zeros(channels, dtype=torch.int32))
        self.register_buffer("switches", torch.zeros(2, dtype=torch.bool))
        # Copies of the switches, since a branch on a tensor cannot be exported.
        self.smooths = self.rounds = False

    def forward(self, x: Tensor) -> Tensor:
        if self.smooths:
            x = x * self.factors
        if not self.rounds:
            return x
        axis = self.axis
        if axis is None:
            return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, 0, 255)
        return torch.fake_quantize_per_channel_affine(
            x, self.scale, self.zero_point, axis, -128, 127
        )

    def configure(
        self, factors: Tensor | None = None, scale: Tensor | None = None, zero_point: int = 0
    ) -> None:
        """A step whose parameters are None is off."""
        self.smooths, self.rounds = factors is not None, scale is not None
        self.switches.copy_(torch.tensor([self.smooths, self.rounds]))
        self.factors.view(-1)[:] = 1 if factors is None else factors
        self.scale[:] = 1 if scale is None else scale
        self.zero_point.fill_(zero_point)

    def extra_repr(self) -> str:
        return f"smooths={self.smooths}, rounds={self.rounds}"

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.smooths, self.rounds = map(bool, self.switches.tolist())


class QuantizedLayer(nn.Module):
    """Layers that read one tensor share their input's quantizer. One in float passes it by."""

    weight: Tensor
    if TYPE_CHECKING:  # TorchScript takes an annotated submodule for an interface.
        input_quantizer: Quantizer
        weight_quantizer: Quantizer

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not self.weight_quantizer.rounds:
            return x, self.weight
        return self.input_quantizer(x), self.weight_quantizer(self.weight)


class QuantizedLinear(QuantizedLayer, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        x, weight = self._operands(input)
        return F.linear(x, weight, self.bias)


class QuantizedTransposedLinear(QuantizedLayer):
    """Stands for Hugging Face's `Conv1D`, whose weight is [inputs, outputs]."""

    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        x, weight = self._operands(x)
        return F.linear(x, weight.t(), self.bias)


class _QuantizedConv(QuantizedLayer, nn.modules.conv._ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        x, weight = self._operands(input)
        return self._conv_forward(x, weight, self.bias)


class QuantizedConv1d(_QuantizedConv, nn.Conv1d):
    pass


class QuantizedConv2d(_QuantizedConv, nn.Conv2d):
    pass


class QuantizedConv3d(_QuantizedConv, nn.Conv3d):
    pass


def quantize_output(module: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook, so that all readers of a result get the same codes."""
    result: Tensor = module.result_quantizer(output)
    return result


def quantize_before_pool(module: Any, args: tuple[Tensor]) -> tuple[Tensor]:
    """The same for a max pool, whose result does not depend on which comes first."""
    return (module.result_quantizer(args[0]),)
