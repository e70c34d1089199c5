"""Checks that a member of each model family fuses whole and gives eager's answer.

Weights are random. Depth and resolution are reduced where that leaves the operators the same.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import torch_glow
from tools.bench.workloads import MODELS, Built, text, vision

LEAST_FUSED = 0.99
TOLERANCE = 1e-4  # Relative L2 distance from eager.


class FirstResult(nn.Module):
    """Calls a model with keywords, and keeps the first tensor of whatever it returns."""

    def __init__(self, model: nn.Module, *keywords: str, **options: object) -> None:
        super().__init__()
        self.model, self.keywords, self.options = model, keywords, options

    def forward(self, *inputs: Tensor) -> Tensor:
        named = dict(zip(self.keywords, inputs, strict=True))
        return tree_leaves(self.model(**named, **self.options))[0]


def small(name: str, **options: object) -> Built:
    return vision(name, size=64, **options)


def segmentation() -> Built:
    model, inputs = small("deeplabv3_mobilenet_v3_large", weights_backbone=None)
    return FirstResult(model, "x"), inputs


def shallow(kind: str, size: int, **options: object) -> Built:
    """A torchvision transformer by its class, whose named members have a fixed depth."""
    import torchvision

    return getattr(torchvision.models, kind)(**options), (torch.randn(1, 3, size, size),)


def swin(v2: bool) -> Built:
    from torchvision.models import swin_transformer as parts

    blocks = {"block": parts.SwinTransformerBlockV2, "downsample_layer": parts.PatchMergingV2}
    sizes = {"embed_dim": 48, "depths": [2, 2], "num_heads": [3, 6], "window_size": [7, 7]}
    return shallow("SwinTransformer", 96, patch_size=[4, 4], **sizes, **(blocks if v2 else {}))


def from_config(kind: str, **config: object) -> nn.Module:
    import transformers

    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config))


ENCODER = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def t5() -> Built:
    model = from_config("t5", d_model=128, d_ff=256, num_layers=2, num_heads=2, vocab_size=1000)
    ids, mask = torch.randint(1000, (2, 19)), torch.arange(19) < torch.tensor([[19], [12]])
    keywords = ("input_ids", "attention_mask", "decoder_input_ids")
    return FirstResult(model, *keywords, use_cache=False), (ids, mask.long(), ids[:, :7].clone())


def vit() -> Built:
    model = from_config("vit", image_size=64, **ENCODER)
    return FirstResult(model, "pixel_values"), (torch.randn(2, 3, 64, 64),)


def whisper_encoder() -> Built:
    model = from_config("whisper", encoder_layers=2, decoder_layers=1, max_source_positions=100)
    return FirstResult(model.get_encoder(), "input_features"), (torch.randn(1, 80, 200),)


def wav2vec2() -> Built:
    model = from_config("wav2vec2", conv_dim=[64] * 7, **ENCODER)
    return FirstResult(model, "input_values"), (torch.randn(1, 8000),)


PLAIN_VISION = [
    "alexnet",
    "convnext_tiny",
    "densenet121",
    "efficientnet_b0",
    "efficientnet_v2_s",
    "mnasnet0_5",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "regnet_y_400mf",
    "resnet18",
    "resnext50_32x4d",
    "shufflenet_v2_x0_5",
    "squeezenet1_1",
    "vgg11",
    "wide_resnet50_2",
]
FAMILIES: dict[str, Callable[[], Built]] = {
    **{name: partial(small, name) for name in PLAIN_VISION},
    "googlenet": partial(small, "googlenet", aux_logits=False, init_weights=False),
    "inception_v3": partial(vision, "inception_v3", size=139, aux_logits=False, init_weights=False),
    "maxvit": partial(
        shallow,
        "MaxVit",
        112,
        input_size=(112, 112),
        stem_channels=32,
        partition_size=7,
        block_channels=[32, 64],
        block_layers=[2, 1],
        head_dim=16,
        stochastic_depth_prob=0.1,
    ),
    "swin": partial(swin, v2=False),
    "swin_v2": partial(swin, v2=True),
    "vision_transformer": partial(
        shallow,
        "VisionTransformer",
        64,
        image_size=64,
        patch_size=16,
        num_layers=2,
        num_heads=4,
        hidden_dim=128,
        mlp_dim=256,
    ),
    "deeplabv3": segmentation,
    "bert": partial(text, "bert", 19, batch=2, **ENCODER),
    "distilbert": partial(text, "distilbert", 19, batch=2, dim=128, n_layers=2, n_heads=4),
    "roberta": partial(text, "roberta", 19, batch=2, **ENCODER),
    "gpt2": partial(text, "gpt2", 19, batch=2, **ENCODER),
    "llama": partial(text, "llama", 19, 2, intermediate_size=256, num_key_value_heads=2, **ENCODER),
    "t5": t5,
    "vit": vit,
    "whisper_encoder": whisper_encoder,
    "wav2vec2": wav2vec2,
    "lstm": MODELS["lstm"],
    "dlrm": MODELS["dlrm"],
}


@dataclass(frozen=True)
class Outcome:
    report: torch_glow.Explanation
    distance: float

    @property
    def passed(self) -> bool:
        return self.report.fused_fraction >= LEAST_FUSED and self.distance <= TOLERANCE


@torch.no_grad()
def check_family(name: str) -> Outcome:
    """Runs the model through the pass, on the current backend."""
    torch.manual_seed(0)
    model, inputs = FAMILIES[name]()
    # Biases, heads and layer scales start at or near 0, which would hide whatever they multiply.
    for parameter in model.eval().parameters():
        if parameter.abs().max() < 1e-4:
            parameter.normal_(std=0.05)
    expected = model(*inputs)
    traced = torch_glow.jit.trace(model, inputs, check_trace=False)
    with torch_glow.settings(fusion=True):
        runs = torch_glow.stats()["compiled_runs"]
        actual = traced(*inputs)
        if torch_glow.stats()["compiled_runs"] == runs:
            raise RuntimeError(f"no group was compiled:\n{torch_glow.explain(traced, *inputs)}")
    distance = (actual - expected).norm() / expected.norm()
    return Outcome(torch_glow.explain(traced, *inputs), distance.item())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.families", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(FAMILIES)}")
    parser.add_argument("--backend", default="CPU")
    options = parser.parse_args()
    if unknown := set(options.names) - set(FAMILIES):
        parser.error(f"no family is named {', '.join(unknown)}; there are {', '.join(FAMILIES)}")
    warnings.simplefilter("ignore")
    torch_glow.setGlowBackend(options.backend)

    failures = 0
    for name in options.names or FAMILIES:
        start = time.perf_counter()
        try:
            outcome = check_family(name)
        except RuntimeError as error:
            failures += 1
            print(f"{name:20} FAILED: {error}", flush=True)
            continue
        failures += not outcome.passed
        print(
            f"{name:20} fused {outcome.report.fused_fraction:6.1%}  distance {outcome.distance:.1e}"
            f"  {time.perf_counter() - start:5.1f} s  {'ok' if outcome.passed else 'FAILED'}",
            flush=True,
        )
        if outcome.report.fused_fraction < LEAST_FUSED:
            print(outcome.report)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
