"""Workloads for narrow and sparse weights: GPT-2 as it generates, and pruned models."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from tools.bench.workloads import MODELS, Built, Workload, text


class NextToken(nn.Module):
    """The logits, and each layer's keys and values with the new ones added."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        import transformers

        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(input_ids=ids, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def gpt2(tokens: int, past: int = 0) -> Built:
    import transformers

    config = transformers.GPT2Config()
    shape = (1, config.n_head, past, config.n_embd // config.n_head)
    cache = [torch.randn(shape) for _ in range(2 * config.n_layer)] if past else []
    ids = torch.randint(config.vocab_size, (1, tokens))
    return NextToken(transformers.GPT2LMHeadModel(config)), (ids, *cache)


def pruned(make: Callable[[], Built], percent: int) -> Built:
    """Its linear layers and 1x1 convolutions lose their smallest weights, and keep their masks."""
    model, inputs = make()
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight[0, 0].numel() == 1:
            sizes = layer.weight.detach().abs()
            # The same mask as `l1_unstructured` gives, in a tenth of the time.
            bound = np.quantile(sizes.numpy(), percent / 100)
            prune.custom_from_mask(layer, "weight", sizes > bound)
    return model, inputs


DECODERS = {"gpt2_1": partial(gpt2, 1), "gpt2_1_after_64": partial(gpt2, 1, 64)} | {
    f"gpt2_{tokens}": partial(gpt2, tokens) for tokens in (2, 4, 8, 32, 128)
}
BERTS = {f"bert_base_{length}": partial(text, "bert", length) for length in (4, 50, 384)}
SPARSITIES = dict.fromkeys([*BERTS, "minilm", "resnet50", "mobilenet_v2"], (80,))
# Each pruned workload's name, with its dense one's and its sparsity.
PRUNED = {
    f"{dense}_sparse{percent}": (dense, percent)
    for dense, percents in ({"bert_base": (80, 50, 70, 90, 95)} | SPARSITIES).items()
    for percent in percents
}

_ALL = [
    *(Workload(name, "decoders", make) for name, make in DECODERS.items()),
    *(Workload(name, "lengths", make) for name, make in BERTS.items()),
    *(
        Workload(name, "sparse", partial(pruned, (MODELS | BERTS)[dense], percent))
        for name, (dense, percent) in PRUNED.items()
    ),
]
WORKLOADS = {workload.name: workload for workload in _ALL}
