"""`nn.MultiheadAttention` with its four projections as layers that can be quantized."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.clone())
    if bias is not None:
        layer.bias = nn.Parameter(bias.clone())
    return layer.eval()


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, float("-inf"))


class ProjectedAttention(nn.MultiheadAttention):
    if TYPE_CHECKING:
        q_proj: nn.Linear
        k_proj: nn.Linear
        v_proj: nn.Linear

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint, and needs the attn_mask too")
        q = self._heads(self.q_proj(query))
        k = self._heads(self.k_proj(key))
        v = self._heads(self.v_proj(value))
        mask: Tensor | None = None
        if attn_mask is not None:
            mask = _additive(attn_mask, q)
            if mask.dim() == 3:
                mask = torch.unflatten(mask, 0, (-1, self.num_heads))
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q).reshape(-1, 1, 1, k.size(2))
            mask = padding if mask is None else mask + padding

        dropout = self.dropout if self.training else 0.0
        weights: Tensor | None = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(2, 3)
            shares = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = shares @ v
            shares = shares.mean(1) if average_attn_weights else shares
            weights = shares if query.dim() == 3 else shares[0]
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        mixed = mixed.transpose(1, 2).flatten(2)
        if query.dim() == 2:
            mixed = mixed[0]
        elif not self.batch_first:
            mixed = mixed.transpose(0, 1)
        return self.out_proj(mixed), weights

    def _heads(self, x: Tensor) -> Tensor:
        """As [batch, heads, length, width]."""
        if x.dim() == 2:
            x = x[None]
        elif not self.batch_first:
            x = x.transpose(0, 1)
        return torch.unflatten(x, 2, (self.num_heads, self.head_dim)).transpose(1, 2)


def _is_plain_attention(module: nn.Module) -> bool:
    return (
        type(module) is nn.MultiheadAttention and module.bias_k is None and not module.add_zero_attn
    )


def expose_projections(model: nn.Module) -> None:
    """Makes the model's attention modules call their projections, instead of reading weights."""
    for module in list(model.modules()):
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        if not (isinstance(module, nn.MultiheadAttention) and _is_plain_attention(module)):
            continue
        apart = [f"{part}_proj_weight" for part in "qkv"]
        merged, bias = module.in_proj_weight, module.in_proj_bias
        weights = merged.chunk(3) if merged is not None else [getattr(module, n) for n in apart]
        biases = bias.chunk(3) if bias is not None else [None] * 3
        for part, weight, part_bias in zip("qkv", weights, biases, strict=True):
            layer = _linear(weight, part_bias).requires_grad_(module.out_proj.weight.requires_grad)
            module.add_module(f"{part}_proj", layer)
        for name in apart:
            module.register_parameter(name, None)
        # The encoder layers can be scripted only if these are tensors.
        for name in ("in_proj_weight", "in_proj_bias"):
            delattr(module, name)
            module.register_buffer(name, weights[0].new_empty(0), persistent=False)
        # This keeps the encoder layers off their fused operator, which would skip the layers.
        module._qkv_same_embed_dim = False
        module.__class__ = ProjectedAttention
