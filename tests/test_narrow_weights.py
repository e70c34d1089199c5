"""fp16 and int8 weights: that products read them as they are, and that real models survive them."""

import pytest
import skimage.data
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import nn

import torch_glow
from tests.hub import need_model
from tests.observing import compiled

SENTENCE = (
    "The river had risen in the night, and by morning the lower town was under water. Nobody was "
    "hurt, because the miller, who slept badly, had rung the church bell at two o'clock."
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def distance(actual, expected):
    return (actual - expected).norm() / expected.norm()


def kernels(lowered, x):
    return torch_glow.explain(lowered, x).kernels


def narrowed(layer, form, x):
    """The lowered layer, and a function that gives its answers in float64."""
    if form == "f16":
        weight, rounded = layer.weight.half(), torch.Tensor.half
        lowered = torch_glow.lower(layer, x, "CPU", convert_to_fp16=True)
    else:
        layer = torch_glow.quantize(layer, weights_only=True, progress=False)
        weight, rounded = layer.weight_quantizer(layer.weight), torch.Tensor.float
        lowered = torch_glow.lower(layer, x, "CPU")
    return lowered, lambda x: F.linear(rounded(x).double(), weight.double(), layer.bias.double())


@pytest.mark.parametrize("form", ["f16", "i8"])
def test_products_read_narrow_weights_for_any_rows(form, cpu_backend):
    lowered, exact = narrowed(nn.Linear(517, 150), form, torch.randn(1, 517))
    for rows in (1, 2, 3, 5, 13, 45, 151):
        x = torch.randn(rows, 517)
        with compiled():
            assert distance(lowered(x), exact(x)) < 1e-6
        assert any(f"matmul f32[{rows}, 517] {form}[517, 150]" in k for k in kernels(lowered, x))


@pytest.mark.parametrize("form", ["f16", "i8"])
def test_a_bad_row_spoils_no_other(form, cpu_backend):
    x = torch.randn(64, 517)
    x[3, 5], x[9, 300], x[20] = torch.inf, torch.nan, 0
    lowered, exact = narrowed(nn.Linear(517, 150), form, x)
    torch.testing.assert_close(lowered(x), exact(x).float(), equal_nan=True)


def test_whole_numbers_keep_exact_sums_in_fp16(cpu_backend):
    layer, x = nn.Linear(512, 256, bias=False), torch.randint(-100, 100, (64, 512)).float()
    layer.weight.copy_(torch.randint(-100, 100, (256, 512)))
    assert torch.equal(torch_glow.lower(layer, x, "CPU", convert_to_fp16=True)(x), layer(x))


def test_fp16_convolutions_use_winograds_algorithm(cpu_backend):
    layer, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 28, 28)
    lowered = torch_glow.lower(layer, x, "CPU", convert_to_fp16=True)
    assert any("winograd" in kernel for kernel in kernels(lowered, x))
    layer.weight.copy_(layer.weight.half())
    assert distance(lowered(x), layer(x.half().float())) < 1e-5


def image_model(name):
    model = timm.create_model(f"hf-hub:{name}", pretrained=True)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, prepare(Image.fromarray(skimage.data.chelsea())).unsqueeze(0)


class FirstResult(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens)[0]


def text_model(name, kind):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")
    return FirstResult(kind.from_pretrained(name)), tokens.input_ids


PRETRAINED = {
    "timm/resnet50.a1_in1k": image_model,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": lambda name: text_model(
        name, transformers.AutoModel
    ),
    "openai-community/gpt2": lambda name: text_model(name, transformers.AutoModelForCausalLM),
}


@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_models_stay_close_in_fp16(name, backend):
    if backend == "CUDA":
        pytest.skip("the emulator is too slow for whole models")
    need_model(name)
    model, x = PRETRAINED[name](name)
    expected = model.eval()(x)
    lowered = torch_glow.lower(model, x, backend, convert_to_fp16=True)
    with compiled():
        actual = lowered(x)
    assert actual.isfinite().all()
    assert 1e-5 < distance(actual, expected) < 1e-2
    # A large offset that all logits share would hide their errors.
    centered = (y - y.mean(-1, keepdim=True) for y in (actual, expected))
    assert distance(*centered) < 1e-2
