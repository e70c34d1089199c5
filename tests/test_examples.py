"""Runs the programs under examples/ as a user would."""

import copy
import re
import runpy
import sys
from pathlib import Path

import pytest
import timm
import torch
import transformers

import torch_glow
from tests.hub import need_model
from tests.observing import compiled, traced

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.usefixtures("cpu_backend")


@pytest.fixture
def run(monkeypatch, capsys):
    """Returns what the program printed, having checked that it ran compiled and was accurate."""

    def run(program, *arguments):
        monkeypatch.setattr(sys, "argv", [program, *arguments])
        before = torch_glow.stats()
        runpy.run_path(str(EXAMPLES / program), run_name="__main__")
        after = torch_glow.stats()
        assert after["compiled_runs"] > before["compiled_runs"]
        assert after["fallback_runs"] == before["fallback_runs"]
        printed = capsys.readouterr().out
        assert float(re.search(r"distance from eager:? +(\S+)", printed)[1]) < 1e-4
        return printed

    return run


def test_demo(run):
    assert "times as fast" in run("demo.py")


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_classify_image(name, run):
    need_model(name)
    lines = run("classify_image.py", name).splitlines()
    assert "cat" in lines[0]
    assert "fusion groups: 1" in lines


def test_embed_sentences(run):
    need_model("sentence-transformers/all-MiniLM-L6-v2")
    lines = run("embed_sentences.py").splitlines()
    assert "A compiler" in lines[1]
    assert "fusion groups: 1" in lines


class TokenStates(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, tokens):
        return self.model(tokens).last_hidden_state


PRETRAINED = {
    "timm/resnet18.a1_in1k": lambda name: (
        timm.create_model(f"hf-hub:{name}", pretrained=True),
        torch.randn(1, 3, 224, 224),
    ),
    "sentence-transformers/all-MiniLM-L6-v2": lambda name: (
        TokenStates(name),
        torch.randint(1000, 30000, (1, 64)),
    ),
}


@pytest.mark.parametrize("name", PRETRAINED)
@torch.no_grad()
def test_pretrained_models_are_about_as_exact_as_eager_and_repeat_their_bits(name):
    need_model(name)
    model, x = PRETRAINED[name](name)
    exact = copy.deepcopy(model.eval()).double()(x.double() if x.is_floating_point() else x)
    eager_error = (model(x) - exact).abs().max()
    torch_glow.enableFusionPass()
    for module in torch_glow.lower(model, x), traced(model, x):
        with compiled():
            first, second = module(x), module(x)
        assert (first - exact).abs().max() <= 10 * eager_error
        assert torch.equal(first.view(torch.int32), second.view(torch.int32))
