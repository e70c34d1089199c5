"""Runs the programs under examples/ as a user would."""

import re
import runpy
import sys
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

import torch_glow

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.usefixtures("cpu_backend")


def need_model(name):
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("the model hub cannot be reached")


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
