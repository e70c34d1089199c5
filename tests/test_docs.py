"""Runs the manual's Python, each page from top to bottom, and follows its links.

test_cpp.py and test_command.py run its C++ and its commands.
"""

import re
from pathlib import Path

import pytest
import torch

import torch_glow
from tests.hub import need_model
from tests.observing import counting

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
FENCE = re.compile(r"^( *)```(\w+)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def examples(page):
    return [code for _, kind, code in FENCE.findall(page.read_text()) if kind == "python"]


@pytest.mark.parametrize("name", sorted(name for name in PAGES if examples(PAGES[name])))
def test_the_examples_run(name, request, tmp_path, monkeypatch, cpu_backend, fresh_dynamo):
    for model in re.findall(r'(?:from_pretrained|Transformer)\("(.+?)"', PAGES[name].read_text()):
        need_model(model)
    if 'backend="CUDA"' in "".join(examples(PAGES[name])):
        request.getfixturevalue("cuda_backend")
        torch_glow.setGlowBackend("Auto")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    with counting() as growth, torch.enable_grad():
        for number, code in enumerate(examples(PAGES[name])):
            # TorchScript reads a function's source from its file.
            file = tmp_path / f"example_{number}.py"
            file.write_text(code)
            exec(compile(code, file, "exec"), names)
    assert growth["compiled_runs"] > 0


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", sorted(PAGES))
def test_the_links_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\(([^)#\s]*)#?([^)\s]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    # The manual spells a family of switches once.
    stems = {re.sub(r"^(enable|disable|get)_?", "", name) for name in torch_glow.__all__}
    assert [stem for stem in sorted(stems) if stem.replace("Black", "Block") not in manual] == []
